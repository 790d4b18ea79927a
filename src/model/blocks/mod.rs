//! The building blocks of layers. Each has a spec, which a model family fills in, and a loaded form, which runs the
//! forward pass.

mod attention;
mod block;
mod delta_net;
mod expert_weights;
mod experts;
mod interleaved;
mod layer;
mod layer_inputs;
mod linear;
mod loader;
mod mlp;
mod mlp_and_experts;
mod norm;
mod projection;
mod sublayer;
mod unfused_mlp;
mod ungated_mlp;

pub use attention::{AttentionSpec, KeySource, QkNorms, QkvOrder, QueryScaling};
pub use block::{Block, Identity, Output, Pass, Stage, identity};
pub use delta_net::DeltaNetSpec;
pub use expert_weights::ExpertWeightsSpec;
pub use experts::{ExpertsSpec, SharedExpertSpec};
pub use layer::{Activations, FeedForwardSpec, Layer, LayerSpec, MixerSpec};
pub use layer_inputs::{LayerInputGateSpec, LayerInputs, LayerInputsSpec};
pub use linear::{Linear, LinearSpec};
pub use loader::{Loader, table_quantization};
pub use mlp::{GateAndUp, GatedMlpSpec};
pub use mlp_and_experts::MlpAndExpertsSpec;
pub use norm::{Norm, NormKind, NormSpec};
pub use projection::{ModuleRun, ProductLayout};
pub use sublayer::{NormPlacement, SublayerSpec};
pub use unfused_mlp::UnfusedMlpSpec;
pub use ungated_mlp::UngatedMlpSpec;
