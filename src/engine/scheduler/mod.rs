//! Decides which rows go into each step. A row is one token position that the model runs. The scheduler takes events
//! and returns plans, and uses no tensors, clock, channels or metrics.
//!
//! As in vLLM, there is no prefill or decode phase. Each step spends one token budget on bringing each sequence's
//! computed positions up to its known tokens, which are its prompt and its output so far. That covers chunked prefill,
//! prefix cache hits, drafts and recomputation after preemption.

mod images;
mod planner;
mod preemption;
mod queue;
mod sequence;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
mod time_share;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub use images::ScheduledImage;
use planner::Planner;
pub use queue::TenantLimits;
use queue::TenantQueue;
use sequence::Sequence;
pub use time_share::StepCost;
use time_share::TimeShares;

use super::cache::{Cache, CacheScope, EncoderCache, PageCopy};
use super::ids::{SequenceId, TenantId};
use super::request::Prompt;
use crate::tensor::PageTable;

#[derive(Clone, Copy, Debug)]
pub struct SchedulerConfig {
    /// The most rows in one step, drafts included.
    pub token_budget: usize,
    /// This smaller budget applies while several tenants have sequences and one of them is decoding.
    pub shared_token_budget: usize,
    /// The position at which attention makes a row cost twice as much as the first.
    pub doubling_position: usize,
    /// A sequence that is longer than this uses LongRoPE's long factors. It is `usize::MAX` for a model without them.
    pub short_rope_tokens: usize,
    /// The memory for the features of images that no sequence holds.
    pub encoder_cache_bytes: usize,
    pub max_draft_tokens: usize,
}

impl SchedulerConfig {
    /// Returns how many prompt rows at `position` take as long as a full step of early ones, but no fewer than the
    /// shared budget.
    fn budget_at(&self, position: usize) -> usize {
        let budget = self.token_budget as f64 / (1.0 + position as f64 / self.doubling_position as f64);
        (budget.ceil() as usize).max(self.shared_token_budget)
    }
}

pub struct NewSequence {
    /// A sequence that arrives later must have a higher id.
    pub id: SequenceId,
    pub tenant: TenantId,
    /// Among a tenant's sequences, the one with the lower priority value goes first.
    pub priority: i64,
    /// The prompt must not be empty.
    pub prompt: Prompt,
    /// The tokens that the sequence has already generated. They count toward `max_tokens`.
    pub resumed: Arc<[u32]>,
    /// The prompt and all that may follow it must fit the cache.
    pub max_tokens: usize,
    pub scope: CacheScope,
    /// The prompt positions whose rows are scored.
    pub scored: Range<usize>,
    /// If true, each scored row has the LongRoPE factors of its own prefix. Otherwise all have the whole prompt's.
    pub scores_prefixes: bool,
    /// The lengths of the prefixes that the prompt shares with others of its request, in ascending order.
    pub branch_points: Arc<[usize]>,
}

/// One sequence's part in a step.
#[derive(Debug)]
pub struct ScheduledSequence {
    pub id: SequenceId,
    /// The positions of the known tokens that this step feeds to the model.
    pub positions: Range<usize>,
    /// The prompt positions whose rows this step scores. They may be in `positions` or already in the KV cache.
    pub scoring: Range<usize>,
    /// True if `positions` reach the end of the sequence, so that a token is sampled from the last row.
    pub samples: bool,
    /// The most draft tokens that may follow. They fit both in `page_table` and within the reply's token limit.
    pub draft_room: usize,
    /// The index in [`Plan::draft_allowances`] of the allowance that this sequence's drafts count against.
    pub allowance: usize,
    pub page_table: PageTable,
    /// These pages must be copied before the step writes to any page.
    pub copies: Vec<PageCopy>,
    /// The image spans that the step encodes or computes.
    pub images: Vec<ScheduledImage>,
}

impl ScheduledSequence {
    /// Corrects an asynchronously scheduled sequence once the previous step's tokens are sampled. The sequence has
    /// `known` tokens, and at most `remaining` may follow.
    pub fn follow(&mut self, known: usize, remaining: usize) {
        if self.positions.end > known {
            self.positions = known - 1..known;
            self.page_table.end_at(known);
        }
        self.draft_room = self.draft_room.min(remaining.saturating_sub(1));
    }
}

