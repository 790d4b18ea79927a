//! Errors in Anthropic's shape.

use actix_web::http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;

use crate::server::wire::error::ApiError;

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
    fn from(ApiError { status, message, param, code, .. }: &'a ApiError) -> Self {
        let kind = match *status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::REQUEST_TIMEOUT => "timeout_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        Self { r#type: "error", error: AnthropicCause { r#type: kind, message, param: param.as_deref(), code: *code } }
    }
}
