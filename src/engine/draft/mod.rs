//! Guesses at a sequence's next tokens. A guess can only change the speed: the sampler keeps it only if it is the
//! token that would have been chosen anyway.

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
