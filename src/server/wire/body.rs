//! Parses a request's body into JSON fields, within limits.

use actix_web::http::StatusCode;
use serde_json::Value;

use super::error::ApiError;
use super::reading::Field;
use super::service::Service;

pub const MAX_BODY_BYTES: usize = 32 << 20;
const MAX_DEPTH: usize = 64;
/// The number of JSON values is limited because a parsed value takes 72 bytes, however short its text.
const MAX_VALUES: usize = 4_000_000;

pub fn too_large() -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("The body is over {MAX_BODY_BYTES} bytes."))
}

pub fn to_json(reply: &impl serde::Serialize) -> String {
    serde_json::to_string(reply).expect("a reply's keys are strings or numbers")
}

/// Parses `bytes` as JSON, and lends the result to `read` as a field.
pub fn parse_body<T>(
    service: &Service,
    bytes: &[u8],
    read: impl FnOnce(Field) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    check_shape(bytes)?;
    let json: Value = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
        .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, format!("The body is not valid JSON: {error}.")))?;
    read(Field::body(&json, service))
}

/// Checks the JSON's depth and number of values without building it.
fn check_shape(bytes: &[u8]) -> Result<(), ApiError> {
    let (mut depth, mut values, mut in_string, mut escaped) = (0_usize, 0, false, false);
    for &byte in bytes {
        match byte {
            _ if escaped => escaped = false,
            b'"' => in_string = !in_string,
            _ if in_string => escaped = byte == b'\\',
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(ApiError::invalid("body", format!("is nested more than {MAX_DEPTH} deep")));
        }
        if values > MAX_VALUES {
            return Err(ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("The body has more than {MAX_VALUES} JSON values."),
            ));
        }
    }
    Ok(())
}
