//! Errors in OpenAI's format.

use std::fmt::Display;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use crate::budget::Shortage;
use crate::engine::Failure;

const CONTEXT_OVERFLOW: &str = "context_length_exceeded";

/// Each kind has the number of the HTTP status that OpenAI's API gives it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    InvalidRequest = 400,
    Unauthorized = 401,
    Forbidden = 403,
    NotFound = 404,
    MethodNotAllowed = 405,
    Timeout = 408,
    Conflict = 409,
    TooLarge = 413,
    UnsupportedEncoding = 415,
    RateLimited = 429,
    Internal = 500,
    Unavailable = 503,
}

impl ErrorKind {
    pub fn is_server_fault(self) -> bool {
        matches!(self, Self::Internal | Self::Unavailable)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub kind: ErrorKind,
    pub(super) message: String,
    pub param: Option<String>,
    pub code: Option<&'static str>,
    pub retry_seconds: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Error")]
pub struct ErrorBody<'a> {
    error: ErrorDetail<'a>,
}

#[derive(Serialize, JsonSchema)]
struct ErrorDetail<'a> {
    message: &'a str,
    r#type: &'static str,
    /// The request field that caused the error.
    param: Option<&'a str>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), param: None, code: None, retry_seconds: None }
    }

    pub fn unauthorized(has_key: bool) -> Self {
        let message = if has_key {
            "The API key is not valid."
        } else {
            "This server needs an API key: send `Authorization: Bearer KEY`."
        };
        Self::new(ErrorKind::Unauthorized, message).with_code("invalid_api_key")
    }

    /// Makes a 400 error whose message is the field's name followed by `problem`.
    pub fn invalid(field: &str, problem: impl Display) -> Self {
        Self::new(ErrorKind::InvalidRequest, format!("`{field}` {problem}.")).with_param(field)
    }

    /// Makes the error for a prompt that is too long. Clients recognize it by its code, or by the phrase "prompt is too
    /// long" or "maximum context length".
    pub fn context_overflow(field: &str, tokens: impl Display, limit: usize) -> Self {
        let message = format!(
            "The prompt is too long: `{field}` has {tokens} tokens, and this model's maximum context length is {limit} \
             tokens, the reply included."
        );
        Self::new(ErrorKind::InvalidRequest, message).with_param(field).with_code(CONTEXT_OVERFLOW)
    }

    pub fn is_context_overflow(&self) -> bool {
        self.code == Some(CONTEXT_OVERFLOW)
    }

    pub fn too_many_logprobs(cause: impl Display) -> Self {
        let message = format!(
            "Too many logprobs: {cause} (the server's --max-logprob-cells). Set a lower max_tokens, ask for fewer \
             choices or alternatives, or narrow a sampling mask with top_k."
        );
        Self::new(ErrorKind::InvalidRequest, message).with_param("logprobs").with_code("too_many_logprobs")
    }

    pub fn at_limit(cause: impl Display, retry_seconds: u64) -> Self {
        let message = format!("This tenant is at a limit: {cause}. Try again in {retry_seconds} s.");
        Self::new(ErrorKind::RateLimited, message).with_code("rate_limit_exceeded").with_retry(retry_seconds)
    }

    pub fn internal(cause: impl Display) -> Self {
        Self::new(ErrorKind::Internal, format!("The request failed: {cause}."))
    }

    pub fn with_retry(self, seconds: u64) -> Self {
        Self { retry_seconds: Some(seconds), ..self }
    }

    pub fn with_param(self, param: &str) -> Self {
        Self { param: Some(param.to_owned()), ..self }
    }

    pub fn with_advice(self, sentence: &str) -> Self {
        Self { message: format!("{} {sentence}", self.message), ..self }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn body(&self) -> ErrorBody<'_> {
        let kind = match self.kind {
            ErrorKind::RateLimited => "rate_limit_error",
            kind if kind.is_server_fault() => "server_error",
            _ => "invalid_request_error",
        };
        ErrorBody {
            error: ErrorDetail { message: &self.message, r#type: kind, param: self.param.as_deref(), code: self.code },
        }
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Impossible(_) => {
                Self::new(ErrorKind::InvalidRequest, format!("The reply can't be finished: {failure}."))
                    .with_code("impossible_reply")
            }
            Failure::OtherFingerprint { .. } => {
                Self::new(ErrorKind::Conflict, format!("The request's `system_fingerprint` can't be met: {failure}."))
                    .with_param("system_fingerprint")
                    .with_code("fingerprint_mismatch")
            }
            _ => Self::internal(failure),
        }
    }
}

impl From<Shortage> for ApiError {
    fn from(shortage: Shortage) -> Self {
        match shortage {
            Shortage::TooLarge { .. } => {
                let advice = "Set a lower max_tokens, send less text, ask for fewer choices or logprobs, narrow a \
                    sampling mask with top_k, or stream the reply.";
                Self::new(ErrorKind::TooLarge, format!("The request is too large: {shortage}. {advice}"))
                    .with_code("request_too_large")
            }
            Shortage::Grammar => {
                Self::new(ErrorKind::InvalidRequest, format!("The reply can't be finished: {shortage}."))
                    .with_code("impossible_reply")
            }
            _ => Self::at_limit(shortage, 1),
        }
    }
}

/// Returns a client's value as text that is short enough to quote in an error.
pub fn shown(value: &Value) -> String {
    const LIMIT: usize = 80;
    let text = value.to_string();
    if text.len() <= LIMIT { text } else { format!("{}...", &text[..text.floor_char_boundary(LIMIT)]) }
}
