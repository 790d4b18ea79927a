//! Parses a request's body into JSON fields, within limits.

use crate::api::ErrorKind;
use serde_json::Value;

use super::error::ApiError;
use super::parsing::Parsing;
use super::reading::Field;
use super::service::Service;
use crate::budget::Budget;

const MAX_TEXT_BODY_BYTES: usize = 32 << 20;
/// A model that takes images has this higher limit.
pub const MAX_BODY_BYTES: usize = 128 << 20;

impl Service {
    pub fn max_body_bytes(&self) -> usize {
        if self.info.images.is_ok() { MAX_BODY_BYTES } else { MAX_TEXT_BODY_BYTES }
    }
}

pub fn too_large(limit: usize) -> ApiError {
    ApiError::new(ErrorKind::TooLarge, format!("The body is over {limit} bytes."))
}

pub fn to_json(reply: &impl serde::Serialize) -> String {
    serde_json::to_string(reply).expect("a reply's keys are strings or numbers")
}

/// Parses `bytes` as JSON, and passes the result to `read` as a field. `alias` is an id that the request has outside
/// its body, such as its `X-Request-Id`.
pub fn parse_body<T>(
    service: &Service,
    budget: &Budget,
    alias: Option<&str>,
    bytes: &[u8],
    read: impl FnOnce(Field) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    let mut parsing = Parsing::new(service, budget);
    parsing.alias = alias;
    parsing.admit_json("body", bytes)?;
    let without_bom = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let json: Value = serde_json::from_slice(without_bom)
        .map_err(|error| ApiError::new(ErrorKind::InvalidRequest, format!("The body is not valid JSON: {error}.")))?;
    read(Field::body(&json, &parsing))
}
