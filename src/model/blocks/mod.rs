//! The parts that layers are made of. Each has a spec, which a family fills in, and a loaded form, which runs.

mod attention;
mod block;
mod kv_groups;
mod layer;
mod linear;
mod loader;
mod mlp;
mod norm;

pub use attention::{AttentionSpec, QkNorms};
pub use block::Pass;
pub use kv_groups::KvGroups;
pub use layer::{Activations, FeedForwardSpec, Layer, LayerSpec, MixerSpec, NormPlacement, SublayerSpec};
pub use linear::LinearSpec;
pub use loader::Loader;
pub use mlp::GatedMlpSpec;
pub use norm::{Norm, NormSpec};
