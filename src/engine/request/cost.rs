//! Estimates the memory that a request takes in the engine and in its reply. Each figure is a peak, and includes the
//! unused capacity of vectors that double as they grow. `tests/memory` checks the figures against a counting allocator.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Prompt, Request, ScoredRows, ValidRequest};
use crate::engine::output::PromptScore;
use crate::sampling::{Alternative, LogprobMode, LogprobSpec, Support, TokenLogprobs};
use crate::text::TokenBytes;

/// A choice takes this much from the moment that it is queued.
const QUEUED_CHOICE_BYTES: usize = 2048;
/// The scheduler copies a prompt for at most this many choices that wait for its pages.
const PREPARED_CHOICES: usize = 65;
const STARTED_SEQUENCE_BYTES: usize = 8192;
/// Most of this is the lookup drafter's automaton. The rest is the lists of tokens and the counts for penalties.
const STATE_BYTES_PER_TOKEN: usize = 512;
/// A choice that generates nothing has only its lists of tokens and of page hashes.
const SCORING_STATE_BYTES_PER_TOKEN: usize = 32;
/// A branch point is in the request's list, and has a hash in the cache.
const BRANCH_POINT_BYTES: usize = 96;
/// Each choice has its own record of each of its image spans.
const IMAGE_SPAN_BYTES: usize = 64;
/// This much memory is guaranteed for the growth of a grammar's state. Further growth depends on what is free.
const GRAMMAR_GROWTH_BYTES: usize = 8 << 20;

/// Returns the memory of a token in a reply, until it is written.
pub fn output_token_bytes(token_bytes: usize) -> usize {
    400 + 6 * token_bytes
}

/// Returns the memory of these tokens in a reply, without their logprobs.
pub fn text_bytes(ids: &[u32], tokens: &TokenBytes) -> usize {
    ids.iter().map(|&id| output_token_bytes(tokens.bytes(id).len())).sum()
}

fn bytes_of_logprob_entries(entries: usize) -> usize {
    2 * size_of::<TokenLogprobs>() + entries * size_of::<Alternative>()
}

pub fn record_bytes(record: &TokenLogprobs) -> usize {
    bytes_of_logprob_entries(record.entries()) + record.support.as_deref().map_or(0, Support::bytes)
}

fn bytes_of_score(values: usize) -> usize {
    2 * size_of::<PromptScore>() + values * size_of::<f32>()
}

pub fn score_bytes(score: &PromptScore) -> usize {
    let entries = score.logprobs.as_ref().map_or(0, TokenLogprobs::entries);
    bytes_of_score(score.values.len()) + entries * size_of::<Alternative>()
}

/// Returns the memory of routed expert ids in a reply. It covers a vector that doubles, and its copy with a header.
pub fn routed_expert_bytes(stored_bytes: usize) -> usize {
    4 * stored_bytes
}

/// Sizes that are needed in every step, and so are computed once for each request.
pub(super) struct ReplySizes {
    /// Counts the most tokens in a row's sampling support.
    pub support_tokens: usize,
    /// The most that one generated token takes in the reply.
    token_bytes: usize,
    /// The size of each prompt's echo.
    echo_bytes: Vec<usize>,
    /// The size of each choice's resumed tokens, which the reply holds until their text is settled.
    resumed_bytes: Vec<usize>,
    /// The size of each prompt's scores.
    score_bytes: Vec<usize>,
    routed_expert_bytes_per_position: usize,
}

impl ReplySizes {
    /// `pooled_values` is the number of values that a scored row gives besides its logprobs.
    pub fn new(
        request: &Request,
        tokens: &TokenBytes,
        routed_expert_bytes_per_position: usize,
        pooled_values: usize,
    ) -> Self {
        let mut support_tokens = 0;
        let mut record = request.outputs.logprobs().map_or(0, |spec| bytes_of_logprob_entries(spec.entries()));
        if let Some(LogprobMode::Support { with_logprobs }) = request.outputs.logprobs().map(|spec| spec.mode) {
            support_tokens = request.sampling.widest_support(tokens.vocabulary());
            record += Support::most_bytes(support_tokens, tokens.vocabulary(), with_logprobs);
        }
        let echo = |prompt: &Prompt| if request.output_rules.echo { text_bytes(prompt.tokens(), tokens) } else { 0 };
        let entries = request.outputs.prompt_logprobs().map_or(0, LogprobSpec::entries);
        let row_bytes = bytes_of_score(pooled_values) + entries * size_of::<Alternative>();
        let of_rows = |rows: &ScoredRows| rows.positions.len() * row_bytes + rows.token_id_count() * size_of::<f32>();
        let scored_rows = request.outputs.prompt_scores.iter().flat_map(|scores| &scores.rows);
        Self {
            score_bytes: scored_rows.map(of_rows).collect(),
            support_tokens,
            token_bytes: output_token_bytes(tokens.longest())
                + record
                + routed_expert_bytes(routed_expert_bytes_per_position),
            echo_bytes: request.prompts.iter().map(echo).collect(),
            resumed_bytes: request.resumed_tokens.iter().map(|ids| text_bytes(ids, tokens)).collect(),
            routed_expert_bytes_per_position,
        }
    }
}

impl Request {
    pub fn grammar_growth_bytes(&self) -> usize {
        if self.grammar.is_some() { GRAMMAR_GROWTH_BYTES } else { 0 }
    }
}

