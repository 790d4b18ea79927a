//! The options that all generating routes share, validated into a [`GenerationRequest`].

use std::sync::Arc;
use std::time::Instant;

use serde_json::Value;

use super::error::{ApiError, shown};
use super::fields::{Field, Object};
use super::service::Service;
use crate::engine::{GenerationRequest, OutputRules};
use crate::sampling::{LogprobMode, LogprobSpec, SamplingParams};
use crate::scheduler::CacheScope;
use crate::text::StopStrings;

pub const MAX_TOP_LOGPROBS: usize = 20;
/// Prompts times `n`.
pub const MAX_CHOICES: usize = 4096;
pub const MAX_TOKENS: usize = i64::MAX as usize;
const MAX_STOP_STRINGS: usize = 256;
const MAX_STOP_BYTES: usize = 4096;
const MAX_STOP_IDS: usize = 1024;
/// A seed that the server picks survives any JSON parser.
const RANDOM_SEED_LIMIT: u64 = 1 << 53;

/// Other servers' features that would change a reply, and so mustn't be ignored.
const UNSUPPORTED: &[&str] = &[
    "bad_words",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "logits_processors",
    "logprob_token_ids",
    "prompt_embeds",
    "prompt_logprobs",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "structured_outputs",
    "truncate_prompt_tokens",
    "use_beam_search",
];

/// What a route reads for itself.
pub struct RouteOptions {
    pub id_prefix: &'static str,
    /// Each with the field that it came from.
    pub prompts: Vec<(String, Vec<u32>)>,
    pub max_tokens: usize,
    pub top_logprobs: Option<usize>,
    pub starts_text: bool,
}

pub fn generation_request(
    service: &Service,
    body: &Object,
    route: RouteOptions,
    arrived: Instant,
) -> Result<GenerationRequest, ApiError> {
    body.refuse(UNSUPPORTED)?;
    body.refuse_unless("response_format", |format| format["type"] == "text")?;
    let choices_per_prompt = body.read("n", |n| n.count(1..=MAX_CHOICES / route.prompts.len()))?.unwrap_or(1);
    body.refuse_unless("best_of", |best_of| *best_of == choices_per_prompt)?;

    let max_model_len = service.card.capacity.max_model_len;
    for (field, prompt) in &route.prompts {
        if prompt.is_empty() {
            return Err(ApiError::invalid(field, "must have at least 1 token; got 0"));
        }
        if prompt.len() >= max_model_len {
            return Err(ApiError::context_overflow(field, prompt.len(), max_model_len));
        }
    }

    let output = output_rules(service, body, route.starts_text)?;
    let mut sampling = sampling_params(service, body, &service.card.defaults.sampling)?;
    sampling.min_tokens = body.read("min_tokens", |least| least.count(0..=route.max_tokens))?.unwrap_or(0);
    sampling.ending_ids = [&service.card.defaults.end_ids[..], &output.stop_ids].concat();
    let only_ends = |allowed: &Vec<u32>| allowed.iter().all(|id| sampling.ending_ids.contains(id));
    if sampling.min_tokens > 0 && sampling.allowed_ids.as_ref().is_some_and(only_ends) {
        return Err(ApiError::invalid(&body.path_of("allowed_token_ids"), "has only ids that `min_tokens` forbids"));
    }
    let mode = body.read("logprobs_mode", logprob_mode)?.unwrap_or(LogprobMode::Raw);

    Ok(GenerationRequest {
        id: format!("{}-{:032x}", route.id_prefix, rand::random::<u128>()),
        arrived,
        prompts: route.prompts.into_iter().map(|(_, prompt)| prompt).collect(),
        choices_per_prompt,
        max_tokens: route.max_tokens,
        max_model_len,
        sampling: Arc::new(sampling),
        logprobs: route.top_logprobs.map(|top| LogprobSpec::top(mode, top)),
        output,
        cache_scope: CacheScope::new(body.read("cache_salt", Field::string)?.unwrap_or_default()),
    })
}

fn logprob_mode(field: &Field) -> Result<LogprobMode, ApiError> {
    match field.value.as_str() {
        Some("raw" | "raw_logprobs") => Ok(LogprobMode::Raw),
        Some("processed" | "processed_logprobs") => Ok(LogprobMode::Processed),
        _ => Err(field.must_be("\"raw\" or \"processed\"")),
    }
}

