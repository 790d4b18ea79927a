//! The one request type, into which every wire format is translated.

mod branches;
mod candidates;
mod cost;
mod outputs;
mod prompt;
mod resumed;
mod valid;

use std::ops::Range;
use std::sync::Arc;

pub use branches::common_length;
pub use candidates::{CandidatePrompts, ScorePlace};
pub(super) use cost::{output_token_bytes, record_bytes, routed_expert_bytes, score_bytes, text_bytes};
pub use outputs::{Outputs, PromptScores, SampledTokens, ScoreKind, ScoredRows};
pub use prompt::{ImageSpan, Prompt};
pub(super) use resumed::ChoiceState;
pub use valid::{InvalidRequest, ValidRequest};

use super::adapter::Adapter;
use super::cache::CacheScope;
use super::ids::TenantId;
use crate::chat::tool_calls::CallReader;
use crate::grammar::Grammar;
use crate::sampling::SamplingParams;
use crate::text::{StopStrings, Thinking, ThinkingBudget, ThinkingMarkers, TokenBytes};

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
    /// If true, each choice's output begins with the tokens of its prompt.
    pub echo: bool,
}

/// A request to generate or score tokens. The engine takes one only as a [`ValidRequest`].
pub struct Request {
    /// The server makes the id, so it is safe in a file name.
    pub id: String,
    /// The client's own names for the request, by which an abort can find it.
    pub aliases: Vec<String>,
    pub tenant: TenantId,
    /// The adapter that the request chose.
    pub adapter: Option<Arc<Adapter>>,
    /// If this is set, the request fails rather than have a step with any other fingerprint.
    pub required_fingerprint: Option<String>,
    pub prompts: Vec<Prompt>,
    /// If true, the prefixes that the prompts have in common are computed and counted once, to the exact token. Other
    /// prompts share only whole pages, through the prefix cache.
    pub shares_prefixes: bool,
    pub choices_per_prompt: usize,
    pub outputs: Outputs,
    pub sampling: Arc<SamplingParams>,
    pub grammar: Option<Grammar>,
    pub thinking_budget: Option<ThinkingBudget>,
    /// Predicted outputs, which serve as drafts. There are none, one for all choices, or one for each choice.
    pub predictions: Vec<Arc<[u32]>>,
    /// For each choice, the tokens that it has already generated. They are prefilled like the prompt, but count as
    /// generated for the noise, penalties, grammar, stops and lengths. Only later tokens are emitted. The list is empty
    /// if no choice resumes.
    pub resumed_tokens: Vec<Arc<[u32]>>,
    /// For each choice, a count of emitted tokens that no step's drafts run past, so that the caller can cancel the
    /// choice exactly there. The list is empty if no choice has one.
    pub breakpoints: Vec<Option<usize>>,
    /// If this is set, the reply has the routed experts from this position on, provided that the engine caches them.
    pub routed_experts_start: Option<usize>,
    /// The request is refused if its reply could have more logprobs than this.
    pub max_logprob_cells: usize,
    pub output_rules: OutputRules,
    pub cache_scope: CacheScope,
    /// Among a tenant's requests, the one with the lower priority value goes first.
    pub priority: i64,
}

impl Request {
    /// Makes a request for one choice that draws from the model's own distribution, and has no stop tokens.
    pub fn new(prompt: Vec<u32>, outputs: Outputs) -> Self {
        Self::of_prompts(vec![prompt.into()], outputs)
    }

    /// Like [`Self::new`], with one choice for each of `prompts`.
    pub fn of_prompts(prompts: Vec<Prompt>, outputs: Outputs) -> Self {
        Self {
            id: String::new(),
            aliases: Vec::new(),
            tenant: TenantId::default(),
            adapter: None,
            required_fingerprint: None,
            prompts,
            shares_prefixes: false,
            choices_per_prompt: 1,
            outputs,
            sampling: Arc::default(),
            grammar: None,
            thinking_budget: None,
            predictions: Vec::new(),
            resumed_tokens: Vec::new(),
            breakpoints: Vec::new(),
            routed_experts_start: None,
            max_logprob_cells: usize::MAX,
            output_rules: OutputRules::default(),
            cache_scope: CacheScope::new(""),
            priority: 0,
        }
    }

    /// Counts the choices of all prompts. They are numbered prompt by prompt.
    pub fn choices(&self) -> usize {
        self.prompts.len() * self.choices_per_prompt
    }

    pub fn prompt(&self, choice: usize) -> &Prompt {
        &self.prompts[choice / self.choices_per_prompt]
    }

    pub fn prompt_of(&self, choice: usize) -> &Arc<[u32]> {
        self.prompt(choice).tokens()
    }

    pub fn seed_of(&self, choice: usize) -> u64 {
        self.prompt(choice).seed.unwrap_or(self.sampling.seed)
    }

    pub fn prediction_of(&self, choice: usize) -> Option<&Arc<[u32]>> {
        self.predictions.get(choice).or(self.predictions.first())
    }

    pub fn resumed_tokens_of(&self, choice: usize) -> Arc<[u32]> {
        self.resumed_tokens.get(choice).cloned().unwrap_or_default()
    }

    /// Returns the first position whose routed experts the choice reports, if the request asks for them. The piece of
    /// the reply that a choice resumes after has reported all positions before its last token.
    pub fn routed_experts_start_of(&self, choice: usize) -> Option<usize> {
        let first_unreported = match self.resumed_tokens_of(choice).len() {
            0 => 0,
            resumed => self.prompt_of(choice).len() + resumed - 1,
        };
        self.routed_experts_start.map(|start| start.max(first_unreported))
    }

    pub fn breakpoint_of(&self, choice: usize) -> Option<usize> {
        self.breakpoints.get(choice).copied().flatten()
    }

    pub fn thinking_of(&self, choice: usize, tokens: &TokenBytes) -> Thinking {
        let OutputRules { thinking_markers, starts_text, .. } = self.output_rules;
        Thinking::after(self.prompt_of(choice), thinking_markers, starts_text, tokens).strict(self.grammar.is_some())
    }

    pub fn scored_rows(&self, choice: usize) -> Option<&ScoredRows> {
        Some(&self.outputs.prompt_scores.as_ref()?.rows[choice / self.choices_per_prompt])
    }

    pub fn scored_positions(&self, choice: usize) -> Range<usize> {
        self.scored_rows(choice).map_or(0..0, |rows| rows.positions.clone())
    }
}
