//! Converts between text and tokens.

mod class;
mod control;
mod declared;
mod harmony;
mod special_stops;
mod spelled_markers;
mod stop_strings;
mod tekken;
mod thinking;
mod thinking_budget;
mod token_bytes;
mod tokenizer;
mod utf8;

pub use control::{ControlTokens, PromptText, TooManyMarks};
pub use special_stops::{SpecialStop, SpecialStops};
pub use spelled_markers::ClosingMatch;
pub use stop_strings::{StopMatcher, StopStrings};
pub use thinking::{Next, Part, Placing, Thinking, ThinkingMarkers};
pub use thinking_budget::{BudgetDemand, ThinkingBudget};
pub use token_bytes::TokenBytes;
pub use tokenizer::{AddedTokens, Tokenizer};
pub use utf8::Utf8Stream;
