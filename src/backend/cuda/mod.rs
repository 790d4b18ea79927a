//! The back end for NVIDIA GPUs. It needs only the driver and NVRTC, and loads both at run time, so the same binary
//! also runs on a machine without them.

mod arena;
mod attention;
mod attention_plan;
mod compiler;
mod driver;
mod experts;
mod idle_time;
mod kernel_times;
mod launch;
mod lists;
mod low_rank;
mod matmul;
mod matrix;
mod nvrtc_library;
mod operand;
mod ops;
mod pages;
mod recurrence;
mod rows;
mod sampler;
mod self_check;
mod stream;
mod tiles;
mod unbuilt;

use compiler::Target;
use driver::Gpu;
pub use ops::CudaBackend;
use stream::Stream;

use super::cpu::Isa;
use super::{BackendError, Result};
use crate::tensor::Arithmetic;

/// Compute capability 8.0 is the first with asynchronous copies to shared memory (`cp.async`).
const LEAST_CAPABILITY: i32 = 80;
const HOPPER_CAPABILITY: i32 = 90;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum CudaKernels {
    /// For any GPU from sm_80 on
    Portable,
    /// For sm_90 alone
    Hopper,
    /// The same as `hopper`, but each kernel starts only when the previous one has ended
    HopperNoOverlap,
}

impl CudaBackend {
    /// Compiles the kernels, and checks them against the CPU kernels for `isa`.
    pub fn open(isa: Isa, kernels: Option<CudaKernels>, arithmetic: Arithmetic) -> Result<Self> {
        let driver_major = Gpu::driver_major_version();
        let libraries = [
            (driver_major.is_some(), "the NVIDIA driver (libcuda.so.1)"),
            (
                nvrtc_library::load(driver_major.unwrap_or(i32::MAX)),
                "NVRTC (libnvrtc.so.12 or .13, and no newer than the driver)",
            ),
        ];
        let missing: Vec<_> = libraries.into_iter().filter(|(is_there, _)| !is_there).map(|(_, name)| name).collect();
        if !missing.is_empty() {
            let missing = missing.join(" and ");
            return Err(BackendError::Device(format!(
                "could not find {missing}; see docs/cuda.md, or add the folder to LD_LIBRARY_PATH"
            )));
        }
        let gpu = Gpu::open()?;
        let name = gpu.name.clone();
        let capability = gpu.capability;
        if capability < LEAST_CAPABILITY {
            return Err(BackendError::Device(format!(
                "{name} is sm_{capability}, and the kernels need sm_{LEAST_CAPABILITY} or later"
            )));
        }
        let is_hopper = capability == HOPPER_CAPABILITY && kernels != Some(CudaKernels::Portable);
        if matches!(kernels, Some(CudaKernels::Hopper | CudaKernels::HopperNoOverlap)) && !is_hopper {
            return Err(BackendError::Device(format!(
                "{name} is sm_{capability}, and --cuda-kernels hopper needs sm_90"
            )));
        }
        let parts = if arithmetic == Arithmetic::Exact { 2 } else { 1 };
        let overlaps = is_hopper && kernels != Some(CudaKernels::HopperNoOverlap);
        let stream = Stream::new(gpu, Target { capability, is_hopper, overlaps, parts })?;
        let nvrtc = compiler::version();
        let mut backend = Self::new(stream, format!("cuda_sm{capability}_nvrtc{nvrtc}"), isa);
        self_check::run(&mut backend, isa, arithmetic)?;
        tracing::info!(gpu = name, capability, nvrtc, "the GPU's start-up check against the CPU passed");
        tracing::warn!("the CUDA back end has not been run on hardware by its developers; see docs/cuda.md");
        Ok(backend)
    }
}
