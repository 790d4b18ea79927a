//! CORS: the origins whose web pages may call the API.

use std::str::FromStr;

use actix_cors::Cors;
use actix_web::http::Method;
use actix_web::http::header::HeaderValue;
use actix_web::middleware::Condition;
use url::{Position, Url};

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
        if text.trim() == "*" {
            return Ok(Self("*".to_owned()));
        }
        let url = Url::parse(text).map_err(|_| InvalidOrigin)?;
        let has_only_host = url.has_host() && url[Position::BeforeUsername..Position::BeforeHost].is_empty();
        if !has_only_host || !matches!(&url[Position::BeforePath..], "" | "/") {
            return Err(InvalidOrigin);
        }
        Ok(Self(url[..Position::BeforePath].to_ascii_lowercase()))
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
