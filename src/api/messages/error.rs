//! Errors in Anthropic's format.

use crate::api::ErrorKind;
use schemars::JsonSchema;
use serde::Serialize;

use crate::api::error::ApiError;

#[derive(Serialize, JsonSchema)]
pub struct AnthropicError<'a> {
    r#type: &'static str,
    error: AnthropicCause<'a>,
}

#[derive(Serialize, JsonSchema)]
struct AnthropicCause<'a> {
    r#type: &'static str,
    message: &'a str,
    /// The request field that caused the error.
    param: Option<&'a str>,
    code: Option<&'static str>,
}

impl<'a> From<&'a ApiError> for AnthropicError<'a> {
    fn from(ApiError { kind, message, param, code, .. }: &'a ApiError) -> Self {
        let kind = match *kind {
            ErrorKind::Unauthorized => "authentication_error",
            ErrorKind::Forbidden => "permission_error",
            ErrorKind::NotFound => "not_found_error",
            ErrorKind::Timeout => "timeout_error",
            ErrorKind::TooLarge => "request_too_large",
            ErrorKind::RateLimited => "rate_limit_error",
            ErrorKind::Unavailable => "overloaded_error",
            kind if kind.is_server_fault() => "api_error",
            _ => "invalid_request_error",
        };
        Self { r#type: "error", error: AnthropicCause { r#type: kind, message, param: param.as_deref(), code: *code } }
    }
}
