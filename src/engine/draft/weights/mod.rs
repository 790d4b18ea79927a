//! The drafters that have weights. Each owns its network and its KV cache, and borrows the target's device for its
//! passes.

mod autoregressive;
mod block;
mod draft_model;
mod draft_model_pages;
mod hidden_state_pages;
mod hidden_states;
mod picking;
mod recurrent_states;
mod self_draft;
mod self_draft_pages;

pub use draft_model::DraftModelDrafter;
pub use hidden_states::HiddenStateDrafter;
pub use self_draft::SelfDrafter;
