//! The fields that several wire formats have in common.

mod delivery;
mod logprobs;
mod sampling;
mod stopping;
mod structured;

pub use delivery::{Delivery, UsageReporting};
pub use logprobs::{Alternatives, LogprobCounts, LogprobFields, LogprobsMode, MAX_TOP_LOGPROBS, WideAlternatives};
pub use sampling::{MAX_CHOICES, MaxTokens, SamplingFields};
pub use stopping::StopFields;
pub use structured::{Structure, StructureFields};
