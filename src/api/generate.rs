//! `POST /inference/v1/generate`: token ids in, token ids out.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::choices::{ChoiceFormat, Context, Ending, Parsed};
use super::error::ApiError;
use super::generation::{GenerationFields, PendingPrompt, RouteOptions};
use super::images::{ContentPartImage, place_among_ids, process_images};
use super::options::{Delivery, LogprobsMode, MAX_ITEMS, MaxTokens, WideAlternatives};
use super::provenance::Provenance;
use super::reading::{Declared, Field, Lazy, List, Result, ServedModel, TokenIds, UNLIMITED, keywords, request_type};
use super::token_view::{PromptFields, TokenView};
use super::unread;
use crate::engine::{Channel, Delta, SampledTokens};
use crate::rollout::encode::{Fields, Layout, MaskForm};
use crate::sampling::{LogprobMode, SamplingParams};

request_type! {
    #[schemars(example = serde_json::json!({"token_ids": [5, 6], "sampling_params": {"max_tokens": 4, "logprobs": 2}}))]
    pub struct GenerateRequest<'a> {
        token_ids: Lazy<'a, TokenIds<1, UNLIMITED>>,
        /// The prompt's images. `token_ids` has the chat template's placeholder for each, or else all of its tokens.
        content_parts: Option<List<ContentPartImage, 0, MAX_ITEMS>>,
        sampling_params: GenerateParams<'a>,
        output_mode: Option<OutputMode>,
        /// The kind of logprobs to report, if `sampling_params` has no `logprobs_mode`.
        logprobs_mode: Option<LogprobsMode>,
    }
    includes { delivery: Delivery<'a> }
    checks { model: Option<ServedModel> }
    refuses ["features", "kv_transfer_params", "ec_transfer_params"]
}

keywords! {
    enum OutputMode { Tokens = "tokens", Text = "text" } else unsupported
}

request_type! {
    #[schemars(rename = "SamplingParams")]
    pub struct GenerateParams<'a> {
        /// The most tokens to generate. It is capped at the room left in the context, and 0 only scores the prompt.
        max_tokens: Option<MaxTokens>,
        /// The number of alternatives for each token, up to the server's `--max-logprobs`. -1 is the whole vocabulary.
        logprobs: Option<WideAlternatives>,
        extra_args: Option<ExtraArgs>,
    }
    includes { generation: GenerationFields<'a> }
}

request_type! {
    #[derive(Default)]
    pub struct ExtraArgs {
        /// Returns each token's sampling support, packed.
        prl_replay: Option<bool>,
        /// Returns the logprobs as one base64 block.
        prl_compact_logprobs: Option<bool>,
        /// Packs the sampling support, if there is one.
        prl_packed_logprobs: Option<bool>,
    }
    refuses ["prl_sampler_draws"]
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "GenerateChoice")]
pub struct Choice {
    index: usize,
    /// The seed that this choice was sampled with.
    seed: u64,
    token_ids: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(flatten)]
    logprobs: Fields,
    #[serde(flatten)]
    ending: Ending,
    #[serde(flatten)]
    provenance: Provenance,
}

#[derive(Serialize, JsonSchema)]
pub struct Header {
    request_id: String,
    output_mode: &'static str,
    #[serde(flatten)]
    prompt: PromptFields,
}

pub struct GenerateFormat {
    request_id: String,
    with_text: bool,
    view: TokenView,
    layout: Layout,
}

