//! Which other sites' pages may call the API.

use std::str::FromStr;

use actix_cors::Cors;
use actix_web::body::MessageBody;
use actix_web::dev::{ServiceRequest, ServiceResponse};
use actix_web::http::header::{self, HeaderValue};
use actix_web::http::{Method, StatusCode};
use actix_web::middleware::{Condition, Next};

const EXPOSED_HEADERS: [&str; 2] = ["Retry-After", "X-Request-Id"];
const PREFLIGHT_SECONDS: usize = 600;

/// An allowed origin, in the form in which a browser sends it, or `*` for any.
#[derive(Clone)]
pub struct Origin(String);

#[derive(Debug, thiserror::Error)]
#[error("an origin is a scheme, a host and perhaps a port, such as https://app.example.com, or else *")]
pub struct InvalidOrigin;

impl FromStr for Origin {
    type Err = InvalidOrigin;

    fn from_str(text: &str) -> Result<Self, InvalidOrigin> {
        let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
        let is_host =
            |host: &str| !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-.:[]_".contains(c));
        if origin != "*" && !origin.split_once("://").is_some_and(|(scheme, host)| is_host(scheme) && is_host(host)) {
            return Err(InvalidOrigin);
        }
        let default_port = if origin.starts_with("https:") { ":443" } else { ":80" };
        Ok(Self(origin.strip_suffix(default_port).unwrap_or(&origin).to_owned()))
    }
}

pub fn allows(origins: &[Origin], origin: &HeaderValue) -> bool {
    origins.iter().any(|Origin(allowed)| allowed == "*" || allowed == origin)
}

pub fn middleware(origins: &[Origin]) -> Condition<Cors> {
    let allowed = origins.to_vec();
    let cors = Cors::default().allowed_origin_fn(move |origin, _| allows(&allowed, origin));
    // Any header is allowed, because SDKs send headers of their own.
    let cors = cors.allowed_methods([Method::GET, Method::POST, Method::DELETE]).allow_any_header();
    Condition::new(!origins.is_empty(), cors.expose_headers(EXPOSED_HEADERS).max_age(PREFLIGHT_SECONDS))
}

/// Calls `next`, and adjusts the responses of [`middleware`]. An allowed origin's preflight gets a 204. Any other
/// origin's preflight is treated as an ordinary request, so that site learns nothing of the policy.
pub async fn adjust_responses<B: MessageBody>(
    origins: &[Origin],
    mut request: ServiceRequest,
    next: Next<B>,
) -> actix_web::Result<ServiceResponse<B>> {
    let is_allowed = request.headers().get(header::ORIGIN).is_some_and(|origin| allows(origins, origin));
    if is_allowed {
        // Every preflight gets the same grant, and the browser judges its own method by it.
        request.headers_mut().insert(header::ACCESS_CONTROL_REQUEST_METHOD, HeaderValue::from_static("POST"));
    } else {
        request.headers_mut().remove(header::ACCESS_CONTROL_REQUEST_METHOD);
    }
    let mut response = next.call(request).await?;
    if response.headers().contains_key(header::ACCESS_CONTROL_ALLOW_METHODS) {
        *response.response_mut().status_mut() = StatusCode::NO_CONTENT;
        response.headers_mut().insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, EXPOSED_HEADERS.join(", ").try_into()?);
    } else if !is_allowed && !origins.is_empty() {
        response.headers_mut().remove(header::ACCESS_CONTROL_EXPOSE_HEADERS);
        response.headers_mut().insert(header::VARY, HeaderValue::from_static("Origin"));
    }
    Ok(response)
}
