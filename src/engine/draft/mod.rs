//! Guesses at a sequence's next tokens. A guess can only change the speed: the sampler keeps it only if it is the
//! token that would have been chosen anyway.

mod autoregressive;
mod block;
mod controller;
mod drafter;
mod forced;
mod lookup;
mod picking;
mod prediction;
mod speculator;

pub use autoregressive::AutoregressiveDrafter;
pub use block::BlockDrafter;
pub use controller::DraftSizing;
pub use drafter::{DraftModel, DraftRequest, Drafter, Owner};
pub use forced::ForcedDrafter;
pub use lookup::{LookupDrafter, remembered_reply_bytes};
pub use prediction::{Prediction, PredictionDrafter};
pub use speculator::{ChosenDraft, DrafterPass, Speculator};
