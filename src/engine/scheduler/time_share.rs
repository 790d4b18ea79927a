//! Limits each tenant's rows by the time that they take.
//!
//! Rows differ in cost: a grammar's mask, a late position or a scored prompt can take many times a plain row, and every
//! sequence in the step waits for it. So in each step a tenant may add as much time as the least demanding other
//! tenant uses, for its weight. What it takes beyond that it makes up for by sitting steps out.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::queue::TenantQueue;
use crate::engine::ids::TenantId;

/// A step's base time serves every tenant in it, so one is taken to use this part.
const USED_BASE: f64 = 0.5;

/// Once a second tenant has come, one tenant's rows may fill a step for the longer of these two, since a request that
/// arrives must wait for the step's end. A longer step would gain 6% at most.
const LONGEST_SECONDS: f64 = 0.15;
const LONGEST_BASES: f64 = 16.0;

/// What a step took.
#[derive(Default)]
pub struct StepCost {
    /// The time of a pass with one row.
    pub base: Duration,
    /// The time that each tenant's sequences added to that.
    pub tenants: HashMap<TenantId, Duration>,
}

/// A share outlasts its tenant's sequences, or many short requests would escape it.
#[derive(Default)]
struct Share {
    /// The seconds that the tenant has had beyond the least served one, divided by its weight.
    lead: f64,
    last_seconds: f64,
    seconds_per_row: f64,
    /// The tenant's rows in the step under way, and in the one that is planned ahead.
    planned_rows: [usize; 2],
}

#[derive(Default)]
pub struct TimeShares {
    base_seconds: f64,
    shares: HashMap<TenantId, Share>,
}

type Queues = BTreeMap<TenantId, TenantQueue>;

impl TimeShares {
    pub fn plan_rows(&mut self, tenant: TenantId, rows: usize, is_ahead: bool) {
        self.shares.entry(tenant).or_default().planned_rows[usize::from(is_ahead)] = rows;
    }

    pub fn charge(&mut self, tenant: TenantId, weight: f64, time: Duration) {
        self.shares.entry(tenant).or_default().lead += time.as_secs_f64() / weight;
    }

    pub fn forget(&mut self, tenant: TenantId) {
        self.shares.remove(&tenant);
    }

    pub fn charge_step(&mut self, cost: &StepCost, queues: &Queues) {
        // A step that failed, or whose sequences had all ended, has measured nothing.
        if !cost.tenants.is_empty() {
            self.base_seconds = cost.base.as_secs_f64();
        }
        self.shares.values_mut().for_each(|share| share.last_seconds = 0.0);
        for (&tenant, &time) in &cost.tenants {
            self.charge(tenant, queues.get(&tenant).map_or(1.0, |queue| queue.limits.weight), time);
            let share = self.shares.get_mut(&tenant).expect("a charged tenant has a share");
            share.last_seconds = time.as_secs_f64();
            // The estimate rises at once and falls by halves, since a step that is too long hurts and a short one doesn't.
            share.seconds_per_row =
                (share.last_seconds / share.planned_rows[0].max(1) as f64).max(share.seconds_per_row / 2.0);
        }
        let served = self.running(queues).map(|(_, share, weight)| share.lead + USED_BASE * self.base_seconds / weight);
        let level = served.min_by(f64::total_cmp).unwrap_or(0.0);
        for share in self.shares.values_mut() {
            share.lead = (share.lead - level).max(0.0);
            share.planned_rows = [share.planned_rows[1], 0];
        }
    }

    fn running<'a>(&'a self, queues: &'a Queues) -> impl Iterator<Item = (TenantId, &'a Share, f64)> {
        let running = queues.iter().filter(|(_, queue)| !queue.running.is_empty());
        running.filter_map(|(&tenant, queue)| Some((tenant, self.shares.get(&tenant)?, queue.limits.weight)))
    }

    /// Returns the most rows that each of `queues` may have in the next step. Of the tenants with running sequences,
    /// the one with the smallest lead always gets some.
    pub fn row_limits(&self, queues: &Queues) -> Vec<usize> {
        let claim = |(tenant, share, weight): (_, &Share, f64)| {
            (tenant, share.lead + (USED_BASE * self.base_seconds + share.last_seconds) / weight)
        };
        let mut claims: Vec<_> = self.running(queues).map(claim).collect();
        claims.sort_by(|a, b| a.1.total_cmp(&b.1));
        let limit = |(tenant, queue): (&TenantId, &TenantQueue)| {
            let share = self.shares.get(tenant).filter(|_| self.shares.len() > 1)?;
            let least_claim = claims.iter().find(|(other, _)| other != tenant).map_or(f64::INFINITY, |claim| claim.1);
            let longest = LONGEST_SECONDS.max(LONGEST_BASES * self.base_seconds);
            match ((least_claim - share.lead) * queue.limits.weight).min(longest) {
                ..0.0 => Some(0),
                _ if share.seconds_per_row == 0.0 => None,
                seconds => Some(((seconds / share.seconds_per_row) as usize).max(1)),
            }
        };
        queues.iter().map(|entry| limit(entry).unwrap_or(usize::MAX)).collect()
    }
}
