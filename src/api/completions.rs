//! `POST /v1/completions`.

use std::time::Instant;

use serde::Serialize;
use serde_json::{Map, Value};

use super::error::ApiError;
use super::fields::{Field, Object};
use super::options::{MAX_CHOICES, MAX_TOKENS, MAX_TOP_LOGPROBS, RouteOptions, generation_request};
use super::reply::{Context, Ending, Format, wire_logprob};
use super::service::Service;
use crate::engine::{Delta, GenerationRequest, Lane, Piece};
use crate::text::TokenBytes;

const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Serialize)]
pub struct Choice {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    #[serde(flatten)]
    ending: Ending,
}

#[derive(Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_ids: Vec<u32>,
    token_logprobs: Vec<f64>,
    top_logprobs: Vec<Map<String, Value>>,
    text_offset: Vec<usize>,
}

impl Logprobs {
    /// `offset` counts the characters of the choice's text so far.
    fn of(pieces: Vec<Piece>, offset: &mut usize, tokens: &TokenBytes) -> Self {
        let mut lists = Self::default();
        for piece in pieces {
            let logprobs = piece.logprobs.expect("each token of a request for logprobs has them");
            lists.text_offset.push(*offset);
            if piece.lane != Lane::Other {
                *offset += piece.text.chars().count();
            }
            lists.tokens.push(piece.text);
            lists.token_ids.push(piece.id);
            lists.token_logprobs.push(wire_logprob(logprobs.chosen.logprob));
            let candidates = std::iter::once(logprobs.chosen).chain(logprobs.top);
            lists.top_logprobs.push(
                candidates.map(|token| (tokens.unique_label(token.id), wire_logprob(token.logprob).into())).collect(),
            );
        }
        lists
    }
}

pub struct CompletionFormat {
    /// For each choice, the characters sent.
    offsets: Vec<usize>,
}

/// A string, a list of ids, or a list of either.
fn prompts(service: &Service, field: &Field, add_special_tokens: bool) -> Result<Vec<(String, Vec<u32>)>, ApiError> {
    let one = |prompt: &Field| {
        let tokens = match prompt.value {
            Value::String(text) => service.encode(prompt.path(), text, add_special_tokens)?,
            Value::Array(_) => prompt.token_ids(1..=usize::MAX, service.tokens().vocabulary())?,
            _ => return Err(prompt.must_be("a string or a list of token ids")),
        };
        Ok((prompt.path().to_owned(), tokens))
    };
    match field.value[0] {
        Value::String(_) | Value::Array(_) => field.items(1..=MAX_CHOICES)?.map(|prompt| one(&prompt)).collect(),
        _ => Ok(vec![one(field)?]),
    }
}

impl Format for CompletionFormat {
    const OBJECTS: [&'static str; 2] = ["text_completion"; 2];
    type Choice = Choice;

    fn parse(service: &Service, body: &Object, arrived: Instant) -> Result<(GenerationRequest, Self), ApiError> {
        body.refuse(&["suffix", "echo"])?;
        let limit = body.get("max_tokens").or_else(|| body.get("max_completion_tokens"));
        let route = RouteOptions {
            id_prefix: "cmpl",
            max_tokens: limit.map_or(Ok(DEFAULT_MAX_TOKENS), |limit| limit.count(1..=MAX_TOKENS))?,
            top_logprobs: body.read("logprobs", |top| top.count_or_flag(MAX_TOP_LOGPROBS))?.flatten(),
            prompts: prompts(service, &body.require("prompt")?, body.flag("add_special_tokens", true)?)?,
            starts_text: false,
        };
        let request = generation_request(service, body, route, arrived)?;
        let offsets = vec![0; request.choices()];
        Ok((request, Self { offsets }))
    }

    fn choice(&mut self, context: &Context, delta: Delta) -> Choice {
        let offset = &mut self.offsets[delta.choice];
        Choice {
            index: delta.choice,
            text: delta.text(Lane::Content),
            logprobs: context
                .request
                .logprobs
                .as_ref()
                .map(|_| Logprobs::of(delta.pieces, offset, context.service.tokens())),
            ending: delta.finish.into(),
        }
    }
}
