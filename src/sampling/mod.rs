//! From rows of logits to tokens and their logprobs.

mod collector;
mod cutoffs;
mod divergence;
mod edits;
mod noise;
mod normalized;
mod on_device;
mod params;
mod race;
mod rows;
mod sampler;
#[cfg(test)]
mod tests;
mod verify;

pub use collector::{Alternative, LogprobCollector, LogprobMode, LogprobSpec, PromptRow, TokenLogprobs};
pub use divergence::{Divergence, DivergenceScratch};
pub use on_device::{PickJob, Picked, Report, ReportJob, RowDevice, Source, decide_on, score_on};
pub use params::SamplingParams;
pub use rows::{HostLogits, RowError, RowLayout};
pub use sampler::RowSampler;
pub use verify::{DecideTimes, Verdict, Verification, VerifyScratch};
