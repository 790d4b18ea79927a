//! The decoder, written once against the back end's ops, and the files that configure it.

mod capacity;
mod card;
mod config;
mod decoder;
mod generation;
mod layer;
mod precision;
mod rope;

pub use capacity::CapacityRequest;
pub use card::{LoadOptions, ModelCard, load};
#[cfg(fuzzing)]
pub use config::ModelConfig;
pub use decoder::Decoder;
pub use precision::Precision;
