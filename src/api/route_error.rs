//! Chooses the status and the format in which a route reports an error.

use serde::Serialize;

use super::error::{ApiError, ErrorBody, ErrorKind};
use super::judging::decisions::systemone;
use super::judging::decisions::systemone_error::SystemOneError;
use super::messages::{self, AnthropicError};

/// TypeSafe's API gives this status to invalid input.
const UNPROCESSABLE_CONTENT: u16 = 422;

/// An error as the clients of one route expect it.
pub struct RouteError<'a> {
    pub status: u16,
    pub body: RouteErrorBody<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum RouteErrorBody<'a> {
    OpenAi(ErrorBody<'a>),
    Anthropic(AnthropicError<'a>),
    SystemOne(SystemOneError<'a>),
}

impl<'a> RouteError<'a> {
    pub fn new(path: &str, error: &'a ApiError) -> Self {
        let status = error.kind as u16;
        if path.starts_with(messages::PATH) {
            Self { status, body: RouteErrorBody::Anthropic(error.into()) }
        } else if path == systemone::PATH {
            let status = if error.kind == ErrorKind::InvalidRequest { UNPROCESSABLE_CONTENT } else { status };
            Self { status, body: RouteErrorBody::SystemOne(error.into()) }
        } else {
            Self { status, body: RouteErrorBody::OpenAi(error.body()) }
        }
    }
}
