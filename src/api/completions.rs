//! `POST /v1/completions`.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::choices::{ChoiceFormat, Context, Ending, NoFields, Parsed};
use super::error::ApiError;
use super::generation::{GenerationFields, PendingPrompt, RouteOptions};
use super::images::{ContentPartImage, place_among_ids, process_images};
use super::options::{Alternatives, Delivery, MAX_ITEMS, MaxTokens, Prompts, read_prompt};
use super::provenance::Provenance;
use super::reading::{Field, Lazy, List, Result, ServedModel, request_type};
use super::token_view::{Ordered, PromptFields, TokenView};
use crate::engine::{Channel, Delta, OutputRules, OutputToken};
use crate::rollout::encode::wire_logprob;
use crate::sampling::{Alternative, LogprobMode, TokenLogprobs};
use crate::streamed::StreamedList;

const DEFAULT_MAX_TOKENS: usize = 16;

request_type! {
    #[schemars(example = serde_json::json!({"prompt": "The sky is", "max_tokens": 4, "logprobs": 2, "echo": true}))]
    pub struct CompletionRequest<'a> {
        prompt: Prompts<'a>,
        /// The most tokens to generate. It is capped at the room left in the context, and 0 only scores the prompt.
        max_tokens: Option<Lazy<'a, MaxTokens>>,
        /// The most tokens to generate, if `max_tokens` is left out.
        max_completion_tokens: Option<Lazy<'a, MaxTokens>>,
        /// The number of alternatives to report for each token, where true means 1.
        logprobs: Option<Alternatives>,
        /// If true, the reply's text and logprobs begin with the prompt's.
        echo: Option<bool>,
        add_special_tokens: Option<bool>,
        /// Images for a single prompt, which has the chat template's placeholder for each, in the same order.
        content_parts: Option<List<ContentPartImage, 0, MAX_ITEMS>>,
    }
    includes { generation: GenerationFields<'a>, delivery: Delivery<'a> }
    checks { model: Option<ServedModel> }
    refuses ["suffix"]
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CompletionChoice")]
pub struct Choice {
    index: usize,
    /// The seed that this choice was sampled with. It differs from the reply's seed if the request had no seed and this
    /// choice's prompt repeats an earlier one.
    seed: u64,
    text: String,
    logprobs: Option<Logprobs>,
    token_ids: Option<Vec<u32>>,
    /// The positions of the generated tokens that were accepted drafts, if `return_kept_drafts` is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    kept_drafts: Option<Vec<usize>>,
    #[serde(flatten)]
    prompt: PromptFields,
    #[serde(flatten)]
    ending: Ending,
    #[serde(flatten)]
    provenance: Provenance,
}

/// A choice's logprobs, as parallel lists. An echoed prompt has nulls for its first token, since nothing predicts it,
/// and for those that `prompt_logprob_start` skips.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CompletionLogprobs")]
struct Logprobs {
    tokens: Vec<String>,
    token_ids: Vec<u32>,
    token_logprobs: Vec<Option<f64>>,
    /// The entropy of each token's whole distribution in nats, if `return_entropy` is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    entropies: Option<Vec<Option<f64>>>,
    top_logprobs: StreamedList<'static, Option<Ordered<String, f64>>>,
    text_offset: Vec<usize>,
}

impl Logprobs {
    /// Makes the lists for a delta, and advances `offset`, which counts the characters of the choice's text so far.
    fn of(context: &Context, delta: Delta, offset: &mut usize, top: usize, view: TokenView) -> Self {
        let characters =
            |token: &OutputToken| if token.channel == Channel::Other { 0 } else { token.text.chars().count() };
        *offset += delta.resumed.tokens.iter().map(characters).sum::<usize>();
        let mut text_offset = Vec::new();
        for token in delta.all_output_tokens() {
            text_offset.push(*offset);
            *offset += characters(token);
        }
        let count = text_offset.len();
        let service = Arc::clone(&context.service);
        let tokens = delta.all_output_tokens().map(|token| view.name(token.id, || token.text.clone())).collect();
        let token_ids = delta.all_output_tokens().map(|token| token.id).collect();
        let chosen = |record: &TokenLogprobs| wire_logprob(record.chosen.logprob);
        let token_logprobs = (0..count).map(|index| delta.logprobs_at(index).map(chosen)).collect();
        let entropy_at = |index| delta.logprobs_at(index)?.entropy.map(f64::from);
        let entropies = view.logprobs.with_entropy.then(|| (0..count).map(entropy_at).collect());
        let maps = (0..count).map(move |index| {
            let label = |id| view.name(id, || service.tokens().unique_label(id));
            let pair = |token: Alternative| (label(token.id), wire_logprob(token.logprob));
            delta
                .logprobs_at(index)
                .map(|record| Ordered(record.chosen_first(record.alternatives(top)).map(pair).collect()))
        });
        Self { tokens, token_ids, token_logprobs, entropies, top_logprobs: StreamedList::new(maps), text_offset }
    }
}

