//! One sequence's tokens, and how far it has got.

use std::ops::Range;
use std::sync::Arc;

use super::queue::QueueKey;
use super::{NewSequence, Work};
use crate::engine::cache::{Cache, Resumable};
use crate::engine::ids::TenantId;

/// Scoring a cached position runs at most the output head, which is about this many times cheaper than a whole row.
const CACHED_SCORES_PER_TOKEN: usize = 8;

/// The scheduler's record of one sequence. It keeps `computed <= planned <= tokens.len()`, and between steps
/// `computed < tokens.len()`.
pub struct Sequence {
    pub tenant: TenantId,
    pub key: QueueKey,
    pub state_bytes: usize,
    prompt: Arc<[u32]>,
    /// The prompt and the reply so far. The list is empty until the sequence is first considered for a step, so that
    /// choices in the queue share one prompt.
    tokens: Vec<u32>,
    max_len: usize,
    /// The cache holds the model's results for this many positions.
    computed: usize,
    /// What `computed` will be after the step in progress, drafts aside.
    planned: usize,
    /// The most that `computed` was at a preemption.
    furthest: usize,
    /// The prompt positions that are still to be scored. Preemption doesn't undo scoring.
    unscored: Range<usize>,
    is_running: bool,
    has_run: bool,
    last_step: u64,
}

impl Sequence {
    pub fn new(new: NewSequence) -> Self {
        Self {
            max_len: new.prompt.len() + new.max_tokens,
            unscored: 0..if new.scores_prompt { new.prompt.len() - 1 } else { 0 },
            tenant: new.tenant,
            key: QueueKey { priority: new.priority, id: new.id },
            state_bytes: new.state_bytes,
            prompt: new.prompt,
            tokens: Vec::new(),
            computed: 0,
            planned: 0,
            furthest: 0,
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
        self.tokens.len().max(self.prompt.len())
    }

    /// Returns the key that orders a tenant's running sequences. Within a priority, decodes come first, round-robin, so
    /// that no stream stands still. Prompts follow, oldest first.
    pub fn service_order(&self) -> impl Ord + use<> {
        (self.key.priority, if self.wanted_rows() == 1 { self.last_step } else { u64::MAX }, self.key.id)
    }

    pub fn resumable(&mut self, cache: &mut Cache) -> Resumable {
        if self.tokens.is_empty() {
            self.tokens = self.prompt.to_vec();
        }
        cache.resumable(self.key.id, &self.tokens)
    }

    /// Starts the sequence after its cached prefix. The cache must have the pages that `resumable` needs.
    pub fn start(&mut self, resumable: &Resumable, cache: &mut Cache) {
        cache.resume(self.key.id, resumable);
        (self.computed, self.is_running, self.has_run) = (resumable.tokens, true, true);
        assert!(self.reserve_known_tokens(cache), "the pages were counted");
    }

    pub fn reserve_known_tokens(&self, cache: &mut Cache) -> bool {
        cache.reserve(self.key.id, self.tokens.len())
    }

    /// Counts the cached positions that are still to be scored.
    fn unscored_cached(&self) -> usize {
        self.computed.min(self.unscored.end).saturating_sub(self.unscored.start)
    }

    /// Counts the rows of budget that the sequence needs to reach its next token.
    pub fn wanted_rows(&self) -> usize {
        self.unscored_cached().div_ceil(CACHED_SCORES_PER_TOKEN) + self.tokens.len() - self.computed
    }

    pub fn computed(&self) -> usize {
        self.computed
    }

    /// Counts the positions that it had computed before a preemption, and must compute again.
    pub fn lost_rows(&self) -> usize {
        self.furthest.saturating_sub(self.computed)
    }

    /// Plans what `rows` pay for: the scores of cached positions first, then uncomputed positions.
    pub fn take_work(&mut self, rows: usize, step: u64) -> Work {
        let (id, unscored_cached) = (self.key.id, self.unscored_cached());
        let caught_up = unscored_cached.min(rows * CACHED_SCORES_PER_TOKEN);
        self.planned = self.computed + rows - caught_up.div_ceil(CACHED_SCORES_PER_TOKEN);
        self.last_step = step;

        let reach = if caught_up < unscored_cached { self.unscored.start + caught_up } else { self.planned };
        let scoring = self.unscored.start..reach.clamp(self.unscored.start, self.unscored.end);
        self.unscored.start = scoring.end;
        let decides = self.planned == self.tokens.len();
        Work {
            id,
            positions: self.computed..self.planned,
            scoring,
            decides,
            draft_room: 0,
            allowance: 0,
            placement: Default::default(),
        }
    }

    /// Makes room for up to `wanted` drafts, and returns how many there is room for.
    pub fn reserve_drafts(&self, wanted: usize, cache: &mut Cache) -> usize {
        let wanted = wanted.min(self.max_len.saturating_sub(self.tokens.len() + 1));
        cache.reserve_drafts(self.key.id, self.tokens.len(), wanted)
    }

    pub fn advance(&mut self, emitted: &[u32], cache: &mut Cache) {
        // Every emitted token but the last was a kept draft, and so has had its row.
        self.computed = self.planned + emitted.len().saturating_sub(1);
        self.tokens.extend(emitted);
        assert!(self.tokens.len() <= self.max_len);
        cache.keep(self.key.id, &self.tokens, self.computed);
    }

    /// A prompt's scores all come from the weights that decide the reply's first token, so until then they start anew.
    pub fn restart_scoring(&mut self) {
        if self.known_tokens() == self.prompt.len() {
            self.unscored.start = 0;
        }
    }

    pub fn preempt(&mut self, cache: &mut Cache) {
        cache.release(self.key.id);
        (self.furthest, self.computed, self.is_running) = (self.furthest.max(self.computed), 0, false);
    }
}
