//! Allocates one step's rows. The next rows always go to the tenant with the least service so far, and within that
//! tenant to its first sequence.

use std::ops::Bound;

use super::queue::{QueueKey, TenantQueue};
use super::{Plan, Scheduler, Work};
use crate::engine::ids::{SequenceId, TenantId};

/// While several tenants have sequences, each gets at most this many rows at a time.
const QUANTUM_ROWS: usize = 4;
/// Bounds the cost of a plan when thousands of choices wait for one prompt's pages.
const MAX_SKIPPED_SEQUENCES: usize = 64;

/// The rows that one sequence has been given in this plan, and the rows that it wants.
struct Grant {
    id: SequenceId,
    rows: usize,
    wanted: usize,
}

/// A tenant's part in the plan.
#[derive(Default)]
struct TenantPlan {
    tenant: TenantId,
    /// The running sequences that have no grant yet. The next to be served is at the end.
    unserved: Vec<QueueKey>,
    grants: Vec<Grant>,
    /// The waiting sequences that were skipped because another sequence is computing their next page.
    skipped: Vec<QueueKey>,
    admits: bool,
    lacks_pages: bool,
    /// True once the tenant can use no more rows in this step.
    is_full: bool,
}

pub struct Planner<'a> {
    scheduler: &'a mut Scheduler,
    tenants: Vec<TenantPlan>,
    budget: usize,
    plan: Plan,
}

impl<'a> Planner<'a> {
    pub fn new(scheduler: &'a mut Scheduler) -> Self {
        let preempted_tenants = scheduler.secure_pages();
        scheduler.cache.begin_plan();
        let Scheduler { queues, sequences, config, .. } = &*scheduler;
        // A tenant that lacks pages is overdue once others have had as many rows as its first sequence needs. The
        // others then start no new sequence until that one fits.
        let is_overdue = |queue: &TenantQueue| {
            queue.waiting.first().is_some_and(|first| queue.passed_over >= sequences[&first.id].known_tokens())
        };
        let overdue = queues.iter().filter(|(_, queue)| is_overdue(queue)).max_by_key(|(_, queue)| queue.passed_over);
        let tenant_plan = |(&tenant, queue): (&TenantId, &TenantQueue)| {
            let mut unserved: Vec<_> = queue.running.iter().copied().collect();
            unserved.sort_by_cached_key(|key| std::cmp::Reverse(sequences[&key.id].service_order()));
            let admits = !preempted_tenants.contains(&tenant) && overdue.is_none_or(|(&first, _)| first == tenant);
            TenantPlan { tenant, unserved, admits, ..TenantPlan::default() }
        };
        let tenants: Vec<_> = queues.iter().map(tenant_plan).collect();
        let decodes =
            tenants.iter().flat_map(|tenant| &tenant.unserved).any(|key| sequences[&key.id].wanted_rows() == 1);
        let short = config.shared_token_budget.min(config.token_budget);
        let budget = if tenants.len() > 1 && decodes { short } else { config.token_budget };
        Self { scheduler, tenants, budget, plan: Plan { preempted: preempted_tenants.len(), ..Plan::default() } }
    }

    pub fn plan(mut self) -> Plan {
        let quantum = if self.tenants.len() > 1 { QUANTUM_ROWS } else { self.budget };
        while let Some(index) = self.least_served().filter(|_| self.budget > 0) {
            if self.tenants[index].grants.last().is_none_or(|grant| grant.rows == grant.wanted)
                && !self.grant_next(index)
            {
                self.tenants[index].is_full = true;
                continue;
            }
            let grant = self.tenants[index].grants.last_mut().expect("there is an open grant");
            let rows = quantum.min(grant.wanted - grant.rows).min(self.budget);
            grant.rows += rows;
            self.budget -= rows;
            let queue = self.queue(index);
            queue.service += rows as f64 / queue.limits.weight;
        }
        self.plan.draft_allowances = self.allot_draft_rows();
        self.level_service_counters();
        self.into_work()
    }

    fn queue(&mut self, index: usize) -> &mut TenantQueue {
        self.scheduler.queues.get_mut(&self.tenants[index].tenant).expect("a planned tenant has a queue")
    }

    fn service(&self, index: usize) -> f64 {
        self.scheduler.queues[&self.tenants[index].tenant].service
    }

