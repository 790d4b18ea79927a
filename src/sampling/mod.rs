//! The rules that turn rows of logits into tokens and logprobs. Every back end follows the rules in this module.
//!
//! A back end supplies two operations on a row. It picks a token, and it reports the logits, ranks and softmax sum from
//! which logprobs are computed.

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
