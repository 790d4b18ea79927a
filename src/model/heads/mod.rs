//! What a checkpoint computes from its final hidden states besides logits: a classifier's scores, or an embedding.

mod config;
mod linear;
pub(super) mod sentence_transformers;
mod settings;

pub(super) use config::HeadConfig;
pub use linear::Head;
pub(super) use linear::{HeadSource, HeadSpec};
pub use settings::{EmbeddingSettings, HeadActivation, HeadSettings, Tasks};
