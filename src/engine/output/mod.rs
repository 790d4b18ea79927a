//! Turns a sequence's tokens into its reply. Where the reply ends is settled within the step; its text can be made on
//! another thread.

mod call_splitter;
mod events;
mod failure;
mod progress;
mod reply;
mod tracker;
mod transcript;

pub use events::{Channel, ChoiceUsage, Delta, Finish, OutputToken, PromptReport};
pub use failure::Failure;
pub use progress::{Progress, VerifiedDraft};
pub use reply::{ReplyBuilder, SizedDelta};
pub use tracker::OutputTracker;
