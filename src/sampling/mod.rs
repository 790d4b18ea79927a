//! From rows of logits to tokens and their logprobs.

mod collector;
mod cutoffs;
mod noise;
mod params;
mod race;
mod rows;
mod sampler;
#[cfg(test)]
mod tests;
mod verify;

pub use collector::{LogprobCollector, LogprobMode, LogprobSpec, TokenLogprobs};
pub use params::SamplingParams;
pub use rows::{HostLogits, RowError, RowLayout};
pub use sampler::RowSampler;
pub use verify::{DecideTimes, Verdict, Verification, VerifyScratch};
