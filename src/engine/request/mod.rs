//! The one request type, into which every wire format is translated.

mod cost;
mod valid;

use std::sync::Arc;

pub(super) use cost::{piece_bytes, record_bytes, route_bytes, text_bytes};
pub use valid::{InvalidRequest, ValidRequest};

use super::adapter::Adapter;
use super::cache::CacheScope;
use super::ids::TenantId;
use crate::grammar::Grammar;
use crate::sampling::{LogprobSpec, SamplingParams};
use crate::text::{StopStrings, Thinking, ThinkingBudget, ThinkingMarkers, TokenBytes};
use crate::tool_calls::CallReader;

/// When a reply ends, and which of its bytes are shown.
#[derive(Clone, Default)]
pub struct OutputRules {
    /// The model's own end-of-sequence ids. The list is empty if the request ignores them.
    pub end_ids: Vec<u32>,
    pub stop_ids: Vec<u32>,
    pub stop_strings: StopStrings,
    pub show_stop: bool,
    pub show_special_tokens: bool,
    /// The reply starts a text of its own rather than continuing the prompt's.
    pub starts_text: bool,
    /// The tokens that open and close reasoning, if it is to be set apart from the content.
    pub thinking_markers: Option<ThinkingMarkers>,
    /// Finds tool calls in the content.
    pub calls: Option<CallReader>,
    /// Each choice begins with the pieces of its prompt.
    pub echo: bool,
}

pub struct Prompt {
    pub tokens: Arc<[u32]>,
    /// The tokenizer added this many tokens at the start, which an echo doesn't show.
    pub added_prefix: usize,
    /// The prompt's choices are sampled with this seed in place of the request's.
    pub seed: Option<u64>,
}

impl Prompt {
    /// Keeps at most `most` tokens: the last, or else the first.
    pub fn truncated(self, most: usize, keeps_end: bool) -> Self {
        let start = if keeps_end { self.tokens.len().saturating_sub(most) } else { 0 };
        let tokens = self.tokens[start..].iter().take(most).copied().collect();
        Self { tokens, added_prefix: self.added_prefix.saturating_sub(start), ..self }
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens: tokens.into(), added_prefix: 0, seed: None }
    }
}

/// A request to generate or score tokens. The engine takes one only as a [`ValidRequest`].
pub struct GenerationRequest {
    /// The server makes the id, so it is safe in a file name.
    pub id: String,
    /// The client's own name for the request.
    pub alias: Option<String>,
    pub tenant: TenantId,
    /// The adapter that the request chose.
    pub adapter: Option<Arc<Adapter>>,
    pub prompts: Vec<Prompt>,
    pub choices_per_prompt: usize,
    /// The most tokens to generate for each choice. With [`Self::REST_OF_CONTEXT`], only the context limits them.
    pub max_tokens: usize,
    pub sampling: Arc<SamplingParams>,
    pub grammar: Option<Grammar>,
    pub thinking_budget: Option<ThinkingBudget>,
    /// Guesses at the reply, which serve as drafts: none, one for all choices, or one for each.
    pub predictions: Vec<Arc<[u32]>>,
    pub logprobs: Option<LogprobSpec>,
    /// Says which logprobs to report for the prompt. They are always raw, since no prompt token is sampled.
    pub prompt_logprobs: Option<Arc<LogprobSpec>>,
    /// Each prompt position that a step feeds gets a row of logits, which the caller can read after that step. With
    /// LongRoPE, all rows have the factors of the whole prompt.
    pub exposes_prompt_logits: bool,
    /// Unless it is `None`, the reply has the experts of the positions from this one on, if the model keeps them.
    pub first_route: Option<usize>,
    /// The request is refused if its reply could have more logprobs than this.
    pub max_logprob_cells: usize,
    pub output: OutputRules,
    pub cache_scope: CacheScope,
    /// Among a tenant's requests, the one with the lower priority value goes first.
    pub priority: i64,
}

impl GenerationRequest {
    pub const REST_OF_CONTEXT: usize = i64::MAX as usize;

    /// Makes a request for one choice that draws from the model's own distribution, and ends only at `max_tokens`.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        Self {
            id: String::new(),
            alias: None,
            tenant: TenantId::default(),
            adapter: None,
            prompts: vec![prompt.into()],
            choices_per_prompt: 1,
            max_tokens,
            sampling: Arc::default(),
            grammar: None,
            thinking_budget: None,
            predictions: Vec::new(),
            logprobs: None,
            prompt_logprobs: None,
            exposes_prompt_logits: false,
            first_route: None,
            max_logprob_cells: usize::MAX,
            output: OutputRules::default(),
            cache_scope: CacheScope::new(""),
            priority: 0,
        }
    }

    /// Counts the choices of all prompts. They are numbered prompt by prompt.
    pub fn choices(&self) -> usize {
        self.prompts.len() * self.choices_per_prompt
    }

    pub fn prompt_of(&self, choice: usize) -> &Arc<[u32]> {
        &self.prompts[choice / self.choices_per_prompt].tokens
    }

    pub fn seed_of(&self, choice: usize) -> u64 {
        self.prompts[choice / self.choices_per_prompt].seed.unwrap_or(self.sampling.seed)
    }

    pub fn prediction_of(&self, choice: usize) -> Option<&Arc<[u32]>> {
        self.predictions.get(choice).or(self.predictions.first())
    }

    pub fn thinking_of(&self, choice: usize, tokens: &TokenBytes) -> Thinking {
        let OutputRules { thinking_markers, starts_text, .. } = self.output;
        Thinking::after(self.prompt_of(choice), thinking_markers, starts_text, tokens).strict(self.grammar.is_some())
    }

    /// Counts the tokens of all prompts. A prompt counts once, however many choices it has.
    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(|prompt| prompt.tokens.len()).sum()
    }
}
