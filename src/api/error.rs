//! Errors in OpenAI's shape.

use std::fmt::Display;

use actix_web::error::BlockingError;
use actix_web::http::StatusCode;
use actix_web::{HttpResponse, ResponseError};
use serde_json::{Value, json};

use crate::engine::Failure;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None }
    }

    /// `problem` goes on from the field's name.
    pub fn invalid(field: &str, problem: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, format!("`{field}` {problem}.")).with_param(field)
    }

    /// Clients recognize an overflow by this code or by one of the two phrases.
    pub fn context_overflow(field: &str, tokens: impl Display, limit: usize) -> Self {
        let message = format!(
            "The prompt is too long: `{field}` has {tokens} tokens, and this model's maximum context length is {limit} \
             tokens, the reply included."
        );
        Self::new(StatusCode::BAD_REQUEST, message).with_param(field).with_code("context_length_exceeded")
    }

    pub fn with_param(self, param: &str) -> Self {
        Self { param: Some(param.to_owned()), ..self }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl ResponseError for ApiError {
    fn status_code(&self) -> StatusCode {
        self.status
    }

    fn error_response(&self) -> HttpResponse {
        HttpResponse::build(self.status).json(self.body())
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Internal(_) => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, format!("The request failed: {failure}."))
            }
            Failure::TooManyCells(_) => {
                let message = format!(
                    "Too many logprobs: {failure} (the server's --max-logprob-cells). Ask for fewer \
                     tokens, choices or alternatives, or narrow a sampling mask with top_k or top_p."
                );
                Self::new(StatusCode::BAD_REQUEST, message).with_param("logprobs").with_code("too_many_logprobs")
            }
        }
    }
}

impl From<BlockingError> for ApiError {
    fn from(_: BlockingError) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "The server failed while handling the request.")
    }
}

/// A client's value, short enough to quote back.
pub fn shown(value: &Value) -> String {
    const LIMIT: usize = 80;
    let text = value.to_string();
    if text.len() <= LIMIT { text } else { format!("{}...", &text[..text.floor_char_boundary(LIMIT)]) }
}
