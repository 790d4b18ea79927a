//! Request parsing, for the fuzzer.

use super::{ChatFormat, CompletionFormat, Format, GenerateFormat, Service, parse_body, tokenize};
use crate::engine::TenantId;

/// Parses a generating request, and asserts that any error is a 4xx. Whatever the engine's own validation has to refuse
/// gets a 500, so this also finds gaps in the fields' types.
fn generating<F: Format>(service: &Service, bytes: &[u8]) {
    let parsed = parse_body(service, bytes, |body| F::parse(service, TenantId::default(), body.read()?));
    assert!(parsed.err().is_none_or(|error| error.status.is_client_error()));
}

pub fn parse_on_every_route(service: &Service, bytes: &[u8]) {
    generating::<ChatFormat>(service, bytes);
    generating::<CompletionFormat>(service, bytes);
    generating::<GenerateFormat>(service, bytes);
    for conversion in [tokenize::tokenize, tokenize::detokenize] {
        parse_body(service, bytes, conversion).ok();
    }
}
