//! The flags that choose what a model runs on, and at what precision.

use std::sync::OnceLock;

use clap::{Args, ValueEnum};

use super::{Error, count};
use crate::backend::{AnyBackend, CpuBackend, CudaBackend, CudaKernels, InstructionSet, Isa, agrees_with_portable};
use crate::model::Precision;
use crate::tensor::{Arithmetic, KvDtype, Quantization};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Device {
    Cpu,
    /// The first visible NVIDIA GPU
    Cuda,
}

#[derive(Args)]
pub struct ComputeArguments {
    /// What the model runs on
    #[arg(long, env = "VERIROW_DEVICE", default_value = "cpu")]
    pub device: Device,

    /// Threads for the model [default: the usable cores, within a container's CPU limit]
    #[arg(long, env = "VERIROW_THREADS", value_name = "N", value_parser = count(1, 1024))]
    threads: Option<usize>,

    /// Which CPU kernels to use; all give bit-identical results [default: the fastest that this CPU has]
    #[arg(long, env = "VERIROW_CPU_KERNELS", value_name = "SET")]
    cpu_kernels: Option<InstructionSet>,

    /// Which GPU kernels to use; all give bit-identical results [default: the fastest that this GPU has]
    #[arg(long, env = "VERIROW_CUDA_KERNELS", value_name = "SET")]
    cuda_kernels: Option<CudaKernels>,

    #[arg(skip)]
    checked_isa: OnceLock<Isa>,
}

impl ComputeArguments {
    pub fn threads(&self) -> usize {
        self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// Returns the fastest allowed instruction set whose kernels give the same bits as the portable ones on this CPU.
    pub fn isa(&self) -> Result<Isa, Error> {
        if let Some(&isa) = self.checked_isa.get() {
            return Ok(isa);
        }
        for isa in Isa::available().filter(|isa| self.cpu_kernels.is_none_or(|set| set == isa.set())) {
            if agrees_with_portable(isa)? {
                return Ok(*self.checked_isa.get_or_init(|| isa));
            }
            tracing::warn!("the {} kernels differ from the portable ones on this CPU, and stay off", isa.set().name());
        }
        let set = self.cpu_kernels.unwrap_or(InstructionSet::Portable);
        Err(format!("--cpu-kernels {}: this CPU lacks those instructions, or computes them wrongly", set.name()).into())
    }

    pub fn backend(&self, precision: Precision) -> Result<AnyBackend, Error> {
        Ok(match self.device {
            Device::Cpu => AnyBackend::Cpu(Box::new(self.cpu_backend(precision)?)),
            Device::Cuda => AnyBackend::Cuda(Box::new(self.cuda_backend(precision)?)),
        })
    }

    fn cuda_backend(&self, precision: Precision) -> Result<CudaBackend, Error> {
        if precision.quantization == Some(Quantization::Q4K) {
            return Err("--device cuda has no kernels for --quantization q4_k; use q8_0 or q4_0".into());
        }
        if precision.kv_dtype == KvDtype::I16 {
            return Err("--device cuda has no kernels for --kv-cache-dtype i16; use f16 or f32".into());
        }
        let opened = CudaBackend::open(self.isa()?, self.cuda_kernels, precision.arithmetic);
        Ok(opened.map_err(|error| format!("--device cuda: {error}"))?)
    }

    pub fn cpu_backend(&self, precision: Precision) -> Result<CpuBackend, Error> {
        let threads = self.threads();
        let backend = CpuBackend::new(self.isa()?, threads);
        let backend = backend.map_err(|error| format!("could not start {threads} threads: {error}"))?;
        Ok(backend.with_arithmetic(precision.arithmetic))
    }
}

#[derive(Args)]
pub struct PrecisionArguments {
    /// Quantize the weights as they load
    #[arg(long, env = "VERIROW_QUANTIZATION", value_name = "TYPE")]
    quantization: Option<Quantization>,

    /// How cached keys and values are stored [default: f32; i16 under --precision fast; f16 on a GPU]
    #[arg(long, env = "VERIROW_KV_CACHE_DTYPE", value_name = "TYPE")]
    kv_cache_dtype: Option<KvDtype>,

    /// How closely matrix multiplications follow f32 arithmetic
    #[arg(long, env = "VERIROW_PRECISION", default_value = "exact")]
    precision: Arithmetic,
}

impl PrecisionArguments {
    pub fn precision(&self, device: Device) -> Precision {
        let usual = match (device, self.precision) {
            (Device::Cuda, _) => KvDtype::F16,
            (Device::Cpu, Arithmetic::Fast) => KvDtype::I16,
            (Device::Cpu, Arithmetic::Exact) => KvDtype::F32,
        };
        Precision {
            quantization: self.quantization,
            kv_dtype: self.kv_cache_dtype.unwrap_or(usual),
            arithmetic: self.precision,
        }
    }
}
