//! The error for a model feature that has no CUDA kernel.

use crate::backend::BackendError;

pub fn unbuilt(what: &str) -> BackendError {
    BackendError::Device(format!("--device cuda has no kernels for {what}"))
}
