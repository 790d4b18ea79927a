//! Lends the memory of Python's arrays to the engine.

use std::sync::Arc;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use verirow::library::MemoryTensor;

/// A tensor's name, its type as safetensors spells it, its shape, and an object whose buffer has its bytes.
pub type GivenTensor<'py> = (String, String, Vec<usize>, Bound<'py, PyAny>);

/// The buffer is contiguous.
struct LentBytes(PyUntypedBuffer);

impl AsRef<[u8]> for LentBytes {
    #[allow(unsafe_code)]
    fn as_ref(&self) -> &[u8] {
        let length = self.0.len_bytes();
        if length == 0 {
            return &[];
        }
        // SAFETY: a contiguous buffer has `length` bytes at this address, and its exporter keeps them there until the
        // buffer is released. `update_weights` documents that no other thread may write to the arrays meanwhile.
        unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast::<u8>(), length) }
    }
}

pub fn lend((name, dtype, shape, object): GivenTensor<'_>) -> PyResult<MemoryTensor> {
    let buffer = PyUntypedBuffer::get(&object)?;
    if !buffer.is_c_contiguous() {
        return Err(PyBufferError::new_err(format!("{name}: the buffer is not contiguous")));
    }
    Ok(MemoryTensor { name, dtype, shape, data: Arc::new(LentBytes(buffer)) })
}
