//! Drafters that read the target's states. Each keeps keys and values for the target's positions, which a small pass
//! after each of the target's writes.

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
