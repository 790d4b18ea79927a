//! Decides which rows go into each step. Events in, a plan out: no tensors, clock, channels or metrics.
//!
//! There is no prefill or decode phase. Under one token budget, each sequence's count of computed positions chases its
//! known tokens, which covers chunked prompts, cache hits, drafts and recomputation after preemption.

mod pages;
mod sequence;
#[cfg(test)]
mod simulation;

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;

pub use pages::CacheScope;
use pages::{PageDigest, PagePool};
use sequence::Sequence;

use crate::tensor::{PAGE_TOKENS, PageId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(pub u64);

#[derive(Clone, Copy, Debug)]
pub struct SchedulerConfig {
    pub pages: usize,
    /// Rows in one step, drafts included.
    pub token_budget: usize,
    pub max_draft_tokens: usize,
    pub prefix_cache: bool,
}

pub struct NewSequence {
    pub id: SequenceId,
    /// Not empty.
    pub prompt: Vec<u32>,
    /// The prompt and all that may follow it must fit the cache.
    pub max_tokens: usize,
    pub scope: CacheScope,
    /// Each prompt token after the first is to get its logprobs.
    pub scores_prompt: bool,
}

/// One sequence's part in a step.
#[derive(Debug)]
pub struct Work {
    pub id: SequenceId,
    /// The known tokens to feed.
    pub positions: Range<usize>,
    /// Prompt positions whose rows score the token after them, whether they are fed now or were cached.
    pub scoring: Range<usize>,
    /// `positions` reach the end of the sequence, so the last one's row decides a token.
    pub decides: bool,
    /// How many drafts may follow: `pages` has room for them, and so has the reply.
    pub draft_room: usize,
    pub pages: Vec<PageId>,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub work: Vec<Work>,
    /// What the known tokens leave of the budget, for all drafts together.
    pub draft_budget: usize,
    /// Sequences that run for the first time, with the number of prompt tokens found in the cache.
    pub started: Vec<(SequenceId, usize)>,
    pub preempted: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    pub pages_in_use: usize,
}

/// Call [`Self::plan`], run the step, [`Self::advance`] each sequence in it that didn't fail, and [`Self::remove`]
/// those that ended. Sequences may be added and removed while a step runs; the next plan must wait for it.
pub struct Scheduler {
    config: SchedulerConfig,
    pool: PagePool,
    sequences: HashMap<SequenceId, Sequence>,
    /// Oldest first.
    running: Vec<SequenceId>,
    waiting: VecDeque<SequenceId>,
}

impl Scheduler {
    pub fn new(config: SchedulerConfig) -> Self {
        let pool = PagePool::new(config.pages);
        Self { config, pool, sequences: HashMap::new(), running: Vec::new(), waiting: VecDeque::new() }
    }

    pub fn add(&mut self, new: NewSequence) {
        assert!(!new.prompt.is_empty() && new.prompt.len() + new.max_tokens <= self.config.pages * PAGE_TOKENS);
        self.waiting.push_back(new.id);
        self.sequences.insert(new.id, Sequence::new(new, self.config.prefix_cache));
    }

    /// Ends a sequence, finished or not. Its full pages stay in the prefix cache.
    pub fn remove(&mut self, id: SequenceId) {
        let Some(mut sequence) = self.sequences.remove(&id) else { return };
        if sequence.is_running() {
            self.running.retain(|&other| other != id);
        } else {
            self.waiting.retain(|&other| other != id);
        }
        sequence.release(&mut self.pool);
    }

    /// The sequence's planned work is done and gave `emitted`: kept drafts, then one token that has no row yet.
    pub fn advance(&mut self, id: SequenceId, emitted: &[u32]) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.advance(emitted, &mut self.pool);
        }
    }

    pub fn load(&self) -> Load {
        Load { running: self.running.len(), waiting: self.waiting.len(), pages_in_use: self.pool.in_use() }
    }

    /// None if there is nothing to do.
    pub fn plan(&mut self) -> Option<Plan> {
        let mut plan =
            Plan { preempted: self.secure_pages(), draft_budget: self.config.token_budget, ..Plan::default() };
        let mut filling = HashSet::new();
        for index in 0..self.running.len() {
            self.schedule(self.running[index], &mut plan, &mut filling);
        }
        if plan.preempted == 0 {
            self.admit(&mut plan, &mut filling);
        }
        for work in &mut plan.work {
            let sequence = self.sequences.get_mut(&work.id).expect("planned sequences exist");
            if work.decides {
                work.draft_room =
                    sequence.reserve_drafts(self.config.max_draft_tokens.min(plan.draft_budget), &mut self.pool);
            }
            work.pages.extend(sequence.pages());
        }
        (!plan.work.is_empty()).then_some(plan)
    }

    /// Gives each running sequence pages for its known tokens, oldest first, at the expense of the youngest.
    fn secure_pages(&mut self) -> usize {
        let (mut secured, mut preempted) = (0, 0);
        while let Some(id) = self.running.get(secured) {
            if self.sequences.get_mut(id).expect("running sequences exist").cover_known_tokens(&mut self.pool) {
                secured += 1;
            } else if let Some(youngest) = self.running.pop() {
                self.sequences.get_mut(&youngest).expect("running sequences exist").release(&mut self.pool);
                self.waiting.push_front(youngest);
                preempted += 1;
            }
        }
        preempted
    }

    /// Starts waiting sequences in order, while there are rows and pages for them.
    fn admit(&mut self, plan: &mut Plan, filling: &mut HashSet<PageDigest>) {
        let mut index = 0;
        while let Some(&id) = self.waiting.get(index).filter(|_| plan.draft_budget > 0) {
            let sequence = self.sequences.get_mut(&id).expect("waiting sequences exist");
            let cached = sequence.cached_prefix(&self.pool);
            // This very step computes its next page for someone else: a step later, it is a cache hit.
            if sequence.reusable_digests().get(cached.len()).is_some_and(|next| filling.contains(next)) {
                index += 1;
                continue;
            }
            let (first_run, cached_tokens) = (!sequence.has_run(), cached.len() * PAGE_TOKENS);
            if !sequence.start(cached, &mut self.pool) {
                break;
            }
            if first_run {
                plan.started.push((id, cached_tokens));
            }
            self.waiting.remove(index);
            self.running.push(id);
            self.schedule(id, plan, filling);
        }
    }

    /// Adds as many of a running sequence's uncomputed tokens as the budget allows.
    fn schedule(&mut self, id: SequenceId, plan: &mut Plan, filling: &mut HashSet<PageDigest>) {
        if plan.draft_budget == 0 {
            return;
        }
        let sequence = self.sequences.get_mut(&id).expect("running sequences exist");
        let work = sequence.take_work(id, &mut plan.draft_budget);
        filling.extend(sequence.digests_completed_by(&work.positions));
        plan.work.push(work);
    }
}
