//! Divides one step's token budget among sequences. The next rows always go to the tenant with the lowest
//! `TenantQueue::service`, and within that tenant to its first sequence.

use std::ops::Bound;

use super::queue::{QueueKey, TenantQueue};
use super::{Plan, ScheduledSequence, Scheduler};
use crate::engine::ids::{SequenceId, TenantId};

/// While several tenants have sequences, each gets at most this many rows at a time.
const QUANTUM_ROWS: usize = 4;
/// Bounds the cost of a plan when thousands of choices wait for one prompt's pages.
const MAX_SKIPPED_SEQUENCES: usize = 64;
/// When a wait is measured in rows, each step adds this many to its own, since even a one-row step reads all the
/// weights.
const STEP_ROWS: usize = 8;
/// A tenant that waited for pages is protected from losing them all for as many rows as it waited, up to this limit,
/// plus the rows that it must recompute. The limit bounds how long others wait, and the extra rows ensure that the
/// tenant makes progress each time it runs.
const LONGEST_TURN_ROWS: usize = 256;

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
    is_overdue: bool,
    lacks_pages: bool,
    /// The most rows that the tenant's time share allows in this step.
    row_limit: usize,
    granted_rows: usize,
    /// True once the tenant can use no more rows in this step.
    is_full: bool,
}

pub struct Planner<'a> {
    scheduler: &'a mut Scheduler,
    tenants: Vec<TenantPlan>,
    budget: usize,
    /// True if the previous step is still in flight.
    is_async: bool,
    plan: Plan,
}

impl<'a> Planner<'a> {
    /// Every running sequence must have the pages for its known tokens.
    pub fn new(scheduler: &'a mut Scheduler, preempted_tenants: &[TenantId], is_async: bool) -> Self {
        scheduler.may_schedule_async = true;
        scheduler.cache.begin_plan();
        if is_async {
            for key in scheduler.queues.values().flat_map(|queue| &queue.running) {
                if scheduler.sequences[&key.id].is_in_flight() {
                    scheduler.cache.expect(key.id);
                }
            }
        }
        let Scheduler { queues, sequences, config, time_shares, .. } = &*scheduler;
        // A tenant that lacks pages is overdue once others have had as many rows as its first sequence needs. The
        // others then start no new sequence until that one fits.
        let is_overdue = |queue: &TenantQueue| {
            queue.waiting.first().is_some_and(|first| queue.passed_over >= sequences[&first.id].known_tokens())
        };
        let overdue = queues.iter().filter(|(_, queue)| is_overdue(queue)).max_by_key(|(_, queue)| queue.passed_over);
        let tenant_plan = |((&tenant, queue), row_limit): ((&TenantId, &TenantQueue), usize)| {
            let mut unserved: Vec<_> =
                queue.running.iter().copied().filter(|key| sequences[&key.id].wanted_rows() > 0).collect();
            unserved.sort_by_cached_key(|key| std::cmp::Reverse(sequences[&key.id].service_order()));
            let admits = !preempted_tenants.contains(&tenant) && overdue.is_none_or(|(&first, _)| first == tenant);
            let is_overdue = overdue.is_some_and(|(&first, _)| first == tenant);
            TenantPlan {
                tenant,
                unserved,
                admits,
                is_overdue,
                row_limit,
                is_full: row_limit == 0,
                ..TenantPlan::default()
            }
        };
        let tenants: Vec<_> = queues.iter().zip(time_shares.row_limits(queues)).map(tenant_plan).collect();
        let decodes =
            tenants.iter().flat_map(|tenant| &tenant.unserved).any(|key| sequences[&key.id].wanted_rows() == 1);
        let shared_budget = config.shared_token_budget.min(config.token_budget);
        let budget = if tenants.len() > 1 && decodes { shared_budget } else { config.token_budget };
        let plan = Plan { preempted: preempted_tenants.len(), ..Plan::default() };
        Self { scheduler, tenants, budget, is_async, plan }
    }

