//! One tenant's sequences, and its claim on rows and pages.

use std::collections::BTreeSet;

use crate::engine::ids::SequenceId;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TenantLimits {
    pub weight: f64,
    /// The most sequences that hold pages at once.
    pub max_running: usize,
}

impl Default for TenantLimits {
    fn default() -> Self {
        Self { weight: 1.0, max_running: usize::MAX }
    }
}

/// A sequence's place in its tenant's queue. The lower priority value goes first, and then the older sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    pub priority: i64,
    pub id: SequenceId,
}

/// One tenant's state in the scheduler. It exists only while the tenant has sequences, so that idleness earns no
/// credit.
#[derive(Default)]
pub struct TenantQueue {
    pub limits: TenantLimits,
    /// The tenant's virtual token counter: the rows that it has received, divided by its weight. The tenant with the
    /// lowest counter is served next.
    pub service: f64,
    pub running: BTreeSet<QueueKey>,
    pub waiting: BTreeSet<QueueKey>,
    /// Counts the rows that others got while this tenant had nothing running, for lack of pages.
    pub passed_over: usize,
    /// After such a wait, the tenant gets this many more rows before all its sequences can be preempted for another
    /// tenant.
    pub protected_rows: usize,
}

impl TenantQueue {
    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Returns `pages` divided by the tenant's weight, which is how tenants' use of the cache is compared.
    pub fn weighted_pages(&self, pages: usize) -> f64 {
        pages as f64 / self.limits.weight
    }
}
