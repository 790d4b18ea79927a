//! The errors of a whole run, and those of one line.

use std::fmt::Display;
use std::path::Path;

use serde::Serialize;

/// A message that says why the run can't go on.
pub type Error = String;

pub fn file_error(path: &Path, cause: impl Display) -> Error {
    format!("{}: {cause}", path.display())
}

/// Says why a line of the input is no request. It is the `error` of the line's output.
#[derive(Serialize)]
pub struct LineError {
    code: &'static str,
    message: String,
}

impl LineError {
    /// The message names the line, because the line may have no `custom_id` by which to find it.
    pub fn new(line: usize, code: &'static str, problem: impl Display) -> Self {
        Self { code, message: format!("Line {line} {problem}.") }
    }
}