fn sampling_params(service: &Service, body: &Object, defaults: &SamplingParams) -> Result<SamplingParams, ApiError> {
    let vocabulary = service.tokens().vocabulary();
    let number = |name, range, default: f32| {
        Ok::<_, ApiError>(body.read(name, |field| field.number(range))?.map_or(default, |value| value as f32))
    };
    let top_k = body.read("top_k", |k| k.integer(-1..=MAX_TOKENS as i128))?;
    let seed = body.read("seed", |seed| seed.integer(i64::MIN.into()..=u64::MAX.into()))?.filter(|&seed| seed != -1);
    let repetition_penalty = body.read("repetition_penalty", |penalty| penalty.positive_number(100.0))?;
    Ok(SamplingParams {
        allowed_ids: body.read("allowed_token_ids", |ids| ids.token_ids(1..=vocabulary, vocabulary))?,
        logit_bias: body.read("logit_bias", |bias| logit_bias(bias, vocabulary))?.unwrap_or_default(),
        repetition_penalty: repetition_penalty
            .map_or(defaults.repetition_penalty, |penalty| (penalty as f32).max(f32::MIN_POSITIVE)),
        frequency_penalty: number("frequency_penalty", -2.0..=2.0, 0.0)?,
        presence_penalty: number("presence_penalty", -2.0..=2.0, 0.0)?,
        temperature: number("temperature", 0.0..=2.0, defaults.temperature)?,
        min_p: number("min_p", 0.0..=1.0, defaults.min_p)?,
        top_k: top_k.map_or(defaults.top_k, |k| (k > 0).then_some(k as usize)),
        top_p: body.read("top_p", |p| p.positive_number(1.0))?.unwrap_or(defaults.top_p),
        seed: seed.map_or_else(|| rand::random_range(0..RANDOM_SEED_LIMIT), |seed| seed as u64),
        ..SamplingParams::default()
    })
}

fn logit_bias(field: &Field, vocabulary: usize) -> Result<Vec<(u32, f32)>, ApiError> {
    let biases = field.object()?;
    let mut pairs = Vec::new();
    for key in biases.fields.keys() {
        // One spelling for each id, so that no id is biased twice.
        let Some(id) = key.parse::<u32>().ok().filter(|&id| (id as usize) < vocabulary && id.to_string() == *key)
        else {
            let problem =
                format!("keys must be token ids from 0 to {}; got {}", vocabulary - 1, shown(&key.as_str().into()));
            return Err(ApiError::invalid(field.path(), problem));
        };
        pairs.extend(biases.read(key, |bias| bias.number(-100.0..=100.0))?.map(|bias| (id, bias as f32)));
    }
    Ok(pairs)
}

fn output_rules(service: &Service, body: &Object, starts_text: bool) -> Result<OutputRules, ApiError> {
    let stop_string = |field: &Field| match field.string()? {
        text if text.len() <= MAX_STOP_BYTES => Ok(text.to_owned()),
        _ => Err(field.must_be(format!("at most {MAX_STOP_BYTES} bytes long"))),
    };
    let stop_strings = body.read("stop", |stop| match stop.value {
        Value::String(_) => Ok(vec![stop_string(stop)?]),
        Value::Array(_) => stop.items(0..=MAX_STOP_STRINGS)?.map(|item| stop_string(&item)).collect(),
        _ => Err(stop.must_be("a string or a list of strings")),
    })?;
    let stop_ids = body.read("stop_token_ids", |ids| ids.token_ids(0..=MAX_STOP_IDS, service.tokens().vocabulary()))?;
    Ok(OutputRules {
        end_ids: if body.flag("ignore_eos", false)? { Vec::new() } else { service.card.defaults.end_ids.clone() },
        stop_ids: stop_ids.unwrap_or_default(),
        stop_strings: StopStrings::new(stop_strings.unwrap_or_default()),
        show_stop: body.flag("include_stop_str_in_output", false)?,
        show_special_tokens: !body.flag("skip_special_tokens", true)?,
        starts_text,
    })
}
