//! Limits each tenant's rows by the time that they take.
//!
//! Rows differ in cost. A grammar mask, a late position or prompt logprobs can make a row many times slower, and every
//! sequence in the step waits for it. So in each step a tenant may add only as much time as the least demanding other
//! tenant uses, scaled by their weights. A tenant that takes more is left out of later steps until the others catch up.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::queue::TenantQueue;
use crate::engine::ids::TenantId;

/// All tenants in a step share its base time, so each is counted as using this fraction of it.
const USED_BASE: f64 = 0.5;

/// Once there is a second tenant, one tenant's rows may take at most `LONGEST_SECONDS` of a step, or `LONGEST_BASES`
/// times the base time if that is longer. The limit exists because a new request must wait for the step to end. A
/// longer step would raise throughput by 6% at most.
const LONGEST_SECONDS: f64 = 0.15;
const LONGEST_BASES: f64 = 16.0;

/// The time that a step took, divided among its tenants.
#[derive(Default)]
pub struct StepCost {
    /// The time of a pass with one row.
    pub base: Duration,
    /// The time that each tenant's sequences added to that.
    pub tenants: HashMap<TenantId, Duration>,
}

/// One tenant's use of step time. We keep it after the tenant's sequences end. Otherwise short requests would reset it.
#[derive(Default)]
struct Share {
    /// The seconds that the tenant has used beyond the least served tenant, divided by its weight.
    lead: f64,
    last_seconds: f64,
    seconds_per_row: f64,
    /// The tenant's rows in the in-flight step, and in the asynchronously scheduled step after it.
    planned_rows: [usize; 2],
}

#[derive(Default)]
pub struct TimeShares {
    base_seconds: f64,
    shares: HashMap<TenantId, Share>,
}

type Queues = BTreeMap<TenantId, TenantQueue>;

impl TimeShares {
    pub fn plan_rows(&mut self, tenant: TenantId, rows: usize, is_async: bool) {
        self.shares.entry(tenant).or_default().planned_rows[usize::from(is_async)] = rows;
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
            let weight = queues.get(&tenant).map_or(1.0, |queue| queue.limits.weight);
            self.charge(tenant, weight, time);
            let share = self.shares.get_mut(&tenant).expect("a charged tenant has a share");
            share.last_seconds = time.as_secs_f64();
            // The estimate rises at once, but falls by at most half in a step. A step that is too long delays other
            // tenants, and one that is too short does not.
            let measured = share.last_seconds / share.planned_rows[0].max(1) as f64;
            share.seconds_per_row = measured.max(share.seconds_per_row / 2.0);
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
            let allowed_seconds = ((least_claim - share.lead) * queue.limits.weight).min(longest);
            match allowed_seconds {
                ..0.0 => Some(0),
                _ if share.seconds_per_row == 0.0 => None,
                seconds => Some(((seconds / share.seconds_per_row) as usize).max(1)),
            }
        };
        queues.iter().map(|entry| limit(entry).unwrap_or(usize::MAX)).collect()
    }
}
