//! What one step did for one sequence.

use std::sync::Arc;

use super::events::{Channel, ChoiceUsage, Finish, PromptScore};
use crate::engine::request::{output_token_bytes, record_bytes, routed_expert_bytes, score_bytes};
use crate::engine::version::WeightVersion;
use crate::sampling::TokenLogprobs;
use crate::text::TokenBytes;

#[derive(Clone, Copy)]
pub struct VerifiedDraft {
    /// The drafter's index.
    pub drafter: usize,
    pub is_greedy: bool,
    pub tokens: usize,
    pub accepted: usize,
}

pub struct Emitted {
    pub id: u32,
    pub channel: Channel,
    pub was_draft: bool,
    /// This many of the token's leading bytes are left out of the text.
    pub hidden_bytes: usize,
    /// The number of bytes that this token removes from the end of the reasoning.
    pub retracted_bytes: usize,
    pub logprobs: Option<TokenLogprobs>,
}

pub struct Progress {
    pub version: Arc<WeightVersion>,
    /// The prompt rows that this step scored. The whole prompt is scored before any token is emitted.
    pub prompt_scores: Vec<PromptScore>,
    /// The index of the first of `prompt_scores` among all the prompt's scores. It returns to zero if the weights
    /// change during prefill.
    pub first_scored: usize,
    pub emitted: Vec<Emitted>,
    /// The routed experts of the positions that were not reported before, if the request asks for them.
    pub routed_experts: Vec<u8>,
    /// This many bytes at the end of the content may begin a stop string. Once the reply has finished, this many are
    /// cut off.
    pub withheld_bytes: usize,
    /// This many bytes at the end of the reasoning may begin its closing marker.
    pub withheld_reasoning_bytes: usize,
    pub finish: Option<Finish>,
    pub draft: Option<VerifiedDraft>,
    pub usage: ChoiceUsage,
    /// The memory that the step added to the state of the sequence's grammar.
    pub added_grammar_bytes: usize,
}

impl Progress {
    /// Makes the progress of a step that did nothing.
    pub fn new(version: &Arc<WeightVersion>) -> Self {
        Self {
            version: Arc::clone(version),
            prompt_scores: Vec::new(),
            first_scored: 0,
            emitted: Vec::new(),
            routed_experts: Vec::new(),
            withheld_bytes: 0,
            withheld_reasoning_bytes: 0,
            finish: None,
            draft: None,
            usage: ChoiceUsage::default(),
            added_grammar_bytes: 0,
        }
    }

    /// Ends a reply where it is.
    pub fn aborted(version: &Arc<WeightVersion>) -> Self {
        Self { finish: Some(Finish::Abort), ..Self::new(version) }
    }

    fn records(&self) -> impl Iterator<Item = &TokenLogprobs> {
        self.emitted.iter().filter_map(|token| token.logprobs.as_ref())
    }

    /// Returns the memory that the step's tokens, logprobs and routed experts take in the reply.
    pub fn reply_bytes(&self, tokens: &TokenBytes) -> usize {
        let output_tokens: usize =
            self.emitted.iter().map(|token| output_token_bytes(tokens.bytes(token.id).len())).sum();
        let records: usize = self.records().map(record_bytes).sum();
        let scores: usize = self.prompt_scores.iter().map(score_bytes).sum();
        output_tokens + records + scores + routed_expert_bytes(self.routed_experts.len())
    }

    pub fn is_past_prompt(&self) -> bool {
        !self.emitted.is_empty() || self.finish.is_some()
    }

    pub fn logprob_rows(&self) -> usize {
        self.prompt_scores.len() + self.records().count()
    }
}
