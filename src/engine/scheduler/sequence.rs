//! The scheduler's state for one sequence: its tokens, and how many of them are computed.
//!
//! With LongRoPE, each row must have the same result as if its prefix were the whole sequence. So rows within the
//! original context are computed with the short factors, as long as any of them has a token to sample or to score. The
//! sequence is then recomputed from its first position with the long factors, under a different prefix cache key.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::images::SequenceImages;
use super::queue::QueueKey;
use super::{NewSequence, ScheduledSequence};
use crate::engine::cache::{BegunStep, Cache, EndedStep, Resumable};
use crate::engine::ids::TenantId;

/// Scoring a cached position runs at most the output head, which is about this many times cheaper than a whole row.
const CACHED_SCORES_PER_TOKEN: usize = 8;

/// Describes one sequence in a step that is scheduled, but whose results have not arrived.
#[derive(Clone, Copy)]
struct InFlight {
    /// The end of the step's known tokens. While the last of them is still being sampled, this is an upper bound.
    end: usize,
    draft_room: usize,
}

/// The scheduler's record of one sequence. It keeps `computed < tokens.len()`.
pub struct Sequence {
    pub tenant: TenantId,
    pub key: QueueKey,
    prompt: Arc<[u32]>,
    pub images: SequenceImages,
    resumed: Arc<[u32]>,
    /// The prompt and the reply so far. The list is empty until the sequence is first considered for a step, so that
    /// choices in the queue share one prompt.
    tokens: Vec<u32>,
    max_len: usize,
    /// The cache holds the model's results for this many positions.
    computed: usize,
    /// The value of `computed` without the draft tokens that the last step accepted.
    committed: usize,
    /// The sequence's unfinished steps, oldest first. With async scheduling there can be two.
    in_flight_steps: VecDeque<InFlight>,
    /// The highest value that `computed` had at any preemption.
    furthest: usize,
    /// The prompt positions that are still to be scored. Preemption doesn't undo scoring.
    unscored: Range<usize>,
    first_scored: usize,
    scores_prefixes: bool,
    short_rope_tokens: usize,
    uses_long_rope: bool,
    is_running: bool,
    has_run: bool,
    last_step: u64,
}

impl Sequence {
    pub fn new(new: NewSequence, short_rope_tokens: usize) -> Self {
        let prompt = Arc::clone(new.prompt.tokens());
        Self {
            max_len: prompt.len() + new.max_tokens,
            first_scored: new.scored.start,
            unscored: new.scored,
            scores_prefixes: new.scores_prefixes,
            tenant: new.tenant,
            key: QueueKey { priority: new.priority, id: new.id },
            prompt,
            images: SequenceImages::new(new.prompt, new.scope),
            resumed: new.resumed,
            tokens: Vec::new(),
            computed: 0,
            committed: 0,
            in_flight_steps: VecDeque::new(),
            furthest: 0,
            short_rope_tokens,
            uses_long_rope: false,
            is_running: false,
            has_run: false,
            last_step: 0,
        }
    }

    pub fn is_running(&self) -> bool {
        self.is_running
    }

    pub fn has_run(&self) -> bool {
        self.has_run
    }

    pub fn known_tokens(&self) -> usize {
        self.tokens.len().max(self.given_tokens())
    }

    /// Counts the tokens that came with the request.
    fn given_tokens(&self) -> usize {
        self.prompt.len() + self.resumed.len()
    }

    /// Returns the key that orders a tenant's running sequences. Within a priority, decodes come first, round-robin, so
    /// that no stream stalls. Prefills follow, oldest first.
    pub fn service_order(&self) -> impl Ord + use<> {
        (self.key.priority, if self.wanted_rows() == 1 { self.last_step } else { u64::MAX }, self.key.id)
    }

    pub fn resumable(&mut self, cache: &mut Cache) -> Resumable {
        if self.tokens.is_empty() {
            self.tokens = [&self.prompt[..], &self.resumed[..]].concat();
        }
        if self.needs_other_rope() {
            self.uses_long_rope = !self.uses_long_rope;
            cache.set_long_rope(self.key.id, self.uses_long_rope);
        }
        cache.resumable(self.key.id, self.computable_tokens())
    }

    /// Returns whether the sequence must start again with LongRoPE's other factors. Call it only between its steps.
    pub fn needs_other_rope(&self) -> bool {
        let scores_short_rows =
            self.scores_prefixes && !self.unscored.is_empty() && self.unscored.start < self.short_rope_tokens;
        let needs_long = self.known_tokens() > self.short_rope_tokens && !scores_short_rows;
        needs_long != self.uses_long_rope
    }

    /// Returns false while the sequence is only scoring the part of its prompt that uses LongRoPE's short factors.
    pub fn can_sample(&self) -> bool {
        self.tokens.len() <= self.position_limit()
    }

    pub fn may_change_rope(&self) -> bool {
        self.position_limit() < self.max_len
    }

    /// Returns the end of the positions that can be computed with the current factors.
    fn position_limit(&self) -> usize {
        if self.uses_long_rope { usize::MAX } else { self.short_rope_tokens }
    }

    fn computable_tokens(&self) -> &[u32] {
        &self.tokens[..self.tokens.len().min(self.position_limit())]
    }

    /// Starts the sequence after its cached prefix. The cache must have the pages that `resumable` needs.
    pub fn start(&mut self, resumable: &Resumable, cache: &mut Cache) {
        cache.resume(self.key.id, resumable);
        self.computed = resumable.tokens;
        self.committed = resumable.tokens;
        self.is_running = true;
        self.has_run = true;
        assert!(self.reserve_known_tokens(cache), "the pages were counted");
    }

