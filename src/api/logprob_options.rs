//! What a request asks to know about probabilities, beside its route's own count of alternatives.

use std::sync::Arc;

use super::error::ApiError;
use super::fields::{Field, Object};
use super::service::Service;
use crate::sampling::{LogprobMode, LogprobSpec};

/// On the OpenAI routes.
pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_NAMED_IDS: usize = 1024;

#[derive(Clone, Copy)]
pub struct LogprobOptions {
    /// None for no logprobs of generated tokens.
    pub top: Option<usize>,
    pub prompt_top: Option<usize>,
}

pub struct Specs {
    pub generated: Option<LogprobSpec>,
    pub prompt: Option<Arc<LogprobSpec>>,
}

impl LogprobOptions {
    pub fn parse(service: &Service, options: &Object, top: Option<usize>) -> Result<Self, ApiError> {
        Ok(Self { top, prompt_top: options.read("prompt_logprobs", |top| wide_count(service, top))?.flatten() })
    }

    /// An `echo` scores the prompt as the reply is scored.
    pub fn specs(self, service: &Service, options: &Object, mode: LogprobMode, echo: bool) -> Result<Specs, ApiError> {
        let read_ids = |ids: &Field| ids.token_ids(0..=MAX_NAMED_IDS, service.tokens().vocabulary());
        let mut named_ids = options.read("logprob_token_ids", read_ids)?.unwrap_or_default();
        let mut seen = std::collections::HashSet::new();
        named_ids.retain(|&id| seen.insert(id));
        if !named_ids.is_empty() && self.top.is_none() {
            return Err(ApiError::invalid(&options.path_of("logprob_token_ids"), "needs `logprobs`"));
        }
        let top = self.top.map(|top| if named_ids.is_empty() { top } else { 0 });
        let prompt = top.filter(|_| echo).max(self.prompt_top).map(|top| {
            let named_ids = if echo { named_ids.clone() } else { Vec::new() };
            Arc::new(LogprobSpec { mode: LogprobMode::Raw, top, named_ids })
        });
        Ok(Specs { generated: top.map(|top| LogprobSpec { mode, top, named_ids }), prompt })
    }
}

/// A count up to `--max-logprobs`, where -1 is the whole vocabulary. More than the vocabulary is cut to it.
pub fn wide_count(service: &Service, field: &Field) -> Result<Option<usize>, ApiError> {
    let (vocabulary, limit) = (service.tokens().vocabulary(), service.limits.max_logprobs);
    if *field.value == -1 && vocabulary <= limit {
        return Ok(Some(vocabulary));
    }
    let too_wide = |_| field.must_be(format!("an integer from 0 to {limit} (the server's --max-logprobs)"));
    Ok(field.count_or_flag(limit).map_err(too_wide)?.map(|top| top.min(vocabulary)))
}

pub fn logprob_mode(options: &Object) -> Result<Option<LogprobMode>, ApiError> {
    options.read("logprobs_mode", |field| match field.value.as_str() {
        Some("raw" | "raw_logprobs") => Ok(LogprobMode::Raw),
        Some("processed" | "processed_logprobs") => Ok(LogprobMode::Processed),
        _ => Err(field.must_be("\"raw\" or \"processed\"")),
    })
}
