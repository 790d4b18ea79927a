//! The flags that choose what a model runs on.

use clap::Args;

use super::{Error, count};
use crate::backend::CpuBackend;
use crate::kernels::{InstructionSet, Isa};

#[derive(Args)]
pub struct ComputeArguments {
    /// Threads for the model [default: the usable cores, within a container's CPU limit]
    #[arg(long, env = "VERIROW_THREADS", value_name = "N", value_parser = count(1, 1024))]
    threads: Option<usize>,

    /// Which CPU kernels to use; all give the same bits [default: the fastest that this CPU has]
    #[arg(long, env = "VERIROW_CPU_KERNELS", value_name = "SET")]
    cpu_kernels: Option<InstructionSet>,
}

impl ComputeArguments {
    pub fn threads(&self) -> usize {
        self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
    }

    pub fn isa(&self) -> Result<Isa, Error> {
        let Some(set) = self.cpu_kernels else { return Ok(Isa::best()) };
        Isa::detect(set)
            .ok_or_else(|| format!("--cpu-kernels {}: this CPU lacks those instructions", set.name()).into())
    }

    pub fn backend(&self) -> Result<CpuBackend, Error> {
        let threads = self.threads();
        Ok(CpuBackend::new(self.isa()?, threads)
            .map_err(|error| format!("could not start {threads} threads: {error}"))?)
    }
}
