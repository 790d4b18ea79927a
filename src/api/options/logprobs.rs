//! The request fields for logprobs.

use std::collections::HashSet;

use schemars::json_schema;
use serde_json::Value;

use crate::api::error::ApiError;
use crate::api::reading::{
    Count, Field, FromField, Lazy, List, Result, TokenIds, UNLIMITED, inline_schema, keywords, request_type,
};
use crate::engine::{InvalidRequest, Prompt, PromptScores, ScoreKind, ScoredRows};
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
        /// For each scored prompt token, the ids to score in its place. Their logprobs are returned as
        /// `prompt_token_id_logprobs`.
        prompt_logprob_token_ids: Option<Lazy<'a, List<PositionIds, 0, UNLIMITED>>>,
        /// The first prompt position whose row is scored. That row gives the logprob of the token after it.
        prompt_logprob_start: Option<Lazy<'a, Count<0, { u32::MAX as usize }>>>,
        /// Adds the entropy of each token's whole distribution to its logprobs.
        return_entropy: Option<Lazy<'a, bool>>,
    }
}

/// The ids to score at one prompt position. An id of -1 is padding.
struct PositionIds(Vec<u32>);

impl FromField<'_> for PositionIds {
    fn read(field: Field) -> Result<Self> {
        let highest = field.service.tokens().vocabulary() as i128 - 1;
        let advice = |error: ApiError| error.with_advice("The server's --max-logprobs limits a row.");
        let items = field.items(0..=field.service.limits.max_logprobs).map_err(advice)?;
        let read = |id: Field| Ok(u32::try_from(id.integer(-1..=highest)?).unwrap_or(ScoredRows::PADDING));
        items.map(read).collect::<Result<_>>().map(Self)
    }
}

inline_schema!(impl [] PositionIds, |_| json_schema!({"type": "array", "items": {"type": "integer", "minimum": -1}}));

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
    pub with_entropy: bool,
    /// True if the request has `prompt_logprob_token_ids`.
    pub with_position_ids: bool,
}

pub struct Specs {
    pub generated: Option<LogprobSpec>,
    pub prompt: Option<LogprobSpec>,
}

impl LogprobFields<'_> {
    /// Returns the numbers of alternatives to show. `top` is the route's own number for generated tokens.
    pub fn counts(&self, top: Option<usize>) -> LogprobCounts {
        let with_entropy = self.return_entropy.as_ref().is_some_and(|flag| *flag.field.value == true);
        let prompt_top = self.prompt_logprobs.as_ref().and_then(|top| top.0);
        LogprobCounts { top, prompt_top, with_entropy, with_position_ids: self.prompt_logprob_token_ids.is_some() }
    }

    pub fn named_ids(&self) -> Result<Vec<u32>> {
        Ok(Lazy::get_optional(&self.logprob_token_ids)?.map_or_else(Vec::new, |ids| ids.0))
    }

    /// Returns which logprobs the engine must compute. With `echo`, the prompt gets the same alternatives as the reply.
    pub fn specs(&self, counts: LogprobCounts, mode: LogprobMode, echo: bool) -> Result<Specs> {
        let mut named_ids = self.named_ids()?;
        let mut seen = HashSet::new();
        named_ids.retain(|&id| seen.insert(id));
        let with_entropy = Lazy::get_optional(&self.return_entropy)? == Some(true);
        let naming = self.logprob_token_ids.as_ref().filter(|_| !named_ids.is_empty()).map(|named| &named.field);
        let entropy = self.return_entropy.as_ref().filter(|_| with_entropy).map(|flag| &flag.field);
        let has_logprobs = counts.top.is_some() || counts.prompt_top.is_some();
        if let Some(unused) = naming.or(entropy)
            && !has_logprobs
        {
            return Err(unused.invalid("needs `logprobs` or `prompt_logprobs`"));
        }
        let top = counts.top.map(|top| if named_ids.is_empty() { top } else { 0 });
        let echo_top = if echo { top } else { None };
        let prompt_top = echo_top.max(counts.prompt_top);
        let spec = |mode, top| LogprobSpec { mode, top, named_ids: named_ids.clone(), with_entropy };
        Ok(Specs {
            generated: top.map(|top| spec(mode, top)),
            prompt: prompt_top.map(|top| spec(LogprobMode::Raw, top)),
        })
    }

    /// Returns which rows of `prompts` the engine must score. `spec` is [`Specs::prompt`].
    pub fn prompt_scores(
        &self,
        spec: Option<LogprobSpec>,
        prompts: &[Prompt],
        is_streamed: bool,
    ) -> Result<Option<PromptScores>> {
        let start = Lazy::get_optional(&self.prompt_logprob_start)?.map_or(0, |start| start.0);
        let is_scored = spec.is_some() || self.prompt_logprob_token_ids.is_some();
        let scored_positions = |prompt: &Prompt| start..prompt.tokens().len() - 1;
        if let Some(given) = self.prompt_logprob_start.as_ref().filter(|_| start > 0) {
            if !is_scored {
                return Err(given.field.invalid("needs `prompt_logprobs` or `prompt_logprob_token_ids`"));
            }
            if let Some(short) = prompts.iter().find(|prompt| scored_positions(prompt).is_empty()) {
                let tokens = short.tokens().len();
                return Err(given
                    .field
                    .invalid(format!("of {start} leaves nothing to score in a prompt of {tokens} tokens")));
            }
        }
        let mut rows = Vec::from_iter(prompts.iter().map(scored_positions).map(ScoredRows::new));
        if let Some(given) = &self.prompt_logprob_token_ids {
            let [rows] = &mut rows[..] else { return Err(given.field.invalid("needs a request with one prompt")) };
            if is_streamed {
                return Err(given.field.invalid("can't be streamed"));
            }
            let List(lists) = given.get()?;
            if lists.len() != rows.positions.len() {
                let wanted = rows.positions.len();
                let problem = format!("must have {wanted} rows, one for each token after `prompt_logprob_start`");
                return Err(given.field.invalid(format!("{problem}; got {}", lists.len())));
            }
            // Every row is filled up to the widest, so that the reply's size is known and limited like any other's.
            let width = lists.iter().map(|ids| ids.0.len()).max().unwrap_or(0);
            let most_cells = given.field.service.limits.max_logprob_cells;
            if lists.len() * width > most_cells {
                return Err(ApiError::too_many_logprobs(InvalidRequest::TooManyLogprobEntries(most_cells)));
            }
            given.field.parsing.hold(lists.len() * width * size_of::<u32>())?;
            let padded = |ids: PositionIds| {
                (0..width).map(|column| ids.0.get(column).copied().unwrap_or(ScoredRows::PADDING)).collect()
            };
            rows.token_ids = lists.into_iter().map(padded).collect();
        }
        Ok(is_scored.then_some(PromptScores { kind: ScoreKind::Logprobs(spec), rows }))
    }
}
