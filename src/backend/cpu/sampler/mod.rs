//! Samples tokens and computes logprobs from rows of logits in host memory.

mod cutoffs;
mod divergence;
mod pick;
mod race;
mod report;
mod rows;
#[cfg(test)]
mod tests;
mod worker;

pub use divergence::{Divergence, DivergenceScratch};
pub use rows::HostLogits;
pub use worker::SamplerWorker;
