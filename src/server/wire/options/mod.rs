//! The fields that several wire formats have in common.

mod content;
mod delivery;
mod logprobs;
mod prediction;
mod sampling;
mod stopping;
mod structured;

pub use content::{Content, MAX_ITEMS};
pub use delivery::{Delivery, UsageReporting};
pub use logprobs::{Alternatives, LogprobCounts, LogprobFields, LogprobsMode, TopLogprobs, WideAlternatives};
pub use prediction::Prediction;
pub use sampling::{MAX_CHOICES, MaxTokens, SamplingFields, random_seed};
pub use stopping::StopFields;
pub use structured::{SchemaValue, Structure, StructureFields};
