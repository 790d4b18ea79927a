//! Reads a request's JSON body, whatever its content type says.

use actix_web::http::StatusCode;
use actix_web::web;
use serde_json::Value;

use super::error::ApiError;
use super::fields::{Field, Object};
use super::service::Service;

const MAX_BODY_BYTES: usize = 32 << 20;

/// Runs `handle` on the body off the async threads, since parsing and tokenizing can take long.
pub async fn with_body<T: Send + 'static>(
    service: &web::Data<Service>,
    payload: web::Payload,
    handle: impl FnOnce(&Service, &Object) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let too_large =
        |_| ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("The body is over {MAX_BODY_BYTES} bytes."));
    let bytes = payload.to_bytes_limited(MAX_BODY_BYTES).await.map_err(too_large)?;
    let bytes =
        bytes.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, format!("The body broke off: {error}.")))?;
    let service = service.clone();
    web::block(move || {
        let json: Value = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
            .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, format!("The body is not valid JSON: {error}.")))?;
        let body = Field::body(&json).object()?;
        if let Some(name) = body.read("model", Field::string)? {
            service.check_model(name)?;
        }
        handle(&service, &body)
    })
    .await?
}