impl ChoiceFormat for GenerateFormat {
    const PATH: &'static str = "/inference/v1/generate";
    const OBJECTS: [&'static str; 2] = ["generate", "generate.chunk"];
    type Request<'a> = GenerateRequest<'a>;
    type Choice = Choice;
    type Header = Header;

    fn refuse_unread(body: &Field) -> Result<()> {
        let in_params = |member: &Field, name: &str| {
            let error = member.unread();
            if GenerateParams::declares(name) {
                error.with_advice("On this route it goes in `sampling_params`.")
            } else {
                error
            }
        };
        unread::refuse_with(body, GenerateRequest::declares, in_params)?;
        let Some(params) = body.get("sampling_params") else { return Ok(()) };
        let in_body = |member: &Field, name: &str| {
            let error = member.unread();
            if GenerateRequest::declares(name) { error.with_advice("It goes beside `sampling_params`.") } else { error }
        };
        // prime-rl sends `return_token_ids` here, and every choice has its ids anyway.
        unread::refuse_with(&params, |name| GenerateParams::declares(name) || name == "return_token_ids", in_body)
    }

    fn parse(&Field { service, parsing, .. }: &Field, body: GenerateRequest) -> Result<Parsed<Self>> {
        let GenerateRequest { token_ids, content_parts, sampling_params: params, delivery, .. } = body;
        let generation = params.generation;
        let streamed = delivery.stream().is_some();
        let ExtraArgs { prl_replay, prl_compact_logprobs, prl_packed_logprobs } = params.extra_args.unwrap_or_default();
        let replay = prl_replay == Some(true);
        let compact = prl_compact_logprobs == Some(true);
        let packed = prl_packed_logprobs == Some(true);
        let named = Some(generation.logprobs.named_ids()?.len()).filter(|&count| count > 0);
        let top = params.logprobs.and_then(|top| top.0).or(named).or(replay.then_some(1));
        let asked_mode = generation.logprobs.logprobs_mode.or(body.logprobs_mode).map(Into::into);
        let mode = asked_mode.or(service.limits.logprobs_mode).unwrap_or(LogprobMode::Processed);

        let refusal = |name: &str, problem| ApiError::invalid(&format!("sampling_params.extra_args.{name}"), problem);
        if compact && (streamed || top.is_none()) {
            return Err(refusal("prl_compact_logprobs", "needs `logprobs`, and can't be streamed"));
        }
        if generation.logprobs.counts(top).with_entropy && top.is_none() && service.limits.return_sampling_mask {
            // A mask alone makes the engine compute logprobs, but the reply would have no place for the entropy.
            generation.logprobs.specs(generation.logprobs.counts(None), mode, false)?;
        }
        let can_mask = mode == LogprobMode::Processed && named.is_none();
        if replay && !can_mask {
            return Err(refusal("prl_replay", "needs processed logprobs, and no `logprob_token_ids`"));
        }
        // `--return-sampling-mask` must never change a logprob. It skips greedy requests, because their support has a
        // single token, and logprobs computed over that support would differ.
        let masked = replay || (service.limits.return_sampling_mask && can_mask && !generation.sampling.is_greedy());
        let form = if (replay || packed) && !streamed { MaskForm::Packed } else { MaskForm::Lists };

        let layout = Layout { top, compact, mask: masked.then_some(form) };
        let logprobs = generation.logprobs.counts(if masked { Some(0) } else { top });
        let field = token_ids.field.path();
        let read_prompt = |_| {
            let sources = ContentPartImage::sources(content_parts.as_ref());
            place_among_ids(parsing, field, token_ids.get()?.0, &process_images(parsing, field, &sources)?)
        };
        let prompt = PendingPrompt { field, read: Box::new(read_prompt) };
        let route = RouteOptions {
            id_prefix: "generate-tokens",
            model: body.model,
            prompts: vec![prompt],
            max_tokens: params.max_tokens.map_or(SampledTokens::REST_OF_CONTEXT, |limit| limit.0),
            defaults: &SamplingParams::default(),
            logprobs,
            mode: if masked { LogprobMode::Support { with_logprobs: layout.lists_support_logprobs() } } else { mode },
            output: Default::default(),
            structure: generation.structure.structure(None)?,
        };
        let request = Arc::new(generation.into_request(parsing, &delivery, route)?);
        let format = Self {
            request_id: delivery.queue.request_id.unwrap_or(&request.id).to_owned(),
            with_text: body.output_mode == Some(OutputMode::Text),
            view: TokenView::new(service, &delivery, logprobs),
            layout,
        };
        Ok(Parsed { request, stream: delivery.stream(), format })
    }

    fn header(&self, context: &Context, first: Option<&Delta>) -> Header {
        Header {
            request_id: self.request_id.clone(),
            output_mode: if self.with_text { "text" } else { "tokens" },
            prompt: first.map(|delta| self.view.prompt_fields(context, delta)).unwrap_or_default(),
        }
    }

    fn choice(&mut self, context: &Context, delta: Delta) -> Choice {
        let token_ids = delta.generated_ids();
        let text = self.with_text.then(|| delta.text(Channel::Content));
        let ending = Ending::of(&delta);
        let provenance = Provenance::of(context, &delta, true);
        let records: Vec<_> =
            delta.output_tokens.into_iter().filter_map(|output_token| output_token.logprobs).collect();
        let seed = context.request.seed_of(delta.choice);
        Choice { index: delta.choice, seed, token_ids, text, logprobs: self.layout.encode(records), ending, provenance }
    }
}
