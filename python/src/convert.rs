//! Turns the library's data and errors into Python's objects and exceptions.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyList};
use verirow::library::{Data, Error};

pub fn to_object(py: Python<'_>, data: Data) -> PyResult<Bound<'_, PyAny>> {
    match data {
        Data::None => Ok(py.None().into_bound(py)),
        Data::Integer(integer) => integer.into_bound_py_any(py),
        Data::Float(float) => float.into_bound_py_any(py),
        Data::Text(text) => text.into_bound_py_any(py),
        Data::Bytes(bytes) => Ok(PyBytes::new(py, &bytes).into_any()),
        Data::Array { dtype, shape, bytes } => {
            // An array over a `bytearray` is writable, which `torch.from_numpy` wants.
            let buffer = PyByteArray::new(py, &bytes);
            py.import("numpy")?.call_method1("ndarray", (shape, dtype, buffer))
        }
        Data::List(items) => {
            let list = PyList::empty(py);
            for item in items {
                list.append(to_object(py, item)?)?;
            }
            Ok(list.into_any())
        }
        Data::Record(fields) => {
            let record = PyDict::new(py);
            for (name, value) in fields {
                record.set_item(name, to_object(py, value)?)?;
            }
            Ok(record.into_any())
        }
    }
}

/// Returns a `RequestError` or an `EngineError`, without raising it.
pub fn to_exception(py: Python<'_>, error: Error) -> PyResult<Bound<'_, PyAny>> {
    let Error { status, message, param, code } = error;
    py.import("verirow.errors")?.call_method1("_of_status", (status, message, param, code))
}

pub fn to_error(py: Python<'_>, error: Error) -> PyErr {
    match to_exception(py, error) {
        Ok(exception) => PyErr::from_value(exception),
        Err(failure) => failure,
    }
}

/// Runs `work` without the GIL, and raises its error.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T, Error> + Send) -> PyResult<T> {
    py.detach(work).map_err(|error| to_error(py, error))
}
