//! Request parsing, for the fuzzer.

use std::sync::Arc;

use super::judging::JUDGING_ROUTES;
use super::{GENERATING_ROUTES, Service, messages, parse_body, responses, tokenize};
use crate::budget::Budget;

const MEMORY_BYTES: usize = 1 << 30;

/// Parses `bytes` on every route, and asserts that a generation route fails only with a 4xx. A request that gets past
/// the field types and is refused by the engine's validation gets a 500, so this also finds gaps in those types.
pub fn parse_on_every_route(service: &Arc<Service>, bytes: &[u8]) {
    let budget = &Budget::alone(MEMORY_BYTES);
    for (_, accept) in GENERATING_ROUTES {
        let accepted = parse_body(service, budget, None, bytes, |body| accept(body, Arc::clone(service)));
        assert!(accepted.err().is_none_or(|error| !error.kind.is_server_fault()));
    }
    for (_, accept) in JUDGING_ROUTES {
        let accepted = parse_body(service, budget, None, bytes, accept);
        assert!(accepted.err().is_none_or(|error| !error.kind.is_server_fault()));
    }
    for conversion in [tokenize::tokenize, tokenize::detokenize, messages::count_tokens, responses::count_tokens] {
        parse_body(service, budget, None, bytes, conversion).ok();
    }
}
