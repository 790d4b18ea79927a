//! Metrics of the scheduler's queues and the KV cache.

use metrics::{Counter, Gauge};

use super::MetricsSetup;
use super::registry::Registry;
use crate::engine::Load;
use crate::tensor::PAGE_TOKENS;

pub struct QueueMetrics {
    running: Gauge,
    waiting: Gauge,
    waiting_for_capacity: Gauge,
    cache_usage: Gauge,
    preemptions: Counter,
    pages: usize,
}

impl QueueMetrics {
    pub(super) fn new(registry: &Registry, setup: &MetricsSetup) -> Self {
        let cache_config = [
            ("block_size", &*PAGE_TOKENS.to_string()),
            ("cache_dtype", setup.cache_dtype.torch_name()),
            ("enable_prefix_caching", if setup.prefix_cache { "True" } else { "False" }),
            ("kv_cache_size_tokens", &setup.cache_tokens.to_string()),
            ("num_gpu_blocks", &setup.pages.to_string()),
        ];
        registry.gauge("vllm:cache_config_info", &cache_config, "The KV cache's settings, in labels.").set(1);
        registry.gauge("verirow_step_budget_rows", &[], "The most rows in a step.").set(setup.token_budget as f64);
        Self {
            running: registry.gauge("vllm:num_requests_running", &[], "Sequences that hold KV pages."),
            waiting: registry.gauge("vllm:num_requests_waiting", &[], "Sequences that wait to run."),
            waiting_for_capacity: registry.gauge(
                "vllm:num_requests_waiting_by_reason",
                &[("reason", "capacity")],
                "Sequences that wait to run, by what they wait for.",
            ),
            cache_usage: registry.gauge(
                "vllm:kv_cache_usage_perc",
                &[],
                "Share of KV pages held by sequences, 0 to 1.",
            ),
            preemptions: registry.counter("vllm:num_preemptions_total", &[], "Times a sequence gave up its pages."),
            pages: setup.pages,
        }
    }

    pub fn set(&self, Load { running, waiting, pages_in_use, .. }: Load) {
        self.running.set(running as f64);
        self.waiting.set(waiting as f64);
        self.waiting_for_capacity.set(waiting as f64);
        self.cache_usage.set(pages_in_use as f64 / self.pages as f64);
    }

    pub fn preempted(&self, sequences: usize) {
        self.preemptions.increment(sequences as u64);
    }
}
