//! Request parsing, for the fuzzer.

use std::time::Instant;

use actix_web::ResponseError;

use super::body::with_fields;
use super::options::Arrival;
use super::reply::Format;
use super::service::Service;
use super::{chat, completions, generate, tokenize};

fn generating<F: Format>(service: &Service, bytes: &[u8]) {
    match with_fields(service, bytes, |body| {
        F::parse(service, body, Arrival { tenant: Default::default(), time: Instant::now() })
    }) {
        Err(error) => assert!(error.status_code().is_client_error()),
        Ok((request, _)) => {
            // What the engine takes for granted.
            let (sampling, known) = (&request.sampling, |id: &u32| (*id as usize) < service.tokens().vocabulary());
            for prompt in &request.prompts {
                assert!((1..=request.max_model_len).contains(&prompt.tokens.len()) && prompt.tokens.iter().all(known));
            }
            assert!(sampling.allowed_ids.iter().flatten().chain(&sampling.ending_ids).all(known));
            assert!(sampling.logit_bias.iter().all(|(id, bias)| known(id) && bias.is_finite()));
            assert!(request.logprobs.iter().flat_map(|spec| &spec.named_ids).all(known));
            assert!(request.choices() > 0 && sampling.temperature >= 0.0 && sampling.top_p > 0.0);
        }
    }
}

pub fn parse_on_every_route(service: &Service, bytes: &[u8]) {
    generating::<chat::ChatFormat>(service, bytes);
    generating::<completions::CompletionFormat>(service, bytes);
    generating::<generate::GenerateFormat>(service, bytes);
    for conversion in [tokenize::tokenize, tokenize::detokenize] {
        with_fields(service, bytes, |body| conversion(service, body)).ok();
    }
}