    pub fn is_in_flight(&self) -> bool {
        !self.in_flight_steps.is_empty()
    }

    /// Returns the sequence's oldest in-flight step, if that step samples a token.
    fn sampling(&self) -> Option<InFlight> {
        self.in_flight_steps.front().copied().filter(|in_flight| in_flight.end == self.tokens.len())
    }

    /// Returns the positions that are not scheduled in any step yet. If the next token is still being sampled, this is
    /// the position that the token has if every draft is accepted. The range is empty if the reply must end with that
    /// token, or if the LongRoPE factors may change.
    pub fn unplanned(&self) -> Range<usize> {
        let known = self.tokens.len();
        match self.sampling() {
            Some(_) if known + 1 >= self.max_len => known..known,
            Some(InFlight { draft_room, .. }) if known + draft_room >= self.position_limit() => known..known,
            Some(InFlight { draft_room, .. }) => known + draft_room..known + draft_room + 1,
            None => {
                let start = self.in_flight_steps.front().map_or(self.computed, |in_flight| in_flight.end);
                start..self.computable_tokens().len()
            }
        }
    }

    pub fn reserve_known_tokens(&self, cache: &mut Cache) -> bool {
        cache.reserve(self.key.id, self.unplanned())
    }

    /// Counts the cached positions that are still to be scored.
    fn unscored_cached(&self) -> usize {
        self.unplanned().start.min(self.unscored.end).saturating_sub(self.unscored.start)
    }

    /// Counts the rows of budget that the sequence needs to reach its next token.
    pub fn wanted_rows(&self) -> usize {
        let unplanned = self.unplanned();
        self.unscored_cached().div_ceil(CACHED_SCORES_PER_TOKEN)
            + self.images.encoding_rows(&unplanned)
            + unplanned.len()
    }

    /// Counts the positions that the sequence had computed before a preemption, and must compute again.
    pub fn lost_rows(&self) -> usize {
        self.furthest.saturating_sub(self.computed)
    }

    /// Schedules `rows` of the token budget for this sequence. They go first to the prompt logprobs of cached
    /// positions, and then to uncomputed positions and their images. If those reach the end of the sequence, it also reserves room for
    /// up to `max_drafts` draft tokens.
    pub fn take_scheduled(
        &mut self,
        rows: usize,
        max_drafts: usize,
        step: u64,
        cache: &mut Cache,
    ) -> ScheduledSequence {
        let id = self.key.id;
        let unscored_cached = self.unscored_cached();
        let Range { start, end: known } = self.unplanned();
        let caught_up = unscored_cached.min(rows * CACHED_SCORES_PER_TOKEN);
        let (end, images) = self.images.schedule(start..known, rows - caught_up.div_ceil(CACHED_SCORES_PER_TOKEN));
        self.last_step = step;

        let reach = if caught_up < unscored_cached { self.unscored.start + caught_up } else { end };
        let scoring = self.unscored.start..reach.clamp(self.unscored.start, self.unscored.end);
        self.unscored.start = scoring.end;

        let samples = end == known && self.can_sample();
        let fewest_known = self.tokens.len() + usize::from(self.sampling().is_some());
        let wanted_drafts =
            max_drafts.min(self.max_len.saturating_sub(fewest_known + 1)).min(self.position_limit() - known);
        let draft_room = if samples { cache.reserve_drafts(id, known, wanted_drafts) } else { 0 };
        let committed = self.in_flight_steps.front().map_or(self.committed, |in_flight| in_flight.end);
        let copies = cache.take_copies(id);
        let mut page_table = cache.begin_step(id, &BegunStep { committed, positions: start..end, known });
        page_table.uses_long_rope = self.uses_long_rope;
        self.in_flight_steps.push_back(InFlight { end, draft_room });
        ScheduledSequence {
            id,
            positions: start..end,
            scoring,
            samples,
            draft_room,
            allowance: 0,
            page_table,
            copies,
            images,
        }
    }

    pub fn advance(&mut self, emitted: &[u32], cache: &mut Cache) {
        self.committed = self.in_flight_steps.pop_front().expect("the sequence was in the step").end;
        // Every emitted token but the last is an accepted draft, so the model has already computed its position.
        self.computed = self.committed + emitted.len().saturating_sub(1);
        self.tokens.extend(emitted);
        assert!(self.tokens.len() <= self.max_len);
        let mut reach = self.computable_tokens().len();
        if let Some(next) = self.in_flight_steps.front_mut() {
            next.end = next.end.min(self.tokens.len());
            next.draft_room = next.draft_room.min(self.max_len.saturating_sub(next.end + 1));
            reach = reach.max(next.end + next.draft_room);
        }
        let step = EndedStep { committed: self.committed, computed: self.computed, reach };
        cache.keep(self.key.id, self.computable_tokens(), &step);
    }

    /// Restarts prompt scoring if no token has been generated yet. All of a prompt's logprobs must come from the same
    /// weights as the reply's first token.
    pub fn restart_scoring(&mut self) {
        if self.known_tokens() == self.given_tokens() {
            self.unscored.start = self.first_scored;
        }
    }

    pub fn preempt(&mut self, cache: &mut Cache) {
        assert!(!self.is_in_flight());
        cache.release(self.key.id);
        self.furthest = self.furthest.max(self.computed);
        self.computed = 0;
        self.is_running = false;
    }
}
