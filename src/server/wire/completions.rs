//! `POST /v1/completions`.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::format::{Context, Ending, Format, Parsed};
use super::generation::{GenerationFields, PendingPrompt, RouteOptions};
use super::options::{Alternatives, Delivery, MAX_CHOICES, MaxTokens};
use super::reading::{Field, FromField, Lazy, List, Result, ServedModel, TokenIds, UNLIMITED, request_type};
use super::service::Service;
use super::token_view::{Ordered, PromptFields, TokenView};
use crate::engine::{Channel, Delta, OutputRules, Piece, Prompt, TenantId};
use crate::rollout::encode::wire_logprob;
use crate::sampling::{Alternative, LogprobMode, TokenLogprobs};
use crate::text::TokenBytes;

const DEFAULT_MAX_TOKENS: usize = 16;

request_type! {
    #[schemars(example = serde_json::json!({"prompt": "The sky is", "max_tokens": 4, "logprobs": 2, "echo": true}))]
    pub struct CompletionRequest<'a> {
        prompt: Prompts<'a>,
        /// The most tokens to generate. The limit is cut to what the context has room for, and 0 only scores the
        /// prompt.
        max_tokens: Option<Lazy<'a, MaxTokens>>,
        /// The most tokens to generate, if `max_tokens` is left out.
        max_completion_tokens: Option<Lazy<'a, MaxTokens>>,
        /// The number of alternatives to report for each token, where true means 1.
        logprobs: Option<Alternatives>,
        /// If true, the reply's text and logprobs begin with the prompt's.
        echo: Option<bool>,
        add_special_tokens: Option<bool>,
    }
    includes { generation: GenerationFields<'a>, delivery: Delivery<'a> }
    checks { model: Option<ServedModel> }
    refuses ["suffix"]
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum Prompts<'a> {
    One(Lazy<'a, TextOrIds<'a>>),
    Many(List<Lazy<'a, TextOrIds<'a>>, 1, MAX_CHOICES>),
}

impl<'a> FromField<'a> for Prompts<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.value[0] {
            Value::String(_) | Value::Array(_) => field.read().map(Self::Many),
            _ => field.read().map(Self::One),
        }
    }
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum TextOrIds<'a> {
    Text(&'a str),
    Ids(TokenIds<1, UNLIMITED>),
}

impl<'a> FromField<'a> for TextOrIds<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.value {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(_) => field.read().map(Self::Ids),
            _ => Err(field.must_be("a string or a list of token ids")),
        }
    }
}

fn read_prompt<'a>(prompt: &Lazy<'a, TextOrIds<'a>>, add_special_tokens: bool) -> Result<Prompt> {
    let text = match prompt.get()? {
        TextOrIds::Ids(TokenIds(ids)) => return Ok(ids.into()),
        TextOrIds::Text(text) => text.to_owned().into(),
    };
    let service = prompt.field.service;
    let tokens = service.encode(prompt.field.path(), &text, add_special_tokens, service.info.capacity.max_model_len)?;
    let added_prefix = if add_special_tokens { service.info.tokenizer.added_prefix_len() } else { 0 };
    Ok(Prompt { tokens: tokens.into(), added_prefix })
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CompletionChoice")]
pub struct Choice {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    /// The positions of the generated tokens that were accepted drafts, if `return_kept_drafts` is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    kept_drafts: Option<Vec<usize>>,
    #[serde(flatten)]
    prompt: PromptFields,
    #[serde(flatten)]
    ending: Ending,
}

/// A choice's logprobs, as parallel lists. Only an echoed prompt's first token has nulls, since nothing predicts it.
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
    /// Makes the lists for `pieces`, and advances `offset`, which counts the characters of the choice's text so far.
    fn of(pieces: Vec<Piece>, offset: &mut usize, top: usize, view: TokenView, tokens: &TokenBytes) -> Self {
        let pair =
            |token: Alternative| (view.name(token.id, || tokens.unique_label(token.id)), wire_logprob(token.logprob));
        let map = |record: &TokenLogprobs| Ordered(record.chosen_first(record.alternatives(top)).map(pair).collect());
        let mut lists = Self::default();
        for piece in pieces {
            lists.text_offset.push(*offset);
            if piece.channel != Channel::Other {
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
    /// For each choice, the number of characters sent so far.
    offsets: Vec<usize>,
}

impl Format for CompletionFormat {
    const OBJECTS: [&'static str; 2] = ["text_completion"; 2];
    type Request<'a> = CompletionRequest<'a>;
    type Choice = Choice;
    type Header = NoFields;

    fn parse(service: &Service, tenant: TenantId, body: CompletionRequest) -> Result<Parsed<Self>> {
        let CompletionRequest { generation, delivery, add_special_tokens, .. } = body;
        let limit = Lazy::get_optional(&body.max_tokens.or(body.max_completion_tokens))?;
        let logprobs = generation.logprobs.counts(body.logprobs.and_then(|top| top.0));
        let prompts = match body.prompt {
            Prompts::One(prompt) => vec![prompt],
            Prompts::Many(List(prompts)) => prompts,
        };
        let pending = prompts.iter().map(|prompt| PendingPrompt {
            field: prompt.field.path(),
            read: Box::new(|| read_prompt(prompt, add_special_tokens != Some(false))),
        });
        let route = RouteOptions {
            id_prefix: "cmpl",
            prompts: pending.collect(),
            max_tokens: limit.map_or(DEFAULT_MAX_TOKENS, |limit| limit.0),
            defaults: &service.info.defaults.sampling,
            logprobs,
            mode: generation.logprobs.logprobs_mode.map_or(LogprobMode::Raw, Into::into),
            output: OutputRules { echo: body.echo == Some(true), ..OutputRules::default() },
            structure: generation.structure.structure()?,
        };
        let request = Arc::new(generation.into_request(service, tenant, &delivery, route)?);
        let format = Self { view: TokenView::new(&delivery, logprobs), offsets: vec![0; request.choices()] };
        Ok(Parsed { request, stream: delivery.stream(), format })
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
            text: delta.text(Channel::Content),
            token_ids: view.token_ids(&delta),
            prompt: view.prompt_fields(context, &delta),
            logprobs: view
                .logprobs
                .top
                .map(|top| Logprobs::of(delta.pieces, offset, top, view, context.service.tokens())),
        }
    }
}
