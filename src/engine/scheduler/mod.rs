//! Decides which rows go into each step. A row is one token position that the model runs. The scheduler takes events
//! and returns plans, and uses no tensors, clock, channels or metrics.
//!
//! There is no prefill or decode phase. Under one token budget, each sequence's count of computed positions chases its
//! known tokens, which covers chunked prompts, cache hits, drafts and recomputation after preemption.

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
use std::time::Duration;

use planner::Planner;
pub use queue::TenantLimits;
use queue::TenantQueue;
use sequence::Sequence;
pub use time_share::StepCost;
use time_share::TimeShares;

use super::cache::{Cache, CacheScope};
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
    /// A sequence that is longer than this has LongRoPE's long factors. It is `usize::MAX` for a model without them.
    pub short_rope_tokens: usize,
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
    /// The prompt and all that may follow it must fit the cache.
    pub max_tokens: usize,
    pub scope: CacheScope,
    /// Each prompt token after the first is to get its logprobs.
    pub scores_prompt: bool,
}

/// One sequence's part in a step.
#[derive(Debug)]
pub struct ScheduledSequence {
    pub id: SequenceId,
    /// The positions of the known tokens that this step feeds to the model.
    pub positions: Range<usize>,
    /// Prompt positions whose rows score the token after them, whether they are fed now or were cached.
    pub scoring: Range<usize>,
    /// True if `positions` reach the end of the sequence, so that the last one's row decides a token.
    pub samples: bool,
    /// This many draft tokens may follow: `page_table` has room for them, and so has the reply.
    pub draft_room: usize,
    /// The index in [`Plan::draft_allowances`] of the allowance that pays for this sequence's drafts.
    pub allowance: usize,
    pub page_table: PageTable,
}

impl ScheduledSequence {
    /// Fits work that was planned ahead to what the step before it decided. The sequence now has `known` tokens, and at
    /// most `remaining` may follow.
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
    /// Each tenant's allowance of rows for all its drafts, out of what the known tokens leave of the budget.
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

/// Call [`Self::plan`], run the step, [`Self::charge_step`], [`Self::advance`] each sequence in it that didn't fail,
/// and [`Self::remove`] those that ended. While a step runs, sequences may be added and removed, and
/// [`Self::plan_ahead`] may plan one more.
///
/// Steps run in the order of their plans. So a removed sequence's pages can go into a new plan at once, even if an older
/// one still has them.
pub struct Scheduler {
    config: SchedulerConfig,
    cache: Cache,
    sequences: HashMap<SequenceId, Sequence>,
    queues: BTreeMap<TenantId, TenantQueue>,
    /// Each tenant's held sequences. They are in no queue, so they have no bearing on other tenants' rows or pages.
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
        self.cache.add(new.id, new.tenant, new.scope, new.prompt.clone());
        let sequence = Sequence::new(new, self.config.short_rope_tokens);
        self.queues.entry(sequence.tenant).or_default().waiting.insert(sequence.key);
        self.sequences.insert(sequence.key.id, sequence);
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
        self.sequences.remove(&id);
        self.cache.remove(id);
        true
    }

    /// Keeps a sequence out of all steps until it is released. It gives up its pages, so it must not be in a step that is
    /// under way.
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

    /// Records that the sequence's planned work is done. `emitted` has its accepted draft tokens, and then one token
    /// that has no row yet.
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

    /// Counts time that was spent for a tenant outside the steps against its share of them.
    pub fn charge_time(&mut self, tenant: TenantId, time: Duration) {
        if let Some(queue) = self.queues.get(&tenant) {
            self.time_shares.charge(tenant, queue.limits.weight, time);
        }
    }

    /// Empties the prefix cache, between two steps. With `restarts`, every sequence also loses what it has computed.
    pub fn reset_cache(&mut self, restarts: bool) {
        if restarts {
            let running: Vec<_> = self.queues.values().flat_map(|queue| &queue.running).map(|key| key.id).collect();
            running.into_iter().for_each(|id| _ = self.preempt(id));
            self.sequences.values_mut().for_each(Sequence::restart_scoring);
        }
        self.cache.forget_prefixes();
    }

    /// Frees the cached pages and the accounts of a tenant that has no sequences.
    pub fn forget_tenant(&mut self, tenant: TenantId) {
        self.cache.forget_tenant(tenant);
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

    /// Plans a step while none is under way, or returns `None` if there is nothing to do.
    pub fn plan(&mut self) -> Option<Plan> {
        let running = self.queues.values().flat_map(|queue| &queue.running);
        let outgrown: Vec<_> = running.map(|key| key.id).filter(|id| self.sequences[id].needs_other_rope()).collect();
        for id in outgrown {
            self.preempt(id);
        }
        let preempted_tenants = self.secure_pages();
        Planner::new(self, &preempted_tenants, false).plan()
    }

    /// Plans the step after the one that is under way. Each of its works must [`ScheduledSequence::follow`] that one's results, and
    /// is left out if its sequence has ended.
    ///
    /// Returns `None` if there is nothing to do, or if a plan that waits would be better. This one preempts nobody: a
    /// sequence that needs that to start is passed over, and the plan after this waits.
    pub fn plan_ahead(&mut self) -> Option<Plan> {
        let Self { queues, sequences, cache, may_schedule_async, .. } = self;
        let is_ready = |queue: &TenantQueue| {
            queue.running.iter().map(|key| &sequences[&key.id]).all(|sequence| {
                // A waiting sequence may need the place of one that must end in the step under way.
                // One that is about to change its rope can do so only between steps.
                let may_sit_out = queue.waiting.is_empty() && !sequence.may_change_rope();
                (may_sit_out || sequence.wanted_rows() > 0) && sequence.reserve_known_tokens(cache)
            })
        };
        if *may_schedule_async && queues.values().all(is_ready) { Planner::new(self, &[], true).plan() } else { None }
    }
}
