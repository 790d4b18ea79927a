//! The options that all generating routes share, validated into a [`GenerationRequest`].

use std::sync::Arc;
use std::time::Instant;

use serde_json::Value;

use super::error::{ApiError, shown};
use super::fields::{Field, Object};
use super::logprob_options::LogprobOptions;
use super::service::Service;
use super::structured::Structure;
use crate::engine::{Failure, GenerationRequest, OutputRules, Prompt};
use crate::sampling::{LogprobMode, LogprobSpec, SamplingParams};
use crate::scheduler::{CacheScope, TenantId};
use crate::text::StopStrings;

/// Prompts times `n`.
pub const MAX_CHOICES: usize = 4096;
/// As a request's limit, it means the rest of the context.
pub const MAX_TOKENS: usize = i64::MAX as usize;
const MAX_STOP_STRINGS: usize = 256;
const MAX_STOP_BYTES: usize = 4096;
const MAX_STOP_IDS: usize = 1024;
/// A seed that the server picks survives any JSON parser.
const RANDOM_SEED_LIMIT: u64 = 1 << 53;

/// Other servers' features that would change a reply, and so mustn't be ignored.
const UNSUPPORTED: &[&str] = &[
    "bad_words",
    "logits_processors",
    "prompt_embeds",
    "thinking_token_budget",
    "truncate_prompt_tokens",
    "use_beam_search",
];

/// Whose request it is, and when it came.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub tenant: TenantId,
    pub time: Instant,
}

/// What a route reads for itself.
pub struct RouteOptions<'a> {
    pub id_prefix: &'static str,
    pub prompts: Vec<Field<'a>>,
    /// Tokenizing is the costly part, so it comes after every other check.
    pub read_prompt: &'a dyn Fn(&Field) -> Result<Prompt, ApiError>,
    pub max_tokens: usize,
    pub defaults: &'a SamplingParams,
    pub logprobs: LogprobOptions,
    pub mode: LogprobMode,
    /// Its rules for stopping are filled in from the options.
    pub output: OutputRules,
    pub structure: Option<Structure>,
}

/// `options` is the object that holds the sampling fields: the body itself, on the OpenAI routes.
pub fn generation_request(
    service: &Service,
    body: &Object,
    options: &Object,
    route: RouteOptions,
    arrival: Arrival,
) -> Result<GenerationRequest, ApiError> {
    options.refuse(UNSUPPORTED)?;
    let choices_per_prompt = options.read("n", |n| n.count(1..=MAX_CHOICES / route.prompts.len()))?.unwrap_or(1);
    options.refuse_unless("best_of", |best_of| *best_of == choices_per_prompt)?;

    let output = output_rules(service, options, route.output)?;
    let mut sampling = sampling_params(service, options, route.defaults)?;
    sampling.min_tokens = options.read("min_tokens", |least| least.count(0..=route.max_tokens))?.unwrap_or(0);
    sampling.ending_ids = [&service.card.defaults.end_ids[..], &output.stop_ids].concat();
    let only_ends = |allowed: &Vec<u32>| allowed.iter().all(|id| sampling.ending_ids.contains(id));
    if sampling.min_tokens > 0 && sampling.allowed_ids.as_ref().is_some_and(only_ends) {
        return Err(ApiError::invalid(&options.path_of("allowed_token_ids"), "has only ids that `min_tokens` forbids"));
    }
    let specs = route.logprobs.specs(service, options, route.mode, output.echo)?;
    let salt = body.read("cache_salt", Field::string)?.unwrap_or_default();
    let priority = body.read("priority", |priority| priority.integer(i64::MIN.into()..=i64::MAX.into()))?;

    let max_model_len = service.card.capacity.max_model_len;
    let read_prompt = |field: &Field| {
        let prompt = (route.read_prompt)(field)?;
        match prompt.tokens.len() {
            0 => Err(ApiError::invalid(field.path(), "must have at least 1 token; got 0")),
            tokens if tokens + route.max_tokens.min(1) > max_model_len => {
                Err(ApiError::context_overflow(field.path(), tokens, max_model_len))
            }
            _ => Ok(prompt),
        }
    };
    let compile = |Structure { field, source }| {
        let refusal =
            |cause: String| ApiError::invalid(&field, format!("can't be enforced: {}", cause.trim_end_matches('.')));
        service.grammars.get(arrival.tenant, salt, &source).map_err(|cause| refusal(cause).with_code("invalid_grammar"))
    };
    let request = GenerationRequest {
        id: format!("{}-{:032x}", route.id_prefix, rand::random::<u128>()),
        arrived: arrival.time,
        prompts: route.prompts.iter().map(read_prompt).collect::<Result<_, _>>()?,
        choices_per_prompt,
        max_tokens: route.max_tokens,
        max_model_len,
        sampling: Arc::new(sampling),
        grammar: route.structure.map(compile).transpose()?,
        logprobs: specs.generated,
        prompt_logprobs: specs.prompt,
        max_logprob_cells: service.limits.max_logprob_cells,
        output,
        cache_scope: CacheScope::new(salt),
        priority: priority.unwrap_or(0) as i64,
    };
    if declared_cells(&request) > request.max_logprob_cells {
        return Err(Failure::TooManyCells(request.max_logprob_cells).into());
    }
    Ok(request)
}

/// The logprobs that the request's own numbers allow. Refusing on these, and not midway, spares the work and keeps
/// failures from depending on what was sampled. An open-ended reply or a support is counted as it comes.
fn declared_cells(request: &GenerationRequest) -> usize {
    let width = |spec: Option<&LogprobSpec>| spec.map_or(0, LogprobSpec::cells);
    let of_choice = |choice| {
        let generated = if request.max_tokens == MAX_TOKENS { 1 } else { request.max_tokens_of(choice) };
        let scored = request.prompt_of(choice).len() - 1;
        generated * width(request.logprobs.as_ref()) + scored * width(request.prompt_logprobs.as_deref())
    };
    (0..request.choices()).map(of_choice).sum()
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
    field.check_count(biases.fields.len(), 0..=vocabulary)?;
    let mut pairs = Vec::new();
    for key in biases.fields.keys() {
        // One spelling for each id, so that no id is biased twice.
        let Some(id) = key.parse::<u32>().ok().filter(|&id| (id as usize) < vocabulary && id.to_string() == *key)
        else {
            let problem =
                format!("keys must be token ids from 0 to {}; got {}", vocabulary - 1, shown(&key.as_str().into()));
            return Err(ApiError::invalid(field.path(), problem));
        };
        pairs.extend(
            biases.entry(key).map(|bias| bias.number(-100.0..=100.0)).transpose()?.map(|bias| (id, bias as f32)),
        );
    }
    // The sampler merges them by id with each row's other edits, which is quick for a sorted run.
    pairs.sort_unstable_by_key(|&(id, _)| id);
    Ok(pairs)
}

fn output_rules(service: &Service, body: &Object, route: OutputRules) -> Result<OutputRules, ApiError> {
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
        ..route
    })
}
