//! A model as a list of blocks, written once against the back end's ops, and the families that choose the blocks.

mod adapter;
mod blocks;
mod cache;
mod config;
mod drafters;
mod families;
mod fingerprint;
mod generation;
mod heads;
mod network;
mod precision;
mod quantized;
mod rope;
mod spec;
mod tables;
mod vision;

pub use adapter::{AdapterConfig, AdapterUpdates};
pub use blocks::{Activations, ProductLayout};
pub use cache::ModelCache;
pub use drafters::{BlockLayout, DraftPass, DrafterBuffers, DrafterSpec, StateDrafter};
pub use families::Architecture;
#[cfg(fuzzing)]
pub use families::read_as_every_family;
pub use generation::GenerationDefaults;
pub use heads::{EmbeddingSettings, Head, HeadActivation, HeadSettings, Tasks};
pub use network::{Network, Tap};
pub use precision::Precision;
pub use spec::{ModelSpec, Routing};
pub use vision::{TileEncoding, Tower, TowerSpec, VisionSpec};
