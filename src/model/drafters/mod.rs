//! Drafters that read the target model's hidden states. Each has its own keys and values for the target's positions. A
//! small pass writes them after every forward pass of the target.

mod block;
mod buffers;
mod chain;
mod config;
mod half_layer;
mod network;
mod spec;
mod taps;
mod transition;
mod vocabulary;

pub use block::BlockLayout;
pub use buffers::DrafterBuffers;
pub use network::{DraftPass, StateDrafter};
pub use spec::DrafterSpec;
