//! Turns a sequence's tokens into its reply. The step itself checks the stop conditions. Detokenization can run on
//! another thread.

mod call_splitter;
mod events;
mod failure;
mod progress;
mod reply;
mod tracker;
mod transcript;

pub use events::{Channel, ChoiceUsage, Delta, Finish, OutputToken, PromptReport, PromptScore};
pub use failure::Failure;
pub use progress::{Progress, VerifiedDraft};
pub use reply::{ReplyBuilder, SizedDelta};
pub use tracker::{NextToken, OutputTracker};
