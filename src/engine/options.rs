//! The settings of a running engine. None of them changes a token or a logprob.

use std::path::PathBuf;

use super::draft::DraftSizing;

#[derive(Clone)]
pub struct EngineOptions {
    /// The most tokens in a step, like vLLM's `max_num_batched_tokens`.
    pub token_budget: usize,
    /// This smaller budget applies while several tenants have sequences and one of them is decoding.
    pub shared_token_budget: usize,
    pub prefix_cache: bool,
    /// Says how long drafts are. `None` turns speculation off.
    pub draft_sizing: Option<DraftSizing>,
    /// If true, drafts are also looked up in earlier text.
    pub looks_up: bool,
    /// If true, a step is scheduled while the one before it runs. The flag for it is `--plan-ahead`.
    pub async_scheduling: bool,
    /// Each generated token's logits are written into this folder.
    pub dump_folder: Option<PathBuf>,
}

impl EngineOptions {
    /// Returns options with the prefix cache, and with neither speculation nor async scheduling.
    pub fn with_token_budget(token_budget: usize) -> Self {
        Self {
            token_budget,
            shared_token_budget: token_budget,
            prefix_cache: true,
            draft_sizing: None,
            looks_up: false,
            async_scheduling: false,
            dump_folder: None,
        }
    }

    pub fn max_draft_tokens(&self) -> usize {
        self.draft_sizing.map_or(0, DraftSizing::max_tokens)
    }

    /// Returns the most tokens that a sequence can gain in the steps that are in flight at one time.
    pub fn max_tokens_in_flight(&self) -> usize {
        let steps = if self.async_scheduling { 2 } else { 1 };
        steps * (1 + self.max_draft_tokens())
    }
}
