//! Tracks what a tenant is using, against its limits. Callers pass in the time, so this module reads no clock.

use std::time::{Duration, Instant};

use crate::engine::Load;
use crate::server::telemetry::Limit;

const MAX_QUEUE_RETRY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Policy {
    pub weight: f64,
    /// The most sequences that may run at once. The rest wait.
    pub max_concurrent: Option<usize>,
    /// The most requests that may wait for their first step.
    pub max_queued: usize,
    pub tokens_per_minute: Option<usize>,
}

impl Default for Policy {
    fn default() -> Self {
        Self { weight: 1.0, max_concurrent: None, max_queued: 1024, tokens_per_minute: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("its queue is full (max_queued is {limit})")]
    Queue { limit: usize, retry: Duration },
    #[error("it has used up its tokens (tokens_per_minute is {limit})")]
    Rate { limit: usize, retry: Duration },
}

impl Refusal {
    pub fn reason(self) -> Limit {
        match self {
            Self::Queue { .. } => Limit::Queue,
            Self::Rate { .. } => Limit::Rate,
        }
    }

    pub fn retry_seconds(self) -> u64 {
        let (Self::Queue { retry, .. } | Self::Rate { retry, .. }) = self;
        retry.as_secs() + 1
    }
}

/// What a replica tells the shared store about a tenant.
#[derive(Clone, Copy)]
pub struct UsageReport {
    pub policy: Policy,
    /// The tokens that were spent since the last report.
    pub tokens: f64,
    pub load: Load,
    /// How many sequences this replica may run now.
    pub lease: usize,
}

/// A tenant's state across all replicas.
pub struct SharedStanding {
    pub debt: f64,
    pub lease: usize,
}

pub struct Account {
    pub policy: Policy,
    pub queued: usize,
    pub running: usize,
    /// How long the most recently started request waited in the queue.
    pub last_wait: Duration,
    /// The level of a leaky bucket: used tokens are added to it, and it drains at `tokens_per_minute`. A reply's length
    /// isn't known when its request is admitted, so the debt can exceed the limit. New requests are then refused until
    /// the excess has drained.
    debt: f64,
    paid_at: Instant,
    /// The part of the debt that the shared store doesn't know of yet.
    unreported: f64,
    /// The tenant's sequences in this replica's scheduler.
    pub load: Load,
    /// This replica's part of `max_concurrent`, or `None` if it counts by itself.
    lease: Option<usize>,
}

impl Account {
    pub fn new(policy: Policy, now: Instant) -> Self {
        Self {
            policy,
            queued: 0,
            running: 0,
            last_wait: Duration::ZERO,
            debt: 0.0,
            paid_at: now,
            unreported: 0.0,
            load: Load::default(),
            lease: None,
        }
    }

    /// Estimates how long a refused client should wait. After a quarter of the latest queue time, a good part of the
    /// queue should have started.
    fn retry(&self) -> Duration {
        (self.last_wait / 4).min(MAX_QUEUE_RETRY)
    }

    pub fn spend(&mut self, tokens: usize, now: Instant) {
        let elapsed_seconds = now.saturating_duration_since(self.paid_at).as_secs_f64();
        self.debt = match self.policy.tokens_per_minute {
            Some(rate) => {
                let paid = elapsed_seconds * rate as f64 / 60.0;
                (self.debt - paid).max(0.0) + tokens as f64
            }
            None => 0.0,
        };
        self.unreported = self.debt.min(self.unreported + tokens as f64);
        self.paid_at = now;
    }

    pub fn max_running(&self) -> usize {
        self.policy.max_concurrent.map_or(usize::MAX, |limit| limit.min(self.lease.unwrap_or(limit)))
    }

    /// Returns the report for the shared store, or `None` if the tenant has no limit that replicas share.
    pub fn report(&self) -> Option<UsageReport> {
        let Self { policy, unreported, load, lease, .. } = *self;
        let has_limit = policy.max_concurrent.is_some() || policy.tokens_per_minute.is_some();
        has_limit.then_some(UsageReport { policy, tokens: unreported, load, lease: lease.unwrap_or(0) })
    }

    /// Takes the shared store's answer to `report`.
    pub fn adopt(&mut self, report: &UsageReport, standing: SharedStanding, now: Instant) {
        self.unreported = (self.unreported - report.tokens).max(0.0);
        self.debt = standing.debt + self.unreported;
        self.paid_at = now;
        self.lease = Some(standing.lease);
    }

    /// Makes this replica count by itself, from the debt that it last knew.
    pub fn count_alone(&mut self) {
        self.lease = None;
    }

    pub fn check_rate(&mut self, now: Instant) -> Result<(), Refusal> {
        self.spend(0, now);
        let Some(limit) = self.policy.tokens_per_minute.filter(|&limit| self.debt >= limit as f64) else {
            return Ok(());
        };
        Err(Refusal::Rate { limit, retry: Duration::from_secs_f64(60.0 * (self.debt / limit as f64 - 1.0)) })
    }

    pub fn enqueue(&mut self, now: Instant) -> Result<(), Refusal> {
        self.check_rate(now)?;
        let free_places = self.policy.max_concurrent.map_or(0, |places| places.saturating_sub(self.running));
        if self.queued >= self.policy.max_queued + free_places {
            return Err(Refusal::Queue { limit: self.policy.max_queued, retry: self.retry() });
        }
        self.queued += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_debt_is_paid_back_at_the_rate_and_idleness_saves_one_minute_at_most() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut account = Account::new(Policy { tokens_per_minute: Some(600), ..Policy::default() }, start);
        account.spend(599, at(3600));
        assert_eq!(account.check_rate(at(3600)), Ok(()));
        account.spend(306, at(3600));
        assert_eq!(account.check_rate(at(3600)).unwrap_err().retry_seconds(), 31);
        assert!(account.check_rate(at(3630)).is_err() && account.check_rate(at(3631)).is_ok());
    }

    #[test]
    fn free_places_add_to_the_queue() {
        let now = Instant::now();
        let mut account = Account::new(Policy { max_concurrent: Some(2), max_queued: 1, ..Policy::default() }, now);
        assert_eq!((0..5).filter(|_| account.enqueue(now).is_ok()).count(), 3);
        account.queued = 1;
        account.running = 2;
        assert_eq!(account.enqueue(now).unwrap_err().reason(), Limit::Queue);
        account.running = 1;
        assert_eq!(account.enqueue(now), Ok(()));
    }
}
