//! `POST /inference/v1/generate`: token ids in, token ids out.

use schemars::JsonSchema;
use serde::Serialize;

use super::error::ApiError;
use super::fields::{Field, Object};
use super::logprob_options::{LogprobOptions, logprob_mode, wide_count};
use super::options::{Arrival, MAX_TOKENS, RouteOptions, generation_request};
use super::reply::{Context, Ending, Format};
use super::service::Service;
use super::structured::Structure;
use super::token_view::{PromptFields, TokenView};
use crate::engine::{Delta, GenerationRequest, Lane};
use crate::rollout::encode::{Fields, Layout, MaskForm};
use crate::sampling::{LogprobMode, SamplingParams};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "GenerateChoice")]
pub struct Choice {
    index: usize,
    token_ids: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(flatten)]
    logprobs: Fields,
    #[serde(flatten)]
    ending: Ending,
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

/// The switches in `sampling_params.extra_args`.
#[derive(Default)]
struct Transport {
    replay: bool,
    compact: bool,
    packs_mask: bool,
}

impl Transport {
    fn parse(params: &Object) -> Result<Self, ApiError> {
        let Some(extra) = params.read("extra_args", Field::object)? else { return Ok(Self::default()) };
        extra.refuse(&["prl_sampler_draws"])?;
        let replay = extra.flag("prl_replay", false)?;
        let packs_mask = replay || extra.flag("prl_packed_logprobs", false)?;
        Ok(Self { replay, compact: extra.flag("prl_compact_logprobs", false)?, packs_mask })
    }
}

impl Format for GenerateFormat {
    const OBJECTS: [&'static str; 2] = ["generate", "generate.chunk"];
    type Choice = Choice;
    type Header = Header;

    fn parse(service: &Service, body: &Object, arrival: Arrival) -> Result<(GenerationRequest, Self), ApiError> {
        body.refuse(&["features", "content_parts", "kv_transfer_params", "ec_transfer_params"])?;
        body.refuse_unless("output_mode", |mode| *mode == "tokens" || *mode == "text")?;
        let misplaced = body.refuse(&["response_format", "structured_outputs"]);
        misplaced.map_err(|error| error.with_advice("On this route it goes in `sampling_params`."))?;
        let prompts = vec![body.require("token_ids")?];
        let params = body.require("sampling_params")?.object()?;
        params.refuse(&[
            "prompt_logprob_token_ids",
            "repetition_detection",
            "trace_decode_token_ids",
            "watermarking",
        ])?;
        let (transport, streamed) = (Transport::parse(&params)?, body.flag("stream", false)?);
        let named = params.get("logprob_token_ids").and_then(|ids| ids.value.as_array()).filter(|ids| !ids.is_empty());
        let implied = named.map(Vec::len).or(transport.replay.then_some(1));
        let top = params.read("logprobs", |top| wide_count(service, top))?.flatten().or(implied);
        let mode = logprob_mode(&params)?.or(logprob_mode(body)?).unwrap_or(LogprobMode::Processed);

        let switch = |name: &str| params.path_of(&format!("extra_args.{name}"));
        if transport.compact && (streamed || top.is_none()) {
            return Err(ApiError::invalid(&switch("prl_compact_logprobs"), "needs `logprobs`, and can't be streamed"));
        }
        let can_mask = mode == LogprobMode::Processed && named.is_none();
        if transport.replay && !can_mask {
            return Err(ApiError::invalid(
                &switch("prl_replay"),
                "needs processed logprobs, and no `logprob_token_ids`",
            ));
        }
        // The server's flag never changes a value, as the one-token support of a greedy request would.
        let greedy =
            params.get("temperature").is_some_and(|field| field.value.as_f64().is_some_and(|t| t as f32 == 0.0));
        let masked = transport.replay || (service.limits.return_sampling_mask && can_mask && !greedy);
        let form = if transport.packs_mask && !streamed { MaskForm::Packed } else { MaskForm::Lists };

        let logprobs = LogprobOptions::parse(service, &params, if masked { top.or(Some(0)) } else { top })?;
        let route = RouteOptions {
            id_prefix: "generate-tokens",
            prompts,
            read_prompt: &|ids| Ok(ids.token_ids(1..=usize::MAX, service.tokens().vocabulary())?.into()),
            max_tokens: params.read("max_tokens", |limit| limit.count(0..=MAX_TOKENS))?.unwrap_or(MAX_TOKENS),
            defaults: &SamplingParams::default(),
            logprobs,
            mode: if masked { LogprobMode::Support } else { mode },
            output: Default::default(),
            structure: Structure::parse(&params)?,
        };
        let request = generation_request(service, body, &params, route, arrival)?;
        let format = Self {
            request_id: body.read("request_id", Field::string)?.unwrap_or(&request.id).to_owned(),
            with_text: body.get("output_mode").is_some_and(|mode| *mode.value == "text"),
            view: TokenView::parse(body, logprobs)?,
            layout: Layout { top, compact: transport.compact, mask: masked.then_some(form) },
        };
        Ok((request, format))
    }

    fn header(&self, context: &Context, first: Option<&Delta>) -> Header {
        Header {
            request_id: self.request_id.clone(),
            output_mode: if self.with_text { "text" } else { "tokens" },
            prompt: first.map(|delta| self.view.prompt_fields(context, delta)).unwrap_or_default(),
        }
    }

    fn choice(&mut self, _: &Context, delta: Delta) -> Choice {
        let (token_ids, text) = (delta.generated_ids(), self.with_text.then(|| delta.text(Lane::Content)));
        let ending = Ending::of(&delta);
        let records: Vec<_> = delta.pieces.into_iter().filter_map(|piece| piece.logprobs).collect();
        Choice { index: delta.choice, token_ids, text, logprobs: self.layout.encode(&records), ending }
    }
}
