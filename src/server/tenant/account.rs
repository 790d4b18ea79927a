//! Tracks what a tenant is using, against its limits. Callers pass in the time, so this module reads no clock.

use std::time::{Duration, Instant};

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
}

impl Account {
    pub fn new(policy: Policy, now: Instant) -> Self {
        Self { policy, queued: 0, running: 0, last_wait: Duration::ZERO, debt: 0.0, paid_at: now }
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
        self.paid_at = now;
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
