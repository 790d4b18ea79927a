//! The executor's state for one sequence: the part that lasts across steps, and the part for a single step.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::data::{SequenceOutput, SequenceWork, StartedSequence};
use super::images;
use crate::engine::adapter::RowAdapters;
use crate::engine::cache::RoutedExpertsCache;
use crate::engine::draft::{ChosenDraft, DraftRequest, Owner, Prediction};
use crate::engine::output::{
    ChoiceUsage, Failure, Finish, NextToken, OutputTracker, Progress, PromptScore, VerifiedDraft,
};
use crate::engine::request::{ChoiceState, ValidRequest};
use crate::engine::scheduler::ScheduledSequence;
use crate::engine::version::{VersionSpans, WeightVersion};
use crate::sampling::{LogprobCollector, RowError, RowSampler, Verification, VerifyResult};
use crate::tensor::{Batch, cache_slot};
use crate::text::TokenBytes;

pub struct SequenceState {
    pub request: Arc<ValidRequest>,
    pub choice: usize,
    pub owner: Owner,
    /// The prompt, followed by the reply so far.
    pub tokens: Vec<u32>,
    pub versions: VersionSpans,
    /// The first position whose routed experts are still to be reported, or `None` if the request doesn't ask for them.
    next_routed_position: Option<usize>,
    prediction: Option<Prediction>,
    sampler: RowSampler,
    collector: Option<LogprobCollector>,
    output: OutputTracker,
    usage: ChoiceUsage,
    /// If this is set, the reply ends as soon as its given tokens are computed, and no token is sampled.
    given_finish: Option<Finish>,
    token_bytes: Arc<TokenBytes>,
}

impl SequenceState {
    pub fn new(
        StartedSequence { request, choice, cached_tokens, .. }: StartedSequence,
        token_bytes: Arc<TokenBytes>,
        version: &Arc<WeightVersion>,
    ) -> Self {
        let ChoiceState { sampler, output, finish } = ChoiceState::resumed(&request, choice, &token_bytes, version);
        let resumed = request.resumed_tokens_of(choice);
        let mut state = Self {
            owner: Owner { tenant: request.tenant, scope: request.cache_scope.short_key(request.tenant) },
            tokens: request.prompt_of(choice).to_vec(),
            versions: VersionSpans::default(),
            next_routed_position: request.routed_experts_start_of(choice),
            prediction: request.prediction_of(choice).cloned().map(Prediction::new),
            sampler,
            collector: request.outputs.logprobs().cloned().map(LogprobCollector::new),
            output,
            usage: ChoiceUsage::default(),
            given_finish: finish.or((request.max_tokens_of(choice) == 0).then_some(Finish::Length)),
            token_bytes,
            request,
            choice,
        };
        for &token in resumed.iter() {
            state.push(token);
        }
        state.usage.cached_tokens = cached_tokens.min(state.tokens.len());
        state
    }

    pub fn reply(&self) -> &[u32] {
        &self.tokens[self.request.prompt_of(self.choice).len()..]
    }

    /// Returns the tokens that came with the request, and those that were emitted since.
    pub fn given_and_emitted(&self) -> (&[u32], &[u32]) {
        self.tokens.split_at(self.tokens.len() - self.usage.generated_tokens)
    }

    fn push(&mut self, token: u32) {
        self.tokens.push(token);
        if let Some(prediction) = &mut self.prediction {
            prediction.follow(&self.tokens[self.request.prompt_of(self.choice).len()..]);
        }
    }

    fn remaining_tokens(&self) -> usize {
        match self.given_finish {
            Some(_) => 0,
            None => self.request.max_new_tokens_of(self.choice) - self.usage.generated_tokens,
        }
    }

    /// Returns the most tokens that the next step may emit.
    fn step_tokens(&self) -> usize {
        let generated = self.usage.generated_tokens;
        match self.request.breakpoint_of(self.choice) {
            Some(breakpoint) if breakpoint > generated => self.remaining_tokens().min(breakpoint - generated),
            _ => self.remaining_tokens(),
        }
    }
}

/// A sequence in the step that is in progress.
pub struct PlannedSequence {
    pub state: Box<SequenceState>,
    pub work: ScheduledSequence,
    pub draft: ChosenDraft,
    pub prompt_scores: Vec<Result<PromptScore, RowError>>,
    pub scoring_time: Duration,
    logit_rows: Range<usize>,
    verify_result: VerifyResult,
}

impl PlannedSequence {
    pub fn new(state: Box<SequenceState>, mut work: ScheduledSequence, has_multimodal_rope: bool) -> Self {
        if has_multimodal_rope {
            work.page_table.rope_shift = images::rope_shift(state.request.prompt(state.choice));
        }
        work.follow(state.tokens.len(), state.step_tokens());
        Self {
            state,
            work,
            draft: ChosenDraft::default(),
            prompt_scores: Vec::new(),
            scoring_time: Duration::ZERO,
            logit_rows: 0..0,
            verify_result: VerifyResult::default(),
        }
    }

    pub fn may_draft(&self) -> bool {
        self.work.draft_room > 0
    }

