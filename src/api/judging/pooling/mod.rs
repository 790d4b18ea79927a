//! The routes that read a prompt's final hidden states, directly or through a classifier's head, in vLLM's formats.

pub mod classify;
pub mod embeddings;
mod input;
mod pairs;
pub mod pool;
mod readout;
mod reply;
pub mod rerank;
pub mod score;
mod tokenizing;
mod unread;
mod wire;

pub use readout::Readout;
pub use reply::DataList;