    pub fn plan(mut self) -> Option<Plan> {
        let quantum = if self.tenants.len() > 1 { QUANTUM_ROWS } else { self.budget };
        while let Some(index) = self.least_served().filter(|_| self.budget > 0) {
            let needs_grant = self.tenants[index].grants.last().is_none_or(|grant| grant.rows == grant.wanted);
            if needs_grant && !self.grant_next(index) {
                self.tenants[index].is_full = true;
                continue;
            }
            let TenantPlan { grants, row_limit, granted_rows, is_full, .. } = &mut self.tenants[index];
            let grant = grants.last_mut().expect("there is an open grant");
            let rows = quantum.min(grant.wanted - grant.rows).min(self.budget).min(*row_limit - *granted_rows);
            grant.rows += rows;
            *granted_rows += rows;
            *is_full = granted_rows == row_limit;
            self.budget -= rows;
            let queue = self.queue(index);
            queue.service += rows as f64 / queue.limits.weight;
        }
        self.plan.draft_allowances = self.allot_draft_rows();
        self.level_service_counters();
        let plan = self.into_scheduled();
        if plan.work.is_empty() { None } else { Some(plan) }
    }

    fn queue(&mut self, index: usize) -> &mut TenantQueue {
        self.scheduler.queues.get_mut(&self.tenants[index].tenant).expect("a planned tenant has a queue")
    }

    fn service(&self, index: usize) -> f64 {
        self.scheduler.queues[&self.tenants[index].tenant].service
    }

