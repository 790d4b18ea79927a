//! The page at `/`, from files that are built into the binary.

use actix_web::http::header;
use actix_web::{HttpResponse, web};

use crate::api::{ApiError, ErrorKind};

/// Whatever a model or a user writes, the page runs only its own scripts and talks only to this server.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!($name))),*] };
}

const FILES: &[(&str, &str)] = files![
    "style.css",
    "adapters.js",
    "app.js",
    "classification.js",
    "classify.js",
    "client.js",
    "dom.js",
    "footer.js",
    "format.js",
    "generate.js",
    "images.js",
    "origin.js",
    "popover.js",
    "reply.js",
    "settings.js",
    "thread.js",
    "tokens.js",
];

fn respond(kind: &str, text: &'static str) -> HttpResponse {
    HttpResponse::Ok()
        .content_type(format!("text/{kind}; charset=utf-8"))
        .insert_header((header::CONTENT_SECURITY_POLICY, POLICY))
        .insert_header((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
        .insert_header((header::CACHE_CONTROL, "no-cache"))
        .body(text)
}

pub async fn index() -> HttpResponse {
    respond("html", include_str!("index.html"))
}

pub async fn file(name: web::Path<String>) -> Result<HttpResponse, ApiError> {
    let found = FILES.iter().find(|(known, _)| *known == *name);
    let (name, text) = found.ok_or_else(|| ApiError::new(ErrorKind::NotFound, "The page has no such file."))?;
    Ok(respond(if name.ends_with(".css") { "css" } else { "javascript" }, text))
}
