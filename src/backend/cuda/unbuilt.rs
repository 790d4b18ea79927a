//! Refuses by name what the kernels can't do.

use crate::backend::BackendError;

pub fn unbuilt(what: &str) -> BackendError {
    BackendError::Device(format!("--device cuda has no kernels for {what}"))
}
