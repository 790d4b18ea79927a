//! The back end for NVIDIA GPUs. It needs only the driver and NVRTC, and loads both at run time, so the same binary
//! also runs on a machine without them.

mod arena;
mod attention;
mod attention_plan;
mod compiler;
mod driver;
mod experts;
mod kernel_times;
mod launch;
mod lists;
mod low_rank;
mod matmul;
mod matrix;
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
}

impl CudaBackend {
    /// Compiles the kernels, and checks them against the CPU kernels for `isa`.
    pub fn open(isa: Isa, kernels: Option<CudaKernels>, arithmetic: Arithmetic) -> Result<Self> {
        let libraries = [
            (Gpu::has_driver(), "the NVIDIA driver (libcuda.so.1)"),
            (compiler::is_present(), "NVRTC (libnvrtc.so.12 or .13)"),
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
        if kernels == Some(CudaKernels::Hopper) && !is_hopper {
            return Err(BackendError::Device(format!(
                "{name} is sm_{capability}, and --cuda-kernels hopper needs sm_90"
            )));
        }
        let parts = if arithmetic == Arithmetic::Exact { 2 } else { 1 };
        let stream = Stream::new(gpu, Target { capability, is_hopper, parts })?;
        let nvrtc = compiler::version();
        let mut backend = Self::new(stream, format!("cuda_sm{capability}_nvrtc{nvrtc}"), isa);
        self_check::run(&mut backend, isa, arithmetic)?;
        tracing::info!(gpu = name, capability, nvrtc, "the GPU's start-up check against the CPU passed");
        tracing::warn!("the CUDA back end has not been run on hardware by its developers; see docs/cuda.md");
        Ok(backend)
    }
}
