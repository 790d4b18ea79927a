//! Allocates one step's rows. The next rows always go to the tenant with the least service so far, and within that
//! tenant to its first sequence.

use std::ops::Bound;

use super::queue::{QueueKey, TenantQueue};
use super::{Plan, ScheduledSequence, Scheduler};
use crate::engine::ids::{SequenceId, TenantId};

/// While several tenants have sequences, each gets at most this many rows at a time.
const QUANTUM_ROWS: usize = 4;
/// Bounds the cost of a plan when thousands of choices wait for one prompt's pages.
const MAX_SKIPPED_SEQUENCES: usize = 64;
/// Where a wait is counted in rows, a step counts as this many besides its own, since even one row reads the weights.
const STEP_ROWS: usize = 8;
/// A tenant that waited for pages keeps them for as many rows as it waited, up to this many, besides those that it must
/// compute again. Others wait that long, and it still gains with every turn.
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
    /// The most rows that the tenant's share of time pays for in this step.
    row_limit: usize,
    granted_rows: usize,
    /// True once the tenant can use no more rows in this step.
    is_full: bool,
}

pub struct Planner<'a> {
    scheduler: &'a mut Scheduler,
    tenants: Vec<TenantPlan>,
    budget: usize,
    /// The step before this one is still under way.
    is_ahead: bool,
    plan: Plan,
}

impl<'a> Planner<'a> {
    /// Every running sequence must have the pages for its known tokens.
    pub fn new(scheduler: &'a mut Scheduler, preempted_tenants: &[TenantId], is_ahead: bool) -> Self {
        scheduler.may_schedule_async = true;
        scheduler.cache.begin_plan();
        if is_ahead {
            let running = scheduler.queues.values().flat_map(|queue| &queue.running);
            let under_way = running.filter(|key| scheduler.sequences[&key.id].is_under_way());
            under_way.for_each(|key| scheduler.cache.expect(key.id));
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
        let short = config.shared_token_budget.min(config.token_budget);
        let budget = if tenants.len() > 1 && decodes { short } else { config.token_budget };
        let plan = Plan { preempted: preempted_tenants.len(), ..Plan::default() };
        Self { scheduler, tenants, budget, is_ahead, plan }
    }

    pub fn plan(mut self) -> Option<Plan> {
        let quantum = if self.tenants.len() > 1 { QUANTUM_ROWS } else { self.budget };
        while let Some(index) = self.least_served().filter(|_| self.budget > 0) {
            if self.tenants[index].grants.last().is_none_or(|grant| grant.rows == grant.wanted)
                && !self.grant_next(index)
            {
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
        Some(self.into_scheduled()).filter(|plan| !plan.work.is_empty())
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
                (self.tenants[index].admits, self.tenants[index].lacks_pages) = (false, true);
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
                queue.protected_rows = lost_rows + std::mem::take(&mut queue.passed_over).min(LONGEST_TURN_ROWS);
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
        if self.is_ahead {
            // Victims may be in the step under way, and drafts give their pages back only when no step is.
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

    /// Divides the rest of the budget, least served first, into draft allowances for the tenants whose sequences decide
    /// a token. Only the rows that get used are charged, after the step.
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
    /// the rows that it left aren't owed to it later.
    fn level_service_counters(&mut self) {
        let highest = || (0..self.tenants.len()).map(|index| self.service(index)).fold(0.0, f64::max);
        let level = self.least_served().map_or_else(highest, |index| self.service(index));
        let allotted: usize = self.tenants.iter().map(|tenant| tenant.granted_rows).sum();
        for (tenant, queue) in self.tenants.iter().zip(self.scheduler.queues.values_mut()) {
            // Counters are kept relative to the level, which is where a newcomer starts.
            queue.service = (queue.service - level).max(0.0);
            if tenant.lacks_pages && queue.running.is_empty() {
                queue.passed_over += allotted + STEP_ROWS;
            }
            // A prompt's rows count as they are, so that a protected turn surely makes up what was lost.
            let decodes = tenant.grants.iter().any(|grant| grant.wanted == 1);
            queue.protected_rows =
                queue.protected_rows.saturating_sub(tenant.granted_rows + if decodes { STEP_ROWS } else { 0 });
        }
    }

    fn into_scheduled(self) -> Plan {
        let Self { scheduler, tenants, is_ahead, mut plan, .. } = self;
        let Scheduler { sequences, cache, config, time_shares, steps, may_schedule_async, .. } = scheduler;
        *steps += 1;
        let rows: usize = tenants.iter().map(|tenant| tenant.granted_rows).sum();
        for (allowance, tenant) in tenants.into_iter().enumerate() {
            time_shares.plan_rows(tenant.tenant, tenant.granted_rows, is_ahead);
            let max_drafts = config.max_draft_tokens.min(plan.draft_allowances[allowance]);
            for Grant { id, rows, .. } in tenant.grants {
                let sequence = sequences.get_mut(&id).expect("planned sequences exist");
                plan.work
                    .push(ScheduledSequence { allowance, ..sequence.take_scheduled(rows, max_drafts, *steps, cache) });
            }
        }
        // Planning is short beside a step of many prompt rows, so the next plan waits for the requests that come meanwhile.
        *may_schedule_async &= rows - plan.work.len() <= config.shared_token_budget;
        plan
    }
}