#[derive(Debug, Default)]
pub struct Plan {
    pub work: Vec<ScheduledSequence>,
    /// The most draft rows that each tenant may use. They come from the budget that is left after the known tokens.
    pub draft_allowances: Vec<usize>,
    /// Sequences that run for the first time, with the number of prompt tokens found in the cache.
    pub started: Vec<(SequenceId, usize)>,
    pub preempted: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    pub running: usize,
    /// The count includes the sequences that are held.
    pub waiting: usize,
    pub pages_in_use: usize,
}

/// For each step, call [`Self::plan`], run the step, and call [`Self::charge_step`]. Then [`Self::advance`] each
/// sequence in the step that didn't fail, and [`Self::remove`] those that ended. While a step runs, sequences may be
/// added and removed, and [`Self::plan_ahead`] may schedule one more step.
///
/// Steps run in the order in which they were scheduled. So a removed sequence's pages can go into a new plan at once,
/// even if an older plan still uses them.
pub struct Scheduler {
    config: SchedulerConfig,
    cache: Cache,
    encoder_cache: EncoderCache,
    sequences: HashMap<SequenceId, Sequence>,
    queues: BTreeMap<TenantId, TenantQueue>,
    /// Each tenant's sequences that [`Self::hold`] has paused. They are in no queue, so they don't affect other
    /// tenants' rows or pages.
    held: HashMap<TenantId, HashSet<SequenceId>>,
    time_shares: TimeShares,
    steps: u64,
    /// False if the next plan must wait for the last step to end.
    may_schedule_async: bool,
}

impl Scheduler {
    pub fn new(config: SchedulerConfig, cache: Cache) -> Self {
        Self {
            config,
            cache,
            encoder_cache: EncoderCache::new(config.encoder_cache_bytes),
            sequences: HashMap::new(),
            queues: BTreeMap::new(),
            held: HashMap::new(),
            time_shares: TimeShares::default(),
            steps: 0,
            may_schedule_async: false,
        }
    }

    pub fn add(&mut self, new: NewSequence) {
        let prompt_tokens = new.prompt.tokens().len();
        assert!(prompt_tokens > 0 && self.cache.fits(prompt_tokens + new.max_tokens));
        self.cache.add(new.id, new.tenant, new.scope, new.prompt.clone(), Arc::clone(&new.branch_points));
        let mut sequence = Sequence::new(new, self.config.short_rope_tokens);
        sequence.images.hold(sequence.tenant, &mut self.encoder_cache);
        self.queues.entry(sequence.tenant).or_default().waiting.insert(sequence.key);
        self.sequences.insert(sequence.key.id, sequence);
    }

    /// Returns the cache, for its log of events.
    pub(super) fn cache(&mut self) -> &mut Cache {
        &mut self.cache
    }

    /// Sets the limits of a tenant that has sequences. The limits are dropped with its last sequence.
    pub fn set_limits(&mut self, tenant: TenantId, limits: TenantLimits) {
        self.queues.entry(tenant).and_modify(|queue| queue.limits = limits);
    }

    /// Ends a sequence, finished or not. Its full pages stay in the prefix cache. Returns false if it had ended before.
    pub fn remove(&mut self, id: SequenceId) -> bool {
        if !self.sequences.contains_key(&id) {
            return false;
        }
        self.dequeue(id);
        let mut sequence = self.sequences.remove(&id).expect("the sequence exists");
        sequence.images.release(&mut self.encoder_cache);
        self.cache.remove(id);
        true
    }

    /// Keeps a sequence out of all steps until it is released. The sequence gives up its pages, so it must not be in an
    /// in-flight step.
    pub fn hold(&mut self, id: SequenceId) {
        if self.sequences[&id].is_running() {
            self.preempt(id);
        }
        self.dequeue(id);
        self.held.entry(self.sequences[&id].tenant).or_default().insert(id);
    }

    /// Puts a held sequence back among the waiting ones, in its old place.
    pub fn release(&mut self, id: SequenceId) {
        self.dequeue(id);
        let sequence = &self.sequences[&id];
        self.queues.entry(sequence.tenant).or_default().waiting.insert(sequence.key);
    }

    /// Takes a sequence out of whichever set has it: running, waiting or held.
    fn dequeue(&mut self, id: SequenceId) {
        let Sequence { tenant, key, .. } = &self.sequences[&id];
        if let Some(queue) = self.queues.get_mut(tenant) {
            queue.running.remove(key);
            queue.waiting.remove(key);
            if queue.is_empty() {
                self.queues.remove(tenant);
            }
        }
        if let Some(held) = self.held.get_mut(tenant) {
            held.remove(&id);
            if held.is_empty() {
                self.held.remove(tenant);
            }
        }
    }

