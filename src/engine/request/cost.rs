//! The memory that a request takes in the engine and in its reply. Each figure is a peak, with the slack of lists that
//! double as they grow, and `tests/memory` holds them to a counting allocator.

use super::{GenerationRequest, ValidRequest};
use crate::sampling::{Alternative, LogprobMode, LogprobSpec, TokenLogprobs};

/// A choice takes this much from the moment that it is queued.
const QUEUED_CHOICE_BYTES: usize = 2048;
/// The scheduler copies a prompt for at most this many choices that wait for its pages.
const PREPARED_CHOICES: usize = 65;
const STARTED_SEQUENCE_BYTES: usize = 8192;
/// Most of this is the lookup drafter's automaton. The rest is the lists of tokens and the counts for penalties.
pub const STATE_BYTES_PER_TOKEN: usize = 512;
const USUAL_TOKEN_BYTES: usize = 4;

/// Returns the memory of a token in a reply, until it is written.
pub fn piece_bytes(token_bytes: usize) -> usize {
    384 + 6 * token_bytes
}

pub fn record_bytes(cells: usize) -> usize {
    2 * size_of::<TokenLogprobs>() + cells * size_of::<Alternative>()
}

/// Returns the memory of experts' ids in a reply: a list that doubles, and its copy with a header.
pub fn route_bytes(stored_bytes: usize) -> usize {
    4 * stored_bytes
}

impl ValidRequest {
    /// Returns what the engine takes for the request before any of it runs.
    pub fn queued_bytes(&self) -> usize {
        let predicted: usize = self.predictions.iter().map(|tokens| tokens.len()).sum();
        self.choices() * QUEUED_CHOICE_BYTES + (self.prompt_tokens() + predicted) * size_of::<u32>()
    }

    /// Returns what the scheduler may take for choices that are about to start.
    pub fn prepared_bytes(&self) -> usize {
        let longest = self.prompts.iter().map(|prompt| prompt.tokens.len()).max().unwrap_or(0);
        self.choices().min(PREPARED_CHOICES) * longest * 2 * size_of::<u32>()
    }

    /// Returns what a choice takes from its first step on: its state, and the records that are on their way to the
    /// reply. Each step then reports what it adds.
    pub fn sequence_bytes(&self, choice: usize) -> usize {
        let prompt = self.prompt_of(choice).len();
        let scored = self.prompt_logprobs.as_ref().map_or(0, |spec| prompt * record_bytes(spec.cells()));
        // Writing a row sorts a copy of it.
        let generated = self.logprobs.as_ref().map_or(0, |spec| 4 * record_bytes(self.widest_record(spec)));
        let grammar = self.grammar.as_ref().map_or(0, |grammar| grammar.sequence_bytes());
        STARTED_SEQUENCE_BYTES
            + prompt * (STATE_BYTES_PER_TOKEN + 2 * self.position_route_bytes())
            + scored
            + generated
            + grammar
    }

    fn widest_record(&self, spec: &LogprobSpec) -> usize {
        let support = match spec.mode {
            LogprobMode::Support => self.sampling.top_k.unwrap_or(usize::MAX).min(self.vocabulary()),
            LogprobMode::Raw | LogprobMode::Processed => 0,
        };
        spec.cells() + support
    }

    /// Returns what the reply takes by the request's own numbers, if it is kept `whole` or else written as it comes.
    /// An open-ended reply and a sampling support are counted only later, as they come.
    pub fn declared_reply_bytes(&self, whole: bool) -> usize {
        let record = |spec: Option<&LogprobSpec>| spec.map_or(0, |spec| record_bytes(spec.cells()));
        let echoed = if self.output.echo { piece_bytes(USUAL_TOKEN_BYTES) } else { 0 };
        let prompts =
            self.prompts.iter().map(|prompt| prompt.tokens.len() * (echoed + record(self.prompt_logprobs.as_deref())));
        if !whole {
            return prompts.max().unwrap_or(0);
        }
        let is_open_ended = self.max_tokens == GenerationRequest::REST_OF_CONTEXT;
        let generated: usize =
            (0..self.choices()).map(|choice| if is_open_ended { 1 } else { self.max_tokens_of(choice) }).sum();
        prompts.sum::<usize>() + generated * (piece_bytes(USUAL_TOKEN_BYTES) + record(self.logprobs.as_ref()))
    }
}
