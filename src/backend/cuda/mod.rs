//! The back end for NVIDIA GPUs. It needs only the driver and NVRTC, and loads both at run time, so the same binary
//! also runs on a machine without them.

mod cache;
mod compiler;
mod driver;
mod matrix;
mod ops;
mod sampler;
mod self_check;
mod stream;

use driver::Gpu;
pub use ops::CudaBackend;
use stream::Stream;

use super::cpu::Isa;
use super::{BackendError, Result};

/// Compute capability 8.0 is the first whose tensor cores support bf16.
const LEAST_CAPABILITY: i32 = 80;

impl CudaBackend {
    /// Compiles the kernels, and checks them against the CPU kernels for `isa`.
    pub fn open(isa: Isa) -> Result<Self> {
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
        let (name, capability) = (gpu.name.clone(), gpu.capability);
        if capability < LEAST_CAPABILITY {
            return Err(BackendError::Device(format!(
                "{name} is sm_{capability}, and the kernels need sm_{LEAST_CAPABILITY} or later"
            )));
        }
        let (stream, nvrtc) = (Stream::new(gpu, &compiler::cubin(capability)?)?, compiler::version());
        let mut backend = Self::new(stream, format!("cuda_sm{capability}_nvrtc{nvrtc}"), isa);
        self_check::run(&mut backend, isa)?;
        tracing::warn!(
            gpu = name,
            "the CUDA back end has not yet been run on hardware by its developers; its start-up check against the CPU passed here"
        );
        Ok(backend)
    }
}
