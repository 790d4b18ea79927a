//! The CPU back end.

mod experts;
mod k_quants;
mod kernels;
mod ops;
mod sampler;

pub use kernels::{InstructionSet, Isa, agrees_with_portable};
pub use ops::CpuBackend;
pub use sampler::{Divergence, DivergenceScratch, HostLogits};
pub(super) use {kernels::Ranked, sampler::SamplerWorker};