    pub fn draft_request(&self) -> Option<DraftRequest<'_>> {
        let Self { state, work, .. } = self;
        self.may_draft().then(|| DraftRequest {
            id: work.id,
            owner: state.owner,
            adapter: state.request.applied_adapter(),
            tokens: &state.tokens,
            prediction: state.prediction.as_ref(),
            generated: state.reply().len(),
            remaining: state.remaining_tokens(),
            computed: work.positions.start,
            page_table: &work.page_table,
            sampler: &state.sampler,
            room: work.draft_room,
            allowance: work.allowance,
        })
    }

    fn rows(&self) -> usize {
        self.work.positions.len() + self.draft.tokens.len()
    }

    /// Counts the rows that a token may be sampled from. They are the sequence's last rows in this step.
    fn sampled_rows(&self) -> usize {
        if self.work.samples && self.state.given_finish.is_none() { self.draft.tokens.len() + 1 } else { 0 }
    }

    pub fn push_rows(&mut self, batch: &mut Batch, adapters: &mut RowAdapters, has_multimodal_rope: bool) {
        let ScheduledSequence { positions, page_table, .. } = &self.work;
        let tokens = self.state.tokens[positions.clone()].iter().chain(&self.draft.tokens).copied();
        let head_rows = if self.state.request.outputs.has_prompt_logits { self.rows() } else { self.sampled_rows() };
        let first_row = batch.tokens().len();
        adapters.push(self.state.request.applied_adapter(), first_row..first_row + self.rows());
        self.logit_rows = batch.push_paged(tokens, positions.start, page_table, head_rows);
        let prompt = self.state.request.prompt(self.state.choice);
        images::push_features(batch, first_row, prompt, &self.work);
        if has_multimodal_rope {
            images::write_coordinates(prompt, positions.clone(), &mut batch.coordinates_mut()[first_row..]);
        }
    }

    /// Returns what the sampler needs to verify the draft, or `None` if the step samples no token for this sequence.
    pub fn verification(&mut self) -> Option<Verification<'_>> {
        let rows = self.logit_rows.end - self.sampled_rows()..self.logit_rows.end;
        (!rows.is_empty()).then(|| Verification {
            rows,
            drafts: &self.draft.tokens,
            sampler: &mut self.state.sampler,
            collector: self.state.collector.as_mut(),
            verify_result: &mut self.verify_result,
        })
    }

    /// Returns the tokens that were committed in this step, if it sampled any.
    pub fn emitted(&self) -> &[u32] {
        &self.state.tokens[self.work.positions.end..]
    }

    pub fn commit(
        &mut self,
        version: &Arc<WeightVersion>,
        routed_experts: Option<&RoutedExpertsCache>,
    ) -> SequenceOutput {
        let id = self.work.id;
        let tenant = self.state.request.tenant;
        SequenceOutput {
            id,
            tenant,
            rows: self.rows(),
            logit_rows: self.logit_rows.clone(),
            work: SequenceWork {
                first_position: self.work.positions.start,
                may_draft: self.may_draft(),
                search_time: self.draft.search_time,
                sample_time: self.verify_result.time,
                scoring_time: self.scoring_time,
            },
            result: self
                .commit_tokens(version)
                .map(|progress| Progress { routed_experts: self.new_routed_experts(routed_experts), ..progress }),
        }
    }

    /// Returns the routed experts of the positions before the newest token that haven't been reported yet.
    fn new_routed_experts(&mut self, routed_experts: Option<&RoutedExpertsCache>) -> Vec<u8> {
        if !self.work.samples {
            return Vec::new();
        }
        let Some(routed_experts) = routed_experts else { return Vec::new() };
        let Some(next) = &mut self.state.next_routed_position else { return Vec::new() };
        let positions = *next..self.state.tokens.len() - 1;
        *next = positions.end.max(*next);
        positions
            .flat_map(|position| routed_experts.recall(cache_slot(&self.work.page_table.pages, position)))
            .copied()
            .collect()
    }

    /// Commits the step's tokens up to the one that ends the reply.
    fn commit_tokens(&mut self, version: &Arc<WeightVersion>) -> Result<Progress, Failure> {
        let VerifyResult { tokens, accepted_drafts, held_stops, fault, .. } = std::mem::take(&mut self.verify_result);
        let state = &mut self.state;
        state.request.check_fingerprint(version)?;
        let records = state.collector.as_mut().map(|collector| collector.take(&tokens));
        let mut records = records.transpose()?.into_iter().flatten();
        let mut progress = Progress {
            prompt_scores: self.prompt_scores.drain(..).collect::<Result<_, _>>()?,
            finish: state.given_finish.clone().filter(|_| self.work.samples),
            first_scored: self.work.scoring.start - state.request.scored_positions(state.choice).start,
            ..Progress::new(version)
        };
        for (index, token) in tokens.into_iter().enumerate() {
            let was_draft = index < accepted_drafts;
            let next =
                NextToken { id: token, was_draft, may_stop: !held_stops.contains(&index), logprobs: records.next() };
            state.output.push(&state.request, &state.token_bytes, next, &mut progress);
            state.push(token);
            if progress.finish.is_some() {
                break;
            }
        }
        if let (Some(fault), None) = (fault, &progress.finish) {
            return Err(fault.into());
        }
        let drafted = self.draft.tokens.len();
        let accepted = accepted_drafts.min(progress.emitted.len());
        if self.work.samples {
            state.versions.push(version, progress.emitted.len());
        }
        state.usage.generated_tokens += progress.emitted.len();
        state.usage.accepted_drafts += accepted;
        state.usage.rejected_drafts += drafted - accepted;
        state.usage.prediction = state.prediction.as_ref().map(Prediction::outcome);
        let draft = VerifiedDraft {
            drafter: self.draft.drafter,
            is_greedy: state.sampler.is_greedy(),
            tokens: drafted,
            accepted,
        };
        let added_grammar_bytes = state.sampler.take_grammar_growth();
        Ok(Progress { draft: (drafted > 0).then_some(draft), usage: state.usage, added_grammar_bytes, ..progress })
    }
}
