//! One tenant's metrics. They get their `tenant` label as they are rendered.

use std::time::Duration;

use metrics::{Counter, Gauge, Histogram};

use super::registry::Registry;
use crate::budget::MemoryMetrics;
use crate::engine::Load;

const REFUSALS: [&str; 2] = ["queue", "rate"];
const OUTCOMES: [&str; 5] = ["ok", "invalid", "refused", "error", "abandoned"];

/// Says which of a tenant's limits refused a request. The variants are in the order of their labels in `REFUSALS`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Queue,
    Rate,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Ok,
    Invalid,
    Refused,
    Error,
    /// The client left, or stopped reading.
    Abandoned,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        OUTCOMES[self as usize]
    }
}

#[derive(Clone)]
pub struct TenantMetrics {
    pub memory: MemoryMetrics,
    requests: [Counter; OUTCOMES.len()],
    refusals: [Counter; REFUSALS.len()],
    pub(super) prompt_tokens: Counter,
    pub(super) cached_tokens: Counter,
    pub(super) generated_tokens: Counter,
    pub(super) queue_time: Histogram,
    pub(super) first_token: Histogram,
    drafts: [Counter; 2],
    step_time: Histogram,
    logprob_time: Histogram,
    sequences: [Gauge; 2],
    pages: Gauge,
    pub weight: Gauge,
}

impl TenantMetrics {
    pub(super) fn new(registry: &Registry) -> Self {
        let counter = |name, label, help| registry.counter(name, &[label], help);
        let histogram = |name, help| registry.histogram(name, &[], help);
        let tokens = |kind| counter("verirow_tenant_tokens_total", ("kind", kind), "A tenant's tokens.");
        let sequences =
            |state| registry.gauge("verirow_tenant_sequences", &[("state", state)], "A tenant's sequences.");
        let refusals = |reason| {
            counter("verirow_tenant_refusals_total", ("reason", reason), "Refusals, by the limit that was reached.")
        };
        Self {
            requests: OUTCOMES.map(|outcome| {
                counter("verirow_tenant_requests_total", ("outcome", outcome), "HTTP requests that ended.")
            }),
            refusals: REFUSALS.map(refusals),
            memory: MemoryMetrics {
                bytes: registry.gauge("verirow_tenant_memory_bytes", &[], "The memory charged to a tenant."),
                peak_bytes: registry.gauge(
                    "verirow_tenant_memory_peak_bytes",
                    &[],
                    "The most memory ever charged to a tenant.",
                ),
                refusals: refusals("memory"),
            },
            prompt_tokens: tokens("prompt"),
            cached_tokens: tokens("cached"),
            generated_tokens: tokens("generated"),
            queue_time: histogram("verirow_tenant_queue_time_seconds", "From arrival to the first step."),
            first_token: histogram("verirow_tenant_time_to_first_token_seconds", "From arrival to the first token."),
            drafts: ["accepted", "rejected"].map(|outcome| {
                counter("verirow_tenant_draft_tokens_total", ("outcome", outcome), "A tenant's draft tokens.")
            }),
            step_time: histogram("verirow_tenant_step_seconds", "A tenant's part of a step's time."),
            logprob_time: histogram("verirow_tenant_logprob_seconds", "A tenant's part of a step's logprob time."),
            sequences: ["running", "waiting"].map(sequences),
            weight: registry.gauge("verirow_tenant_weight", &[], "A tenant's weight."),
            pages: registry.gauge("verirow_tenant_kv_pages", &[], "KV pages that a tenant's sequences hold."),
        }
    }

    pub fn ended(&self, outcome: Outcome) {
        self.requests[outcome as usize].increment(1);
    }

    pub fn refused(&self, limit: Limit) {
        self.refusals[limit as usize].increment(1);
    }

    pub fn drafted(&self, tokens: usize, accepted: usize) {
        self.drafts[0].increment(accepted as u64);
        self.drafts[1].increment((tokens - accepted) as u64);
    }

    pub fn stepped(&self, whole: Duration, logprobs: Duration) {
        self.step_time.record(whole);
        self.logprob_time.record(logprobs);
    }

    pub fn set_load(&self, Load { running, waiting, pages_in_use, .. }: Load) {
        self.sequences[0].set(running as f64);
        self.sequences[1].set(waiting as f64);
        self.pages.set(pages_in_use as f64);
    }
}