    /// Returns the least served tenant that can still use rows. A tie goes to the one with fewer sequences, so that a
    /// light tenant never waits behind a flood.
    fn least_served(&self) -> Option<usize> {
        let unfilled = self.tenants.iter().zip(self.scheduler.queues.values()).enumerate();
        let keys = unfilled
            .filter(|(_, (tenant, _))| !tenant.is_full)
            .map(|(index, (_, queue))| (queue.service, queue.running.len() + queue.waiting.len(), index));
        keys.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1))).map(|(.., index)| index)
    }

    /// Opens a grant for the tenant's next sequence, if it has one that can run.
    fn grant_next(&mut self, index: usize) -> bool {
        let sequences = &self.scheduler.sequences;
        let unserved = &mut self.tenants[index].unserved;
        while unserved.pop_if(|key| !sequences[&key.id].is_running()).is_some() {}
        let to_beat = unserved.last().map(|key| key.priority);
        let Some(QueueKey { id, .. }) = self.admit(index, to_beat).or_else(|| self.tenants[index].unserved.pop())
        else {
            return false;
        };
        let sequence = &self.scheduler.sequences[&id];
        if sequence.wanted_rows() > 1 {
            self.budget = self.budget.min(self.scheduler.config.budget_at(sequence.computed()));
        }
        self.scheduler.cache.expect(id);
        self.tenants[index].grants.push(Grant { id, rows: 0, wanted: sequence.wanted_rows() });
        true
    }

    /// Starts the tenant's first waiting sequence, if its priority comes before `to_beat` and there are pages for it.
    fn admit(&mut self, index: usize, to_beat: Option<i64>) -> Option<QueueKey> {
        while self.tenants[index].admits && self.tenants[index].skipped.len() < MAX_SKIPPED_SEQUENCES {
            let after = self.tenants[index].skipped.last().copied().map_or(Bound::Unbounded, Bound::Excluded);
            let queue = self.queue(index);
            let key = *queue.waiting.range((after, Bound::Unbounded)).next()?;
            if queue.running.len() >= queue.limits.max_running || to_beat.is_some_and(|other| other <= key.priority) {
                return None;
            }
            let Scheduler { sequences, cache, .. } = &mut *self.scheduler;
            let resumable = sequences.get_mut(&key.id).expect("waiting sequences exist").resumable(cache);
            // If the sequence waits one step, more of its prefix is a cache hit.
            if resumable.grows_this_step {
                self.tenants[index].skipped.push(key);
                continue;
            }
            let needed = cache.pages_to_resume(key.id, &resumable, sequences[&key.id].known_tokens());
            if !self.make_room(index, needed) {
                (self.tenants[index].admits, self.tenants[index].lacks_pages) = (false, true);
                return None;
            }
            let sequence = self.scheduler.sequences.get_mut(&key.id).expect("waiting sequences exist");
            if !sequence.has_run() {
                self.plan.started.push((key.id, resumable.tokens));
            }
            sequence.start(&resumable, &mut self.scheduler.cache);
            let queue = self.queue(index);
            queue.waiting.remove(&key);
            queue.running.insert(key);
            queue.passed_over = 0;
            return Some(key);
        }
        None
    }

    fn make_room(&mut self, index: usize, needed: usize) -> bool {
        if needed <= self.scheduler.cache.pool().available() {
            return true;
        }
        let Some(victims) = self.scheduler.victims_for(self.tenants[index].tenant, needed) else { return false };
        self.plan.preempted += victims.len();
        for id in victims {
            let tenant = self.scheduler.preempt(id);
            let victim = self.tenants.iter().position(|plan| plan.tenant == tenant).expect("every tenant has a plan");
            let returned: usize =
                self.tenants[victim].grants.extract_if(.., |grant| grant.id == id).map(|grant| grant.rows).sum();
            self.tenants[victim].admits = false;
            self.budget += returned;
            let queue = self.queue(victim);
            queue.service -= returned as f64 / queue.limits.weight;
        }
        true
    }

    /// Divides the rest of the budget, least served first, into draft allowances for the tenants whose sequences decide
    /// a token. Only the rows that get used are charged, after the step.
    fn allot_draft_rows(&self) -> Vec<usize> {
        let deciding = |tenant: &TenantPlan| tenant.grants.iter().filter(|grant| grant.rows == grant.wanted).count();
        let most: Vec<_> =
            self.tenants.iter().map(|tenant| deciding(tenant) * self.scheduler.config.max_draft_tokens).collect();
        if let [most] = most[..] {
            return vec![most.min(self.budget)];
        }
        let queues: Vec<_> = self.scheduler.queues.values().collect();
        let mut allotted = vec![0; queues.len()];
        for _ in 0..self.budget {
            let service = |index: usize| queues[index].service + allotted[index] as f64 / queues[index].limits.weight;
            let unfilled = (0..queues.len()).filter(|&index| allotted[index] < most[index]);
            let Some(index) = unfilled.min_by(|&a, &b| service(a).total_cmp(&service(b))) else { break };
            allotted[index] += 1;
        }
        allotted
    }

    /// Raises the service counter of a tenant that couldn't use more rows to that of the tenants that could, so that
    /// the rows that it left aren't owed to it later.
    fn level_service_counters(&mut self) {
        let highest = || (0..self.tenants.len()).map(|index| self.service(index)).fold(0.0, f64::max);
        let level = self.least_served().map_or_else(highest, |index| self.service(index));
        let allotted: usize = self.tenants.iter().flat_map(|tenant| &tenant.grants).map(|grant| grant.rows).sum();
        for (tenant, queue) in self.tenants.iter().zip(self.scheduler.queues.values_mut()) {
            // Counters are kept relative to the level, which is where a newcomer starts.
            queue.service = (queue.service - level).max(0.0);
            if tenant.lacks_pages && queue.running.is_empty() {
                queue.passed_over += allotted;
            }
        }
    }

    fn into_work(self) -> Plan {
        let Self { scheduler: Scheduler { sequences, cache, config, steps, .. }, tenants, mut plan, .. } = self;
        *steps += 1;
        for (allowance, tenant) in tenants.into_iter().enumerate() {
            for Grant { id, rows, .. } in tenant.grants {
                let sequence = sequences.get_mut(&id).expect("planned sequences exist");
                let mut work = Work { allowance, ..sequence.take_work(rows, *steps) };
                if work.decides {
                    let wanted = config.max_draft_tokens.min(plan.draft_allowances[allowance]);
                    work.draft_room = sequence.reserve_drafts(wanted, cache);
                }
                work.placement = cache.placement(id).clone();
                plan.work.push(work);
            }
        }
        plan
    }
}
