//! The start-up check. Before anything is served, it runs every kernel on synthetic data and compares the results with
//! the CPU back end's.

mod comparison;
mod layer;
mod products;
mod sample_data;
mod sampler;

use super::CudaBackend;
use crate::backend::cpu::{CpuBackend, Isa};
use crate::backend::{BackendError, Result};
use crate::tensor::Arithmetic;

pub fn run(backend: &mut CudaBackend, isa: Isa, arithmetic: Arithmetic) -> Result<()> {
    let cpu = &mut CpuBackend::new(isa, 1).map_err(|source| BackendError::Allocation { what: "a thread", source })?;
    products::check(backend)?;
    if tracing::enabled!(tracing::Level::DEBUG) {
        products::log_drift(backend)?;
    }
    layer::check(backend, cpu, arithmetic)?;
    sampler::check(backend)
}
