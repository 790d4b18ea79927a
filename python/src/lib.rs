//! `verirow._native`, the extension module under the Python package. It only converts values and releases the GIL.
//! `python/verirow/_native.pyi` declares its types.

mod commands;
mod convert;
mod model;
mod tensors;
mod tokenizer;

use pyo3::prelude::*;
use verirow::library;

/// The commands need the allocator that their binary has, and `close` relies on it to return memory to the OS.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pyfunction]
fn flags() -> Vec<(String, bool)> {
    library::flags()
}

#[pyfunction]
fn reads_field(path: &str, name: &str) -> bool {
    library::reads_field(path, name)
}

#[pyfunction]
fn take_warnings() -> Vec<String> {
    library::take_warnings()
}

#[pymodule]
#[pyo3(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<model::Model>()?;
    module.add_class::<tokenizer::Tokenizer>()?;
    module.add_function(wrap_pyfunction!(flags, module)?)?;
    module.add_function(wrap_pyfunction!(reads_field, module)?)?;
    module.add_function(wrap_pyfunction!(take_warnings, module)?)?;
    module.add_function(wrap_pyfunction!(commands::run_verirow, module)?)?;
    module.add_function(wrap_pyfunction!(commands::run_loadtest, module)?)
}
