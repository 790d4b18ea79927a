//! Request parsing, for the fuzzer.

use super::{ChatFormat, CompletionFormat, Format, GenerateFormat, Service, parse_body, tokenize};
use crate::server::budget::Budget;

const MEMORY_BYTES: usize = 1 << 30;

/// Parses a generating request, and asserts that any error is a 4xx. Whatever the engine's own validation has to refuse
/// gets a 500, so this also finds gaps in the fields' types.
fn generating<F: Format>(service: &Service, budget: &Budget, bytes: &[u8]) {
    let parsed = parse_body(service, budget, bytes, |body| F::parse(body.parsing, body.read()?));
    assert!(parsed.err().is_none_or(|error| error.status.is_client_error()));
}

pub fn parse_on_every_route(service: &Service, bytes: &[u8]) {
    let budget = &Budget::alone(MEMORY_BYTES);
    generating::<ChatFormat>(service, budget, bytes);
    generating::<CompletionFormat>(service, budget, bytes);
    generating::<GenerateFormat>(service, budget, bytes);
    for conversion in [tokenize::tokenize, tokenize::detokenize] {
        parse_body(service, budget, bytes, conversion).ok();
    }
}
