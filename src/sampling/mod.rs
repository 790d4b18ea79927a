//! The rules by which rows of logits become tokens and logprobs. Each is stated once here, and every back end follows
//! it.
//!
//! A back end supplies two operations on a row: it picks a token, and it reports the numbers that logprobs are made of.

mod batched;
mod collector;
mod edits;
mod layout;
mod logprobs;
mod noise;
mod params;
mod report;
mod sampler;
mod support;
mod verify;

pub use batched::{BatchedRows, DevicePick, DeviceReportJob, PickJob, sample_batched};
pub use collector::{LogprobCollector, PromptRow, RecordMismatch};
pub use edits::RowEdits;
pub use layout::{RowError, RowLayout};
pub use logprobs::{Alternative, IMPOSSIBLE, LogprobMode, LogprobSpec, TokenLogprobs};
#[cfg(test)]
pub use noise::NoiseKey;
pub use noise::{BLOCK_TOKENS, Noise};
pub use params::SamplingParams;
pub use report::{Distribution, RankedLogit, Report, ReportJob, Softmax};
pub use sampler::{Pick, RowSampler};
pub use support::Support;
pub use verify::{SampleTimes, Verification, VerifyResult};
