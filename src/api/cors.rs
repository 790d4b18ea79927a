//! Which other sites' pages may call the API.

use actix_web::dev::ServiceRequest;
use actix_web::http::Method;
use actix_web::http::header::{self, HeaderMap, HeaderValue};

/// Empty unless the operator names some.
#[derive(Default)]
pub struct Origins(pub Vec<String>);

/// The headers that a reply gets.
#[derive(Default)]
pub struct Grant {
    headers: HeaderMap,
    /// The browser only asks whether it may send a request, and sends no key with the question.
    pub is_preflight: bool,
}

impl Origins {
    /// In the form in which a browser sends it.
    pub fn parse_one(text: &str) -> Result<String, String> {
        let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
        let is_host =
            |host: &str| !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-.:[]_".contains(c));
        if origin == "*" || origin.split_once("://").is_some_and(|(scheme, host)| is_host(scheme) && is_host(host)) {
            let default_port = if origin.starts_with("https:") { ":443" } else { ":80" };
            return Ok(origin.strip_suffix(default_port).unwrap_or(&origin).to_owned());
        }
        Err("an origin is a scheme, a host and perhaps a port, such as https://app.example.com, or else *".to_owned())
    }

    pub(super) fn grant(&self, request: &ServiceRequest) -> Grant {
        let mut grant = Grant::default();
        if self.0.is_empty() {
            return grant;
        }
        grant.headers.insert(header::VARY, HeaderValue::from_static("Origin"));
        let is_allowed = |origin: &&HeaderValue| self.0.iter().any(|allowed| allowed == "*" || allowed == *origin);
        let Some(origin) = request.headers().get(header::ORIGIN).filter(is_allowed) else { return grant };
        grant.headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        grant
            .headers
            .insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("Retry-After, X-Request-Id"));
        grant.is_preflight = request.method() == Method::OPTIONS;
        if grant.is_preflight {
            grant.headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
            grant.headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
            // SDKs send headers of their own.
            if let Some(asked) = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
                grant.headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
            }
        }
        grant
    }
}

impl Grant {
    pub(super) fn add_to(self, headers: &mut HeaderMap) {
        self.headers.into_iter().for_each(|(name, value)| headers.append(name, value));
    }
}
