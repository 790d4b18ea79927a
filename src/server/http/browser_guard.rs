//! Stops web pages on other sites from using a server that has no API keys.
//!
//! A browser sends a page's simple POST request to any address, including loopback, and hides only the response from
//! the page. A site can also point its own DNS name at the server's address (DNS rebinding), which makes its pages
//! same-origin with the server.

use std::net::IpAddr;
use std::str::FromStr;

use crate::api::ErrorKind;
use actix_web::http::header::{HOST, HeaderMap, ORIGIN};
use actix_web::http::uri::Authority;

use super::cors::{self, Origin};
use crate::api::ApiError;

const FETCH_SITE: &str = "sec-fetch-site";

/// A name by which clients may reach the server, or `*` for any.
#[derive(Clone)]
pub struct HostName(String);

#[derive(Debug, thiserror::Error)]
#[error("a host is a name without a scheme or a port, such as llm.example.com, or else *")]
pub struct InvalidHostName;

impl FromStr for HostName {
    type Err = InvalidHostName;

    fn from_str(text: &str) -> Result<Self, InvalidHostName> {
        let name = text.trim();
        let is_plain = name.parse::<Authority>().is_ok_and(|authority| authority.host() == name);
        if name == "*" || is_plain { Ok(Self(canonical(name))) } else { Err(InvalidHostName) }
    }
}

fn canonical(name: &str) -> String {
    name.trim_end_matches('.').to_ascii_lowercase()
}

pub struct BrowserGuard {
    pub hosts: Vec<HostName>,
    pub origins: Vec<Origin>,
}

impl BrowserGuard {
    /// Checks a request's `Host` and `Origin` headers. `acts` is false for the routes that another site may safely link
    /// to, such as `/health`.
    pub fn check(&self, headers: &HeaderMap, acts: bool) -> Result<(), ApiError> {
        let host = headers.get(HOST).map(|host| host.to_str().unwrap_or_default());
        if host.is_some_and(|host| !self.answers_to(host)) {
            let message = "This server has no keys, so it answers only to localhost and to IP addresses. Give the name in \
                the request's Host header to --allow-host.";
            return Err(ApiError::new(ErrorKind::Forbidden, message).with_code("host_not_allowed"));
        }
        let is_foreign = match headers.get(ORIGIN) {
            Some(origin) => {
                let authority = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
                let is_own =
                    authority.zip(host).is_some_and(|((_, authority), host)| authority.eq_ignore_ascii_case(host));
                !is_own && !cors::allows(&self.origins, origin)
            }
            // A browser sends no `Origin` for an image or a link, but `GET /flush_cache` has side effects.
            None => acts && headers.get(FETCH_SITE).is_some_and(|site| site == "cross-site" || site == "same-site"),
        };
        if is_foreign {
            let message = "This server has no keys, so it refuses other sites' pages. Give the page's origin to \
                --allow-origin.";
            return Err(ApiError::new(ErrorKind::Forbidden, message).with_code("origin_not_allowed"));
        }
        Ok(())
    }

    fn answers_to(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = canonical(authority.host());
        let is_address = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        let is_loopback = name == "localhost" || name.ends_with(".localhost");
        is_address || is_loopback || self.hosts.iter().any(|HostName(allowed)| allowed == "*" || *allowed == name)
    }
}
