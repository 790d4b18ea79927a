//! Guesses at a sequence's next tokens. A guess can only change the speed: the sampler keeps it only if it is the
//! token that would have been chosen anyway.

mod controller;
mod forced;
mod lookup;
mod model;
mod seam;
mod speculator;

pub use controller::DraftSizing;
pub use forced::ForcedDrafter;
pub use lookup::LookupDrafter;
pub use model::model_drafter;
pub use seam::{DraftRequest, Drafter, Owner};
pub use speculator::{Chosen, Speculator};
