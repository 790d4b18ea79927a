//! The executor's state for one sequence: the part that lasts across steps, and the part for a single step.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::data::{SequenceOutput, SequenceWork, StartedSequence};
use crate::engine::adapter::RowAdapters;
use crate::engine::cache::RoutedExpertsCache;
use crate::engine::draft::{ChosenDraft, DraftRequest, Owner, Prediction};
use crate::engine::output::{ChoiceUsage, Failure, Finish, OutputTracker, Progress, PromptScore, VerifiedDraft};
use crate::engine::request::ValidRequest;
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
    /// True if a stop lies within the resumed tokens, which fails the sequence in its first step.
    has_already_ended: bool,
}

impl SequenceState {
    pub fn new(
        StartedSequence { request, choice, cached_tokens, .. }: StartedSequence,
        token_bytes: Arc<TokenBytes>,
    ) -> Self {
        let prompt = request.prompt_of(choice);
        let thinking =
            || request.thinking_of(choice, &token_bytes).with_header_in_answer(request.output_rules.calls.is_some());
        let constraint = request.grammar.as_ref().map(|grammar| grammar.start(thinking()));
        let within_prompt = choice % request.choices_per_prompt;
        let sampler =
            RowSampler::with_seed(request.seed_of(choice), Arc::clone(&request.sampling), within_prompt, prompt);
        Self {
            owner: Owner { tenant: request.tenant, scope: request.cache_scope.short_key(request.tenant) },
            tokens: prompt.to_vec(),
            versions: VersionSpans::default(),
            next_routed_position: request.routed_experts_start,
            prediction: request.prediction_of(choice).cloned().map(Prediction::new),
            sampler: sampler
                .with_constraint(constraint)
                .with_thinking_budget(request.thinking_budget.as_ref().map(|budget| budget.after(prompt))),
            collector: request.outputs.logprobs().cloned().map(LogprobCollector::new),
            output: OutputTracker::new(Arc::clone(&request), choice, token_bytes),
            // The cache may have resumed tokens too, but the usage counts only the prompt's.
            usage: ChoiceUsage { cached_tokens: cached_tokens.min(prompt.len()), ..ChoiceUsage::default() },
            has_already_ended: false,
            request,
            choice,
        }
    }

    /// Moves past the request's resumed tokens as if they had just been sampled and reported.
    pub fn resume(&mut self, version: &Arc<WeightVersion>) {
        let resumed = self.request.resumed_tokens_of(self.choice);
        if resumed.is_empty() {
            return;
        }
        let mut unreported = Progress::new(version);
        for &token in resumed.iter() {
            let may_stop = self.sampler.accept_token(token);
            if unreported.finish.is_none() {
                self.output.push(token, false, may_stop, None, &mut unreported);
            }
            self.push(token);
        }
        self.has_already_ended = unreported.finish.is_some();
        self.usage.generated_tokens = resumed.len();
        let last_position = self.tokens.len() - 1;
        self.next_routed_position = self.next_routed_position.map(|start| start.max(last_position));
    }

    pub fn reply(&self) -> &[u32] {
        &self.tokens[self.request.prompt_of(self.choice).len()..]
    }

    fn push(&mut self, token: u32) {
        self.tokens.push(token);
        if let Some(prediction) = &mut self.prediction {
            prediction.follow(&self.tokens[self.request.prompt_of(self.choice).len()..]);
        }
    }

    fn max_tokens(&self) -> usize {
        self.request.max_tokens_of(self.choice)
    }

    fn remaining_tokens(&self) -> usize {
        self.max_tokens() - self.usage.generated_tokens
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
    pub fn new(state: Box<SequenceState>, mut work: ScheduledSequence) -> Self {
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
            generated: state.usage.generated_tokens,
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
        if self.work.samples && self.state.max_tokens() > 0 { self.draft.tokens.len() + 1 } else { 0 }
    }

    pub fn push_rows(&mut self, batch: &mut Batch, adapters: &mut RowAdapters) {
        let ScheduledSequence { positions, page_table, .. } = &self.work;
        let tokens = self.state.tokens[positions.clone()].iter().chain(&self.draft.tokens).copied();
        let head_rows = if self.state.request.outputs.has_prompt_logits { self.rows() } else { self.sampled_rows() };
        let first_row = batch.tokens().len();
        adapters.push(self.state.request.applied_adapter(), first_row..first_row + self.rows());
        self.logit_rows = batch.push_paged(tokens, positions.start, page_table, head_rows);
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
        if state.has_already_ended {
            return Err(Failure::AlreadyEnded);
        }
        let records = state.collector.as_mut().map(|collector| collector.take(&tokens));
        let mut records = records.transpose()?.into_iter().flatten();
        let mut progress = Progress {
            prompt_scores: self.prompt_scores.drain(..).collect::<Result<_, _>>()?,
            finish: (self.work.samples && state.max_tokens() == 0).then_some(Finish::Length),
            first_scored: self.work.scoring.start - state.request.scored_positions(state.choice).start,
            ..Progress::new(version)
        };
        for (index, token) in tokens.into_iter().enumerate() {
            state.output.push(
                token,
                index < accepted_drafts,
                !held_stops.contains(&index),
                records.next(),
                &mut progress,
            );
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
