//! Parses a request's body into JSON fields, within limits.

use actix_web::http::StatusCode;
use serde_json::Value;

use super::error::ApiError;
use super::parsing::Parsing;
use super::reading::Field;
use super::service::Service;
use crate::server::budget::Budget;

pub const MAX_BODY_BYTES: usize = 32 << 20;

pub fn too_large() -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("The body is over {MAX_BODY_BYTES} bytes."))
}

pub fn to_json(reply: &impl serde::Serialize) -> String {
    serde_json::to_string(reply).expect("a reply's keys are strings or numbers")
}

/// Parses `bytes` as JSON, and lends the result to `read` as a field.
pub fn parse_body<T>(
    service: &Service,
    budget: &Budget,
    bytes: &[u8],
    read: impl FnOnce(Field) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    let parsing = Parsing::new(service, budget);
    parsing.admit_json("body", bytes)?;
    let json: Value = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
        .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, format!("The body is not valid JSON: {error}.")))?;
    read(Field::body(&json, &parsing))
}