    /// Records that the sequence's oldest in-flight step has finished. `emitted` has the accepted draft tokens,
    /// followed by one sampled token that the model has not run yet.
    pub fn advance(&mut self, id: SequenceId, emitted: &[u32]) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.advance(emitted, &mut self.cache);
        }
    }

    /// Counts the rows that verified the sequence's drafts against its tenant, like any other rows.
    pub fn charge_drafts(&mut self, id: SequenceId, rows: usize) {
        if let Some(queue) = self.sequences.get(&id).and_then(|sequence| self.queues.get_mut(&sequence.tenant)) {
            queue.service += rows as f64 / queue.limits.weight;
        }
    }

    pub fn charge_step(&mut self, cost: &StepCost) {
        self.time_shares.charge_step(cost, &self.queues);
    }

    /// Counts time that was spent for a tenant outside the steps against the tenant's share of step time.
    pub fn charge_time(&mut self, tenant: TenantId, time: Duration) {
        if let Some(queue) = self.queues.get(&tenant) {
            self.time_shares.charge(tenant, queue.limits.weight, time);
        }
    }

    /// Empties the prefix cache and the encoder cache. Call it only between steps. With `restarts`, every running sequence is also preempted,
    /// and so is computed again.
    pub fn reset_cache(&mut self, restarts: bool) {
        self.encoder_cache.clear();
        if restarts {
            let running: Vec<_> = self.queues.values().flat_map(|queue| &queue.running).map(|key| key.id).collect();
            for id in running {
                self.preempt(id);
            }
            for sequence in self.sequences.values_mut() {
                sequence.restart_scoring();
                sequence.images.hold(sequence.tenant, &mut self.encoder_cache);
            }
        }
        self.cache.forget_prefixes();
    }

    /// Frees the cached pages and the time share of a tenant that has no sequences.
    pub fn forget_tenant(&mut self, tenant: TenantId) {
        self.cache.forget_tenant(tenant);
        self.encoder_cache.forget_tenant(tenant);
        self.time_shares.forget(tenant);
    }

    pub fn load(&self) -> Load {
        let running = self.queues.values().map(|queue| queue.running.len()).sum();
        Load { running, waiting: self.sequences.len() - running, pages_in_use: self.cache.pool().in_use() }
    }

    pub fn load_of(&self, tenant: TenantId) -> Load {
        let queue = self.queues.get(&tenant);
        let held = self.held.get(&tenant).map_or(0, HashSet::len);
        Load {
            running: queue.map_or(0, |queue| queue.running.len()),
            waiting: queue.map_or(0, |queue| queue.waiting.len()) + held,
            pages_in_use: self.cache.pool().held_by(tenant),
        }
    }

    /// Schedules a step while none is in flight, or returns `None` if there is nothing to do.
    pub fn plan(&mut self) -> Option<Plan> {
        let running = self.queues.values().flat_map(|queue| &queue.running);
        let outgrown: Vec<_> = running.map(|key| key.id).filter(|id| self.sequences[id].needs_other_rope()).collect();
        for id in outgrown {
            self.preempt(id);
        }
        let preempted_tenants = self.secure_pages();
        Planner::new(self, &preempted_tenants, false).plan()
    }

    /// Schedules the next step while one is in flight (async scheduling). Once the in-flight step's results are known,
    /// each sequence must be corrected with [`ScheduledSequence::follow`], or left out if it has ended.
    ///
    /// Returns `None` if there is nothing to do, or if waiting for the in-flight step would give a better plan. This
    /// method never preempts. It skips a sequence that could start only through preemption, and the following plan then
    /// waits until no step is in flight.
    pub fn plan_ahead(&mut self) -> Option<Plan> {
        let Self { queues, sequences, cache, may_schedule_async, .. } = self;
        let is_ready = |queue: &TenantQueue| {
            queue.running.iter().map(|key| &sequences[&key.id]).all(|sequence| {
                // A running sequence may skip this step, with two exceptions. If it is about to finish, a waiting
                // sequence may need its place. If it is about to switch LongRoPE factors, it can do so only between
                // steps.
                let may_sit_out = queue.waiting.is_empty() && !sequence.may_change_rope();
                (may_sit_out || sequence.wanted_rows() > 0) && sequence.reserve_known_tokens(cache)
            })
        };
        if *may_schedule_async && queues.values().all(is_ready) { Planner::new(self, &[], true).plan() } else { None }
    }
}
