//! The request fields for logprobs.

use std::collections::HashSet;
use std::sync::Arc;

use schemars::json_schema;
use serde_json::Value;

use crate::api::reading::{Field, FromField, Lazy, Result, TokenIds, inline_schema, keywords, request_type};
use crate::sampling::{LogprobMode, LogprobSpec};

/// The OpenAI routes allow this many top logprobs even if `--max-logprobs` is lower.
const OPENAI_TOP_LOGPROBS: usize = 20;

request_type! {
    pub struct LogprobFields<'a> {
        pub logprobs_mode: Option<LogprobsMode>,
        /// Scores the prompt, with this many alternatives.
        prompt_logprobs: Option<WideAlternatives>,
        /// The token ids whose logprobs are reported at each position. With `logprobs` they replace the top k, and with
        /// `prompt_logprobs` they are added to the top k. One of those two fields must be set.
        logprob_token_ids: Option<Lazy<'a, TokenIds<0, 1024>>>,
    }
}

keywords! {
    /// Raw logprobs come from the model's unmodified logits. Processed logprobs come from the distribution that the
    /// token was sampled from.
    pub enum LogprobsMode {
        Raw = "raw",
        Processed = "processed",
        RawLogprobs = "raw_logprobs",
        ProcessedLogprobs = "processed_logprobs",
    }
}

impl From<LogprobsMode> for LogprobMode {
    fn from(mode: LogprobsMode) -> Self {
        match mode {
            LogprobsMode::Raw | LogprobsMode::RawLogprobs => Self::Raw,
            LogprobsMode::Processed | LogprobsMode::ProcessedLogprobs => Self::Processed,
        }
    }
}

/// Reads a number of alternatives up to `limit`, where -1 is the whole vocabulary. A number above the vocabulary's size
/// is cut to that size.
fn count(field: &Field, limit: usize) -> Result<usize> {
    let vocabulary = field.service.tokens().vocabulary();
    if *field.value == -1 && vocabulary <= limit {
        return Ok(vocabulary);
    }
    let too_wide = |_| field.must_be(format!("an integer from 0 to {limit} (the server's --max-logprobs)"));
    Ok(field.count(0..=limit).map_err(too_wide)?.min(vocabulary))
}

/// True means one alternative, and false means no logprobs at all.
fn count_or_flag(field: &Field, limit: usize) -> Result<Option<usize>> {
    match field.value {
        Value::Bool(wanted) => Ok(wanted.then_some(1)),
        _ => count(field, limit).map(Some),
    }
}

fn openai_limit(field: &Field) -> usize {
    field.service.limits.max_logprobs.max(OPENAI_TOP_LOGPROBS)
}

/// The number of top logprobs for each token of a chat.
pub struct TopLogprobs(pub usize);

impl FromField<'_> for TopLogprobs {
    fn read(field: Field) -> Result<Self> {
        count(&field, openai_limit(&field)).map(Self)
    }
}

inline_schema!(impl [] TopLogprobs, |_| json_schema!({"type": "integer", "minimum": -1}));

/// The number of top logprobs for each token of a completion, or `None` for no logprobs.
pub struct Alternatives(pub Option<usize>);

impl FromField<'_> for Alternatives {
    fn read(field: Field) -> Result<Self> {
        count_or_flag(&field, openai_limit(&field)).map(Self)
    }
}

inline_schema!(impl [] Alternatives, |generator| generator.subschema_for::<WideAlternatives>());

/// The number of top logprobs for each token of a prompt or a rollout, or `None` for no logprobs.
pub struct WideAlternatives(pub Option<usize>);

impl FromField<'_> for WideAlternatives {
    fn read(field: Field) -> Result<Self> {
        count_or_flag(&field, field.service.limits.max_logprobs).map(Self)
    }
}

inline_schema!(impl [] WideAlternatives, |_| json_schema!({"type": ["integer", "boolean"], "minimum": -1}));

/// How many alternatives a reply shows, where `None` means no logprobs at all.
#[derive(Clone, Copy)]
pub struct LogprobCounts {
    pub top: Option<usize>,
    pub prompt_top: Option<usize>,
}

pub struct Specs {
    pub generated: Option<LogprobSpec>,
    pub prompt: Option<Arc<LogprobSpec>>,
}

impl LogprobFields<'_> {
    /// Returns the numbers of alternatives to show. `top` is the route's own number for generated tokens.
    pub fn counts(&self, top: Option<usize>) -> LogprobCounts {
        LogprobCounts { top, prompt_top: self.prompt_logprobs.as_ref().and_then(|top| top.0) }
    }

    pub fn named_ids(&self) -> Result<Vec<u32>> {
        Ok(Lazy::get_optional(&self.logprob_token_ids)?.map_or_else(Vec::new, |ids| ids.0))
    }

    /// Returns which logprobs the engine must compute. With `echo`, the prompt gets the same alternatives as the reply.
    pub fn specs(&self, counts: LogprobCounts, mode: LogprobMode, echo: bool) -> Result<Specs> {
        let mut named_ids = self.named_ids()?;
        let mut seen = HashSet::new();
        named_ids.retain(|&id| seen.insert(id));
        let is_unused = !named_ids.is_empty() && counts.top.is_none() && counts.prompt_top.is_none();
        if let Some(named) = &self.logprob_token_ids
            && is_unused
        {
            return Err(named.field.invalid("needs `logprobs` or `prompt_logprobs`"));
        }
        let top = counts.top.map(|top| if named_ids.is_empty() { top } else { 0 });
        let echo_top = if echo { top } else { None };
        let prompt_top = echo_top.max(counts.prompt_top);
        let prompt =
            prompt_top.map(|top| Arc::new(LogprobSpec { mode: LogprobMode::Raw, top, named_ids: named_ids.clone() }));
        Ok(Specs { generated: top.map(|top| LogprobSpec { mode, top, named_ids }), prompt })
    }
}
