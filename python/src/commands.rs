//! The wheel's two commands.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use pyo3::prelude::*;

#[pyfunction]
pub fn run_verirow(py: Python<'_>, command_line: Vec<OsString>) -> u8 {
    py.detach(move || finish(verirow::run_with(command_line)))
}

#[pyfunction]
pub fn run_loadtest(py: Python<'_>, command_line: Vec<OsString>) -> u8 {
    py.detach(move || finish(verirow_loadtest::run_with(command_line)))
}

/// Does what Rust's runtime does after `main`, and returns the exit status.
fn finish(code: ExitCode) -> u8 {
    std::io::stdout().flush().ok();
    // An `ExitCode` can be compared, and has no accessor.
    (0..=u8::MAX).find(|&status| ExitCode::from(status) == code).unwrap_or(1)
}
