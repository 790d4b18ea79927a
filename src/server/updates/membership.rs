//! This replica's heartbeat, and the lease that lets it take requests.
//!
//! A call is recorded first, and then waits for every replica whose heartbeat goes on. A replica whose heartbeats had no
//! gap was therefore waited for by every call, and may serve while it loads an update. After a gap it may have been
//! taken for dead, so it writes a heartbeat, reads the record, and serves again only once it has applied that record.

use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::follower::Applied;
use super::replicas::{LEASE, ReplicaStatus};
use crate::engine::CommandOutcome;

#[derive(Default)]
pub struct Membership {
    status: ReplicaStatus,
    draining: Option<oneshot::Receiver<CommandOutcome>>,
    /// The time just before the last heartbeat was written.
    renewed: Option<Instant>,
    /// The sequence that the record had just after the last gap.
    required: u64,
    /// The record's latest sequence, and since when this replica has been behind without applying any.
    latest: u64,
    behind_since: Option<Instant>,
    /// Why the last heartbeat failed, if it did.
    folder_error: Option<String>,
}

impl Membership {
    pub fn new(name: String) -> Self {
        Self { status: ReplicaStatus { name, ..ReplicaStatus::default() }, ..Self::default() }
    }

    /// Returns the status for the next heartbeat.
    pub fn next_status(&mut self) -> ReplicaStatus {
        if let Some(outcome) = self.draining.as_mut().and_then(|draining| draining.try_recv().ok()) {
            self.status.is_drained = outcome.requests == 0;
            self.draining = None;
        }
        self.status.heartbeats += 1;
        self.status.clone()
    }

    /// Notes a heartbeat that lasted from `began` to `ended`, and the sequence that the record had after it.
    pub fn renew(&mut self, began: Instant, ended: Instant, sequence: u64) {
        if !self.has_lease(ended) {
            self.required = sequence;
        }
        self.renewed = Some(began);
        self.folder_error = None;
        self.latest = sequence;
        self.behind_since = if self.is_behind() { self.behind_since.or(Some(ended)) } else { None };
    }

    pub fn fail_to_renew(&mut self, cause: String) {
        self.folder_error = Some(cause);
    }

    fn has_lease(&self, now: Instant) -> bool {
        self.renewed.is_some_and(|renewed| now.saturating_duration_since(renewed) < LEASE)
    }

    pub fn is_behind(&self) -> bool {
        self.latest != self.status.applied
    }

    /// Returns true if the latest record is the one that could not be applied.
    pub fn has_failed_latest(&self) -> bool {
        self.status.failure.as_ref().is_some_and(|(sequence, _)| *sequence == self.latest)
    }

    pub fn note_applied(&mut self, sequence: u64, Applied { requests, draining }: Applied) {
        self.status =
            ReplicaStatus { applied: sequence, requests, is_drained: false, failure: None, ..self.status.clone() };
        self.draining = draining;
        self.behind_since = None;
        self.required = if sequence == 0 { 0 } else { self.required };
    }

    pub fn note_failure(&mut self, sequence: u64, cause: String) {
        self.status.failure = Some((sequence, cause));
    }

    /// Returns why this replica must take no request now.
    pub fn fault(&self, now: Instant, patience: Duration) -> Option<String> {
        if let Some((_, cause)) = &self.status.failure {
            return Some(cause.clone());
        }
        if !self.has_lease(now) {
            let cause = self.folder_error.as_deref().unwrap_or("it has stalled");
            return Some(format!("its heartbeat under --updates-from has stopped: {cause}"));
        }
        let is_late = self.behind_since.is_some_and(|since| now.saturating_duration_since(since) > patience);
        (self.status.applied < self.required || is_late).then(|| "it is still applying the latest update".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_may_lag_only_while_the_calls_wait_for_it() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let serves = |membership: &Membership, seconds| membership.fault(at(seconds), Duration::from_secs(4)).is_none();
        let nothing = || Applied { requests: 0, draining: None };
        let mut membership = Membership::new(String::new());
        membership.renew(at(0), at(0), 10);
        assert!(!serves(&membership, 0), "a new replica must catch up first");
        membership.note_applied(10, nothing());
        assert!(serves(&membership, 2) && !serves(&membership, 3));

        for seconds in 2..=6 {
            membership.renew(at(seconds), at(seconds), 11);
            assert!(serves(&membership, seconds));
        }
        assert!(!serves(&membership, 7), "the call has stopped waiting");
        membership.note_applied(11, nothing());

        // This heartbeat began within the lease, and was written only after it.
        membership.renew(at(8), at(10), 12);
        assert!(!serves(&membership, 10));
        membership.note_applied(12, nothing());
        assert!(serves(&membership, 10));
    }
}
