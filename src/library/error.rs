//! The library's one error, which has the status and the fields that the server would send.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::api::{ApiError, ErrorKind};

#[derive(Debug)]
pub struct Error {
    pub status: u16,
    pub message: String,
    pub param: Option<String>,
    pub code: Option<String>,
}

impl Error {
    pub(super) fn refusal(param: Option<&str>, message: impl Display) -> Self {
        let status = ErrorKind::InvalidRequest as u16;
        Self { status, message: message.to_string(), param: param.map(str::to_owned), code: None }
    }

    pub(super) fn fault(message: impl Display) -> Self {
        Self { status: ErrorKind::Internal as u16, message: message.to_string(), param: None, code: None }
    }

    pub(super) fn of_api(error: ApiError) -> Self {
        let message = error.to_string();
        let code = error.code.map(str::to_owned);
        Self { status: error.kind as u16, message, param: error.param, code }
    }
}

/// Turns a panic in `work` into an error. `work` must not leave shared state half-changed.
pub(super) fn guarded<T>(work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    let outcome = catch_unwind(AssertUnwindSafe(work));
    outcome.unwrap_or_else(|_| Err(Error::fault("The call panicked. Standard error has the cause.")))
}