pub struct CompletionFormat {
    view: TokenView,
    /// For each choice, the number of characters sent so far.
    offsets: Vec<usize>,
}

impl ChoiceFormat for CompletionFormat {
    const PATH: &'static str = "/v1/completions";
    const OBJECTS: [&'static str; 2] = ["text_completion"; 2];
    type Request<'a> = CompletionRequest<'a>;
    type Choice = Choice;
    type Header = NoFields;

    fn parse(&Field { service, parsing, .. }: &Field, body: CompletionRequest) -> Result<Parsed<Self>> {
        let CompletionRequest { generation, delivery, add_special_tokens, .. } = body;
        let limit = Lazy::get_optional(&body.max_tokens.or(body.max_completion_tokens))?;
        let logprobs = generation.logprobs.counts(body.logprobs.and_then(|top| top.0));
        let prompts = body.prompt.into_list();
        let images = ContentPartImage::sources(body.content_parts.as_ref());
        if !images.is_empty() && prompts.len() > 1 {
            return Err(ApiError::invalid("content_parts", "needs a single prompt. Send each with its own images"));
        }
        let pending = prompts.iter().map(|prompt| {
            let field = prompt.field.path();
            let read = |limit| {
                let text = read_prompt(prompt, add_special_tokens != Some(false), limit)?;
                if images.is_empty() {
                    return Ok(text);
                }
                let images = process_images(parsing, field, &images)?;
                let mut prompt = place_among_ids(parsing, field, text.tokens().to_vec(), &images)?;
                prompt.added_prefix = text.added_prefix;
                Ok(prompt)
            };
            PendingPrompt { field, read: Box::new(read) }
        });
        let asked_mode = generation.logprobs.logprobs_mode.map(Into::into);
        let route = RouteOptions {
            id_prefix: "cmpl",
            model: body.model,
            prompts: pending.collect(),
            max_tokens: limit.map_or(DEFAULT_MAX_TOKENS, |limit| limit.0),
            defaults: &service.info.defaults.sampling,
            logprobs,
            mode: asked_mode.or(service.limits.logprobs_mode).unwrap_or(LogprobMode::Raw),
            output: OutputRules { echo: body.echo == Some(true), ..OutputRules::default() },
            structure: generation.structure.structure(None)?,
        };
        let request = Arc::new(generation.into_request(parsing, &delivery, route)?);
        let format = Self { view: TokenView::new(service, &delivery, logprobs), offsets: vec![0; request.choices()] };
        Ok(Parsed { request, stream: delivery.stream(), format })
    }

    fn header(&self, _: &Context, _: Option<&Delta>) -> NoFields {
        NoFields {}
    }

    fn choice(&mut self, context: &Context, delta: Delta) -> Choice {
        let view = self.view;
        let offset = &mut self.offsets[delta.choice];
        Choice {
            index: delta.choice,
            seed: context.request.seed_of(delta.choice),
            ending: Ending::of(&delta),
            provenance: Provenance::of(context, &delta, view.with_versions),
            kept_drafts: view.kept_drafts(&delta),
            text: delta.text(Channel::Content),
            token_ids: view.token_ids(&delta),
            prompt: view.prompt_fields(context, &delta).or_null(),
            logprobs: view.logprobs.top.map(|top| Logprobs::of(context, delta, offset, top, view)),
        }
    }
}
