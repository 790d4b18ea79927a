//! The decoder, written once against the back end's ops, and the files that configure it.

mod capacity;
mod card;
mod config;
mod decoder;
mod draft_model;
mod generation;
mod layer;
mod network;
mod precision;
mod rope;

pub use capacity::CapacityRequest;
pub use card::{LoadOptions, Loaded, ModelCard, load};
#[cfg(fuzzing)]
pub use config::ModelConfig;
pub use decoder::Decoder;
pub use draft_model::{DraftModel, DraftSpec};
pub use precision::Precision;
