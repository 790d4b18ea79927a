//! A back end that is chosen at run time.

use super::{CpuBackend, CudaBackend};

/// The engine's builder matches on this once. All code below it is generic, and all code above it names no back end.
pub enum AnyBackend {
    Cpu(Box<CpuBackend>),
    Cuda(Box<CudaBackend>),
    #[cfg(test)]
    Faulty(Box<super::faulty::Faulty>),
}