    /// Returns the least served tenant that can still use rows. A tie goes to the one with fewer sequences, so that a
    /// tenant with few requests never waits behind one with many.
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
        // Drop the sequences that this plan has preempted.
        while unserved.pop_if(|key| !sequences[&key.id].is_running()).is_some() {}
        let to_beat = unserved.last().map(|key| key.priority);
        let next = self.admit(index, to_beat).or_else(|| self.tenants[index].unserved.pop());
        let Some(QueueKey { id, .. }) = next else { return false };
        let sequence = &self.scheduler.sequences[&id];
        if sequence.wanted_rows() > 1 {
            self.budget = self.budget.min(self.scheduler.config.budget_at(sequence.unplanned().start));
        }
        self.scheduler.cache.expect(id);
        self.tenants[index].grants.push(Grant {
            id,
            rows: 0,
            wanted: sequence.wanted_rows().min(self.scheduler.cache.step_rows()),
        });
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
                self.tenants[index].admits = false;
                self.tenants[index].lacks_pages = true;
                return None;
            }
            let sequence = self.scheduler.sequences.get_mut(&key.id).expect("waiting sequences exist");
            if !sequence.has_run() {
                self.plan.started.push((key.id, resumable.tokens));
            }
            sequence.start(&resumable, &mut self.scheduler.cache);
            let lost_rows = sequence.lost_rows();
            let queue = self.queue(index);
            queue.waiting.remove(&key);
            queue.running.insert(key);
            if queue.passed_over > 0 {
                let waited_rows = std::mem::take(&mut queue.passed_over);
                queue.protected_rows = lost_rows + waited_rows.min(LONGEST_TURN_ROWS);
            }
            return Some(key);
        }
        None
    }

    fn make_room(&mut self, index: usize, needed: usize) -> bool {
        if needed <= self.scheduler.cache.pool().available() {
            return true;
        }
        let TenantPlan { tenant, is_overdue, .. } = self.tenants[index];
        let displaced = || self.scheduler.displaced_for(tenant, needed).filter(|_| is_overdue);
        let victims = self.scheduler.victims_for(tenant, needed).or_else(displaced);
        if self.is_async {
            // A victim may be in the in-flight step, and pages reserved for drafts are freed only when no step is in
            // flight. If either would make room, the next plan waits for the step to end.
            let available = || self.scheduler.cache.pool().available() + self.scheduler.draft_pages();
            self.scheduler.may_schedule_async &= victims.is_none() && needed > available();
            return false;
        }
        let Some(victims) = victims else { return false };
        for id in victims {
            if needed <= self.scheduler.cache.pool().available() {
                break;
            }
            self.plan.preempted += 1;
            let tenant = self.scheduler.preempt(id);
            let victim = self.tenants.iter().position(|plan| plan.tenant == tenant).expect("every tenant has a plan");
            let returned: usize =
                self.tenants[victim].grants.extract_if(.., |grant| grant.id == id).map(|grant| grant.rows).sum();
            self.tenants[victim].admits = false;
            self.tenants[victim].granted_rows -= returned;
            self.budget += returned;
            let queue = self.queue(victim);
            queue.service -= returned as f64 / queue.limits.weight;
        }
        true
    }

    /// Divides the rest of the budget into draft allowances for the tenants whose sequences sample a token, starting
    /// with the least served. Only the rows that are used are charged, after the step.
    fn allot_draft_rows(&self) -> Vec<usize> {
        let samples = |grant: &&Grant| grant.rows == grant.wanted && self.scheduler.sequences[&grant.id].can_sample();
        let sampling = |tenant: &TenantPlan| tenant.grants.iter().filter(samples).count();
        let most = |tenant: &TenantPlan| {
            (sampling(tenant) * self.scheduler.config.max_draft_tokens).min(tenant.row_limit - tenant.granted_rows)
        };
        let most: Vec<_> = self.tenants.iter().map(most).collect();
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
    /// unused rows earn no credit for later steps.
    fn level_service_counters(&mut self) {
        let highest = || (0..self.tenants.len()).map(|index| self.service(index)).fold(0.0, f64::max);
        let level = self.least_served().map_or_else(highest, |index| self.service(index));
        let allotted: usize = self.tenants.iter().map(|tenant| tenant.granted_rows).sum();
        for (tenant, queue) in self.tenants.iter().zip(self.scheduler.queues.values_mut()) {
            // Counters are stored relative to `level`, so a new tenant starts at that level with a counter of zero.
            queue.service = (queue.service - level).max(0.0);
            if tenant.lacks_pages && queue.running.is_empty() {
                queue.passed_over += allotted + STEP_ROWS;
            }
            // Prefill steps don't add `STEP_ROWS`, so that the protection lasts until the lost rows are recomputed.
            let decodes = tenant.grants.iter().any(|grant| grant.wanted == 1);
            let step_rows = if decodes { STEP_ROWS } else { 0 };
            queue.protected_rows = queue.protected_rows.saturating_sub(tenant.granted_rows + step_rows);
        }
    }

    fn into_scheduled(self) -> Plan {
        let Self { scheduler, tenants, is_async, mut plan, .. } = self;
        let Scheduler { sequences, cache, config, time_shares, steps, may_schedule_async, .. } = scheduler;
        *steps += 1;
        let rows: usize = tenants.iter().map(|tenant| tenant.granted_rows).sum();
        for (allowance, tenant) in tenants.into_iter().enumerate() {
            time_shares.plan_rows(tenant.tenant, tenant.granted_rows, is_async);
            let max_drafts = config.max_draft_tokens.min(plan.draft_allowances[allowance]);
            for Grant { id, rows, .. } in tenant.grants {
                let sequence = sequences.get_mut(&id).expect("planned sequences exist");
                let scheduled = sequence.take_scheduled(rows, max_drafts, *steps, cache);
                plan.work.push(ScheduledSequence { allowance, ..scheduled });
            }
        }
        // Async scheduling saves little next to a step with many prompt rows. After such a step is scheduled, the next
        // plan waits for it to end, and so includes the requests that arrive meanwhile.
        *may_schedule_async &= rows - plan.work.len() <= config.shared_token_budget;
        plan
    }
}
