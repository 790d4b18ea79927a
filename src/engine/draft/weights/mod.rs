//! The drafters that have weights. Each owns its network and its KV cache, and borrows the target's device for its
//! passes.

mod autoregressive;
mod block;
mod block_pages;
mod draft_model;
mod hidden_states;
mod mirrored_pages;
mod picking;
mod recurrent_states;
mod self_draft;
mod spare_pages;

pub use draft_model::DraftModelDrafter;
pub use hidden_states::HiddenStateDrafter;
pub use self_draft::SelfDrafter;
