//! A back end that is chosen at run time.

use super::{CpuBackend, CudaBackend};

/// The engine's builder matches on this once. The code below the builder is generic over the back end, and the code
/// above it never names one.
pub enum AnyBackend {
    Cpu(Box<CpuBackend>),
    Cuda(Box<CudaBackend>),
    #[cfg(test)]
    Faulty(Box<super::faulty::Faulty>),
}