impl ValidRequest {
    /// Returns the memory that the engine takes for the request before any of it runs.
    pub fn queued_bytes(&self) -> usize {
        let predicted: usize = self.predictions.iter().map(|tokens| tokens.len()).sum();
        let prompt_tokens: usize = self.prompts.iter().map(|prompt| prompt.tokens().len()).sum();
        let scored_rows = self.outputs.prompt_scores.iter().flat_map(|scores| &scores.rows);
        let of_id_lists = |rows: &ScoredRows| {
            rows.token_ids.len() * 2 * size_of::<Vec<u32>>() + rows.token_id_count() * 2 * size_of::<u32>()
        };
        let branch_points: usize = (0..self.choices()).map(|choice| self.branch_points(choice).len()).sum();
        self.choices() * QUEUED_CHOICE_BYTES
            + (prompt_tokens + predicted + self.resumed_token_count()) * size_of::<u32>()
            + scored_rows.map(of_id_lists).sum::<usize>()
            + branch_points * BRANCH_POINT_BYTES
            + self.image_bytes()
    }

    /// Returns the memory of the images' pixels and features, and of encoding them. A prompt's tiles are encoded one at
    /// a time, and a tile that several prompts have is encoded once.
    fn image_bytes(&self) -> usize {
        let mut counted = HashSet::new();
        let mut bytes = 0;
        for prompt in &self.prompts {
            let mut working_bytes = 0;
            for tile in prompt.images().iter().map(|span| &span.tile).filter(|tile| counted.insert(Arc::as_ptr(tile))) {
                bytes += tile.pixels.rgb.capacity() + tile.cost.feature_bytes;
                // A step's batch has a copy of the features that it takes.
                working_bytes = working_bytes.max(tile.cost.working_bytes + tile.cost.feature_bytes);
            }
            bytes += working_bytes + (1 + self.choices_per_prompt) * prompt.images().len() * IMAGE_SPAN_BYTES;
        }
        bytes
    }

    /// Returns the memory that the scheduler may take for choices that are about to start.
    pub fn prepared_bytes(&self) -> usize {
        let longest = self.prompts.iter().map(|prompt| prompt.tokens().len()).max().unwrap_or(0);
        (self.choices().min(PREPARED_CHOICES) * longest + self.resumed_token_count()) * 2 * size_of::<u32>()
    }

    /// Returns the memory that a running choice takes in the engine after `generated` tokens, excluding its grammar's
    /// growth.
    pub fn state_bytes(&self, choice: usize, generated: usize) -> usize {
        let tokens = self.prompt_of(choice).len() + self.resumed_tokens_of(choice).len() + generated;
        // A row is copied as it is reported, and again as it is written.
        let widest_row = self.outputs.logprobs().map(|spec| spec.entries() + self.sizes().support_tokens);
        let row_copies = widest_row.map_or(0, |entries| 4 * bytes_of_logprob_entries(entries));
        let grammar = self.grammar.as_ref().map_or(0, |grammar| grammar.sequence_bytes());
        let per_token =
            if self.outputs.tokens.is_some() { STATE_BYTES_PER_TOKEN } else { SCORING_STATE_BYTES_PER_TOKEN };
        STARTED_SEQUENCE_BYTES + tokens * per_token + row_copies + grammar
    }

    /// Returns the most that one generated token takes in the reply.
    pub fn token_bytes(&self) -> usize {
        self.sizes().token_bytes
    }

    pub fn echo_bytes(&self, choice: usize) -> usize {
        self.sizes().echo_bytes[choice / self.choices_per_prompt]
    }

    pub fn resumed_bytes(&self, choice: usize) -> usize {
        self.sizes().resumed_bytes.get(choice).copied().unwrap_or(0)
    }

    /// Returns the memory of a prompt's echo and scores in the reply. The prompt's choices share them.
    fn report_bytes(&self, choice: usize) -> usize {
        let scores = self.sizes().score_bytes.get(choice / self.choices_per_prompt);
        self.echo_bytes(choice) + scores.unwrap_or(&0)
    }

    fn prompt_routed_expert_bytes(&self, choice: usize) -> usize {
        routed_expert_bytes(self.prompt_of(choice).len() * self.sizes().routed_expert_bytes_per_position)
    }

    /// Returns the most memory that a choice adds to the reply before its first token.
    pub fn prompt_bytes(&self, choice: usize) -> usize {
        self.report_bytes(choice) + self.prompt_routed_expert_bytes(choice) + self.resumed_bytes(choice)
    }

    /// Returns enough memory for the request to finish, if its choices run one at a time and each reaches its
    /// `max_tokens`. A reply that `is_kept_whole` holds all its choices at once. A streamed reply may hold one whole
    /// choice, since its text can be withheld for any number of tokens.
    pub fn peak_bytes(&self, is_kept_whole: bool) -> usize {
        let choices = 0..self.choices();
        let running = |choice| {
            let state = self.state_bytes(choice, self.max_new_tokens_of(choice));
            state + self.grammar_growth_bytes() + self.prompt_bytes(choice)
        };
        let reply = |choice: usize| {
            let is_shared = is_kept_whole && !choice.is_multiple_of(self.choices_per_prompt);
            let report = if is_shared { 0 } else { self.report_bytes(choice) };
            let tokens = self.resumed_bytes(choice) + self.max_new_tokens_of(choice) * self.token_bytes();
            report + self.prompt_routed_expert_bytes(choice) + tokens
        };
        let replies = choices.clone().map(reply);
        let replies = if is_kept_whole { replies.sum() } else { replies.max().unwrap_or(0) };
        replies + choices.map(running).max().unwrap_or(0)
    }
}
