//! Metrics of weight updates, pauses and adapters.

use std::time::Duration;

use metrics::{Counter, Gauge, Histogram};

use super::registry::Registry;

pub struct TrainingMetrics {
    pub version: Gauge,
    pub paused: Gauge,
    pub adapters: Gauge,
    pub replicas: Gauge,
    pub is_behind: Gauge,
    pub swap_time: Histogram,
    /// The first counter is for updates that failed, and the second for those that succeeded.
    updates: [Counter; 2],
    update_time: Histogram,
}

impl TrainingMetrics {
    pub(super) fn new(registry: &Registry) -> Self {
        let updates =
            |outcome| registry.counter("verirow_weight_updates_total", &[("outcome", outcome)], "Weight updates.");
        Self {
            version: registry.gauge(
                "verirow_weight_version",
                &[],
                "The versions of the weights before the served one.",
            ),
            paused: registry.gauge("verirow_paused", &[], "1 while a trainer has paused the server."),
            adapters: registry.gauge("verirow_adapters", &[], "Adapters that requests can name."),
            replicas: registry.gauge("verirow_live_replicas", &[], "Replicas that follow the same updates."),
            is_behind: registry.gauge("verirow_replica_behind", &[], "1 while this replica can't follow the updates."),
            swap_time: registry.histogram(
                "verirow_weight_swap_seconds",
                &[],
                "The part of an update in which no step runs.",
            ),
            updates: ["failed", "ok"].map(updates),
            update_time: registry.histogram(
                "verirow_weight_update_seconds",
                &[],
                "A whole update, from reading to serving.",
            ),
        }
    }

    pub fn updated(&self, succeeded: bool, time: Duration) {
        self.updates[usize::from(succeeded)].increment(1);
        if succeeded {
            self.update_time.record(time);
        }
    }
}
