//! The fields that several wire formats have in common.

mod content;
mod delivery;
mod logprobs;
mod prediction;
mod prompt;
mod resume;
mod sampling;
mod stopping;
mod structured;
mod truncation;

pub use content::{Content, MAX_ITEMS, TextPart};
pub use delivery::{Delivery, QueueFields, UsageReporting};
pub use logprobs::{Alternatives, LogprobCounts, LogprobFields, LogprobsMode, TopLogprobs, WideAlternatives};
pub use prediction::Prediction;
pub use prompt::{Prompts, TextOrIds, read_prompt};
pub use resume::{ResumedIds, refuse_echo, resumed_tokens};
pub use sampling::{MAX_CHOICES, MaxTokens, SamplingFields, random_seed};
pub use stopping::{StopFields, StopString};
pub use structured::{AnswerSchema, SchemaValue, Structure, StructureFields};
pub use truncation::{Side, TruncationFields, cuts_an_image};

use super::error::ApiError;

/// Checks that two names for one option agree. Responses and Messages have their own names for some chat fields, and
/// accept the chat's names too. This fails if the chat field `name` was `given` a value other than `wanted`, the value
/// of the route-specific field `origin`.
pub fn check_agrees<T: PartialEq>(name: &str, given: Option<T>, origin: &str, wanted: T) -> Result<(), ApiError> {
    if given.is_some_and(|given| given != wanted) {
        return Err(ApiError::invalid(name, format!("can't be used beside `{origin}`, which says otherwise")));
    }
    Ok(())
}
