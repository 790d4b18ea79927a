//! Speculative decoding. A draft can change only the speed, because the sampler accepts a draft token only if it is the
//! token that would have been sampled anyway.

mod controller;
mod drafter;
mod forced;
mod lookup;
mod prediction;
mod speculator;
mod weights;

pub use controller::DraftSizing;
pub use drafter::{DraftRequest, Drafter, Owner};
pub use forced::ForcedDrafter;
pub use lookup::{LookupDrafter, remembered_reply_bytes};
pub use prediction::{Prediction, PredictionDrafter};
pub use speculator::{ChosenDraft, DrafterPass, Speculator};
pub use weights::{DraftModelDrafter, HiddenStateDrafter, SelfDrafter};
