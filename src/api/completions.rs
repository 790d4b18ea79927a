//! `POST /v1/completions`.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::error::ApiError;
use super::fields::{Field, Object};
use super::logprob_options::{LogprobOptions, MAX_TOP_LOGPROBS, logprob_mode};
use super::options::{Arrival, MAX_CHOICES, MAX_TOKENS, RouteOptions, generation_request};
use super::reply::{Context, Ending, Format};
use super::service::Service;
use super::structured::Structure;
use super::token_view::{Ordered, PromptFields, TokenView};
use crate::engine::{Delta, GenerationRequest, Lane, OutputRules, Piece, Prompt};
use crate::rollout::encode::wire_logprob;
use crate::sampling::{Alternative, LogprobMode, TokenLogprobs};
use crate::text::TokenBytes;

const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CompletionChoice")]
pub struct Choice {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    /// With `return_kept_drafts`: the positions of the generated tokens that were drafts.
    #[serde(skip_serializing_if = "Option::is_none")]
    kept_drafts: Option<Vec<usize>>,
    #[serde(flatten)]
    prompt: PromptFields,
    #[serde(flatten)]
    ending: Ending,
}

/// The nulls are those of an echoed prompt's first token.
#[derive(Default, Serialize, JsonSchema)]
#[schemars(rename = "CompletionLogprobs")]
struct Logprobs {
    tokens: Vec<String>,
    token_ids: Vec<u32>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Ordered<String, f64>>>,
    text_offset: Vec<usize>,
}

impl Logprobs {
    /// `offset` counts the characters of the choice's text so far.
    fn of(pieces: Vec<Piece>, offset: &mut usize, top: usize, view: TokenView, tokens: &TokenBytes) -> Self {
        let pair =
            |token: Alternative| (view.name(token.id, || tokens.unique_label(token.id)), wire_logprob(token.logprob));
        let map = |record: &TokenLogprobs| Ordered(record.chosen_first(record.alternatives(top)).map(pair).collect());
        let mut lists = Self::default();
        for piece in pieces {
            lists.text_offset.push(*offset);
            if piece.lane != Lane::Other {
                *offset += piece.text.chars().count();
            }
            lists.tokens.push(view.name(piece.id, || piece.text));
            lists.token_ids.push(piece.id);
            lists.token_logprobs.push(piece.logprobs.as_ref().map(|record| wire_logprob(record.chosen.logprob)));
            lists.top_logprobs.push(piece.logprobs.as_ref().map(map));
        }
        lists
    }
}

#[derive(Serialize, JsonSchema)]
pub struct NoFields {}

pub struct CompletionFormat {
    view: TokenView,
    /// For each choice, the characters sent.
    offsets: Vec<usize>,
}

/// A string, a list of ids, or a list of either.
fn prompts(field: Field) -> Result<Vec<Field>, ApiError> {
    if matches!(field.value[0], Value::String(_) | Value::Array(_)) {
        return Ok(field.items(1..=MAX_CHOICES)?.collect());
    }
    Ok(vec![field])
}

fn read_prompt(service: &Service, field: &Field, add_special_tokens: bool) -> Result<Prompt, ApiError> {
    match field.value {
        Value::String(text) => {
            let limit = service.card.capacity.max_model_len;
            let tokens = service.encode(field.path(), &text.clone().into(), add_special_tokens, limit)?.into();
            Ok(Prompt {
                tokens,
                added_prefix: if add_special_tokens { service.card.tokenizer.added_prefix_len() } else { 0 },
            })
        }
        Value::Array(_) => Ok(field.token_ids(1..=usize::MAX, service.tokens().vocabulary())?.into()),
        _ => Err(field.must_be("a string or a list of token ids")),
    }
}

impl Format for CompletionFormat {
    const OBJECTS: [&'static str; 2] = ["text_completion"; 2];
    type Choice = Choice;
    type Header = NoFields;

    fn parse(service: &Service, body: &Object, arrival: Arrival) -> Result<(GenerationRequest, Self), ApiError> {
        body.refuse(&["suffix"])?;
        let limit = body.get("max_tokens").or_else(|| body.get("max_completion_tokens"));
        let top = body.read("logprobs", |top| top.count_or_flag(MAX_TOP_LOGPROBS))?.flatten();
        let logprobs = LogprobOptions::parse(service, body, top)?;
        let route = RouteOptions {
            id_prefix: "cmpl",
            max_tokens: limit.map_or(Ok(DEFAULT_MAX_TOKENS), |limit| limit.count(0..=MAX_TOKENS))?,
            prompts: prompts(body.require("prompt")?)?,
            read_prompt: &|prompt| read_prompt(service, prompt, body.flag("add_special_tokens", true)?),
            defaults: &service.card.defaults.sampling,
            logprobs,
            mode: logprob_mode(body)?.unwrap_or(LogprobMode::Raw),
            output: OutputRules { echo: body.flag("echo", false)?, ..OutputRules::default() },
            structure: Structure::parse(body)?,
        };
        let request = generation_request(service, body, body, route, arrival)?;
        let offsets = vec![0; request.choices()];
        Ok((request, Self { view: TokenView::parse(body, logprobs)?, offsets }))
    }

    fn header(&self, _: &Context, _: Option<&Delta>) -> NoFields {
        NoFields {}
    }

    fn choice(&mut self, context: &Context, delta: Delta) -> Choice {
        let (view, offset) = (self.view, &mut self.offsets[delta.choice]);
        Choice {
            index: delta.choice,
            ending: Ending::of(&delta),
            kept_drafts: view.kept_drafts(&delta),
            text: delta.text(Lane::Content),
            token_ids: view.token_ids(&delta),
            prompt: view.prompt_fields(context, &delta),
            logprobs: view
                .logprobs
                .top
                .map(|top| Logprobs::of(delta.pieces, offset, top, view, context.service.tokens())),
        }
    }
}
