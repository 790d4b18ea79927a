//! Reads and checks the logprobs in a choice of `POST /inference/v1/generate`, from this server or from vLLM.
//! [`weight_versions`] and [`routed_experts`] read the other fields of a choice that a trainer needs.
//!
//! ```
//! use verirow::rollout::{Format, Selection, decode};
//!
//! let choice = serde_json::json!({
//!     "token_ids": [9],
//!     "compact_logprobs": {"data": "BAAAAAkAAAAYcjG/GHIxvw==", "format": "u32-f32-le-v1", "offsets": [0, 2]},
//!     "sampling_mask": [[4, 9]],
//! });
//! assert_eq!(Format::detect(&choice)?, Format::Compact);
//! let rows = decode(&choice, Selection::Support)?;
//! assert_eq!(rows[0].sampled.logprob, 0.5_f32.ln());
//! assert_eq!(rows[0].candidates.len(), 2);
//! # Ok::<(), verirow::rollout::DecodeError>(())
//! ```

pub(crate) mod encode;
mod parse;
pub(crate) mod routes;
mod select;
#[cfg(test)]
mod tests;
mod versions;

pub use routes::{RoutedExperts, routed_experts};
use serde_json::Value;
pub use versions::{VersionSpan, weight_versions};

use crate::sampling::IMPOSSIBLE;

const COMPACT_FORMAT: &str = "u32-f32-le-v1";

/// How a choice carries its logprobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// The logprobs are JSON entries in `logprobs.content`.
    Native,
    /// The logprobs are packed as `u32-f32-le-v1` in `compact_logprobs`.
    Compact,
}

impl Format {
    /// Returns a choice's format. It fails if the choice has no logprobs, or has them in an unknown format.
    pub fn detect(choice: &Value) -> Result<Self, DecodeError> {
        match &choice["compact_logprobs"] {
            Value::Null if choice["logprobs"]["content"].is_array() => Ok(Self::Native),
            Value::Null => Err(DecodeError::new(Problem::Missing, "the choice has no logprobs")),
            compact if compact["format"] == COMPACT_FORMAT => Ok(Self::Compact),
            compact => Err(DecodeError::new(Problem::Malformed, format!("unknown format {}", compact["format"]))),
        }
    }
}

/// Which of each row's tokens to keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Selection {
    /// Keeps only the sampled token.
    Sampled,
    /// Keeps the best k tokens, except any that tie with the next one. Ask the server for k + 2, or for the sampling
    /// mask. The result doesn't depend on which token was sampled.
    Head(usize),
    /// Keeps every token that could have been sampled. The choice must have the sampling mask.
    Support,
}

/// A token and its log-probability.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// The token's id.
    pub id: u32,
    /// The log-probability, in nats.
    pub logprob: f32,
}

/// One generated position.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Row {
    /// The token that was generated.
    pub sampled: Candidate,
    /// The selected tokens. The best come first, and ties go by ascending id.
    pub candidates: Vec<Candidate>,
}

/// The kind of a [`DecodeError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Problem {
    /// A field has the wrong type, or a buffer isn't base64 or has the wrong length.
    Malformed,
    /// Offsets or counts don't divide the entries into one row for each token.
    Rows,
    /// A value is not a valid log-probability, or a row's probabilities don't add up correctly.
    Mass,
    /// A probability that the selection needs isn't there.
    Missing,
    /// The sampled token disagrees with its entry or its mask.
    SampledToken,
    /// An id is listed twice with different values, or twice in a mask.
    Repeated,
}

/// Why a choice can't be trusted.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct DecodeError {
    problem: Problem,
    message: String,
}

impl DecodeError {
    fn new(problem: Problem, message: impl Into<String>) -> Self {
        Self { problem, message: message.into() }
    }

    /// Returns the kind of the error.
    pub fn problem(&self) -> Problem {
        self.problem
    }
}

/// Returns one row for each of the choice's `token_ids`. The choice may have either format.
pub fn decode(choice: &Value, selection: Selection) -> Result<Vec<Row>, DecodeError> {
    let in_row = |index: usize, error: DecodeError| DecodeError::new(error.problem, format!("token {index}: {error}"));
    let rows = parse::rows(choice)?.into_iter().enumerate();
    rows.map(|(index, row)| select::select(row, selection).map_err(|error| in_row(index, error))).collect()
}
