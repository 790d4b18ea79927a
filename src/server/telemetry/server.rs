//! Metrics of the server as a whole.

use metrics::{Counter, Gauge};

use super::registry::Registry;

pub struct ServerMetrics {
    pub unauthorized: Counter,
    pub client_timeouts: Counter,
    pub failed_steps: Counter,
    /// The first counter is for grammars that were compiled, and the second for those found in the cache.
    pub grammars: [Counter; 2],
    pub connections: Gauge,
    /// This gauge is 0 if the last reload of the tenants file failed, and otherwise 1.
    pub tenants_file_ok: Gauge,
    pub shared_state_down: Gauge,
    /// The memory that all tenants' requests may take together.
    pub request_memory_limit: Gauge,
    pub(super) resident_bytes: Gauge,
    pub(super) dropped_log_lines: Counter,
}

impl ServerMetrics {
    pub(super) fn new(registry: &Registry) -> Self {
        let tenants_file_ok =
            registry.gauge("verirow_tenants_file_ok", &[], "0 if the last reload of the tenants failed.");
        tenants_file_ok.set(1);
        Self {
            unauthorized: registry.counter("verirow_unauthorized_total", &[], "Requests without a valid key."),
            client_timeouts: registry.counter(
                "verirow_client_timeouts_total",
                &[],
                "Clients cut off for being too slow.",
            ),
            failed_steps: registry.counter("verirow_failed_steps_total", &[], "Steps that failed as a whole."),
            grammars: ["compiled", "cache"].map(|source| {
                registry.counter(
                    "verirow_grammars_total",
                    &[("source", source)],
                    "Requests with a grammar, by where it came from.",
                )
            }),
            connections: registry.gauge("verirow_connections", &[], "Open HTTP connections."),
            tenants_file_ok,
            shared_state_down: registry.gauge(
                "verirow_shared_state_down",
                &[],
                "1 while --shared-state doesn't answer.",
            ),
            resident_bytes: registry.gauge("process_resident_memory_bytes", &[], "Resident memory."),
            request_memory_limit: registry.gauge(
                "verirow_request_memory_limit_bytes",
                &[],
                "The memory that all requests may take together.",
            ),
            dropped_log_lines: registry.counter(
                "verirow_log_lines_dropped_total",
                &[],
                "Log lines that were dropped because standard error wasn't read.",
            ),
        }
    }
}
