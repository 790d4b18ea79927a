//! Metrics of tokens and latencies over each sequence's life.

use std::time::Instant;

use metrics::{Counter, Histogram};

use super::registry::Registry;
use super::tenants::TenantMetrics;
use crate::engine::ValidRequest;

const END_REASONS: [&str; 4] = ["stop", "length", "abort", "error"];

/// Says why a sequence ended. The variants are in the order of their labels in `END_REASONS`.
#[derive(Clone, Copy)]
pub enum EndReason {
    Stop,
    Length,
    Abort,
    Error,
}

pub struct Timeline {
    arrived: Instant,
    started: Option<Instant>,
    first_and_last_token: Option<(Instant, Instant)>,
    prompt_tokens: usize,
    /// The leading prompt tokens that are counted for another sequence of the same request.
    shared_tokens: usize,
    max_tokens: usize,
    generated: usize,
}

impl Timeline {
    pub fn new(arrived: Instant, request: &ValidRequest, choice: usize) -> Self {
        Self {
            arrived,
            started: None,
            first_and_last_token: None,
            prompt_tokens: request.prompt_of(choice).len(),
            shared_tokens: request.shared_tokens(choice),
            max_tokens: request.max_tokens_of(choice),
            generated: 0,
        }
    }
}

pub struct RequestMetrics {
    prefix_cache: bool,
    prompt_tokens: Counter,
    cached_prompt_tokens: Counter,
    cache_queries: Counter,
    cache_hits: Counter,
    generation_tokens: Counter,
    ended: [Counter; END_REASONS.len()],
    first_token: Histogram,
    between_tokens: Histogram,
    per_token: Histogram,
    whole: Histogram,
    queue: Histogram,
    inference: Histogram,
    prefill: Histogram,
    decode: Histogram,
    prompt_length: Histogram,
    reply_length: Histogram,
    max_tokens: Histogram,
}

impl RequestMetrics {
    pub(super) fn new(registry: &Registry, prefix_cache: bool) -> Self {
        let counter = |name, help| registry.counter(name, &[], help);
        let histogram = |name, help| registry.histogram(name, &[], help);
        let ended = |reason| {
            registry.counter("vllm:request_success_total", &[("finished_reason", reason)], "Sequences that ended.")
        };
        Self {
            prefix_cache,
            prompt_tokens: counter("vllm:prompt_tokens_total", "Prompt tokens, cached or not."),
            cached_prompt_tokens: counter("vllm:prompt_tokens_cached_total", "Prompt tokens that weren't computed."),
            cache_queries: counter("vllm:prefix_cache_queries_total", "Tokens looked up in the prefix cache."),
            cache_hits: counter("vllm:prefix_cache_hits_total", "Tokens found in the prefix cache."),
            generation_tokens: counter("vllm:generation_tokens_total", "Generated tokens."),
            ended: END_REASONS.map(ended),
            first_token: histogram("vllm:time_to_first_token_seconds", "From arrival to the first token."),
            between_tokens: histogram("vllm:inter_token_latency_seconds", "Between two steps that emit tokens."),
            per_token: histogram("vllm:request_time_per_output_token_seconds", "Decode time for each later token."),
            whole: histogram("vllm:e2e_request_latency_seconds", "From arrival to the end."),
            queue: histogram("vllm:request_queue_time_seconds", "From arrival to the first step."),
            inference: histogram("vllm:request_inference_time_seconds", "From the first step to the end."),
            prefill: histogram("vllm:request_prefill_time_seconds", "From the first step to the first token."),
            decode: histogram("vllm:request_decode_time_seconds", "From the first token to the last."),
            prompt_length: histogram("vllm:request_prompt_tokens", "Prompt tokens of a sequence."),
            reply_length: histogram("vllm:request_generation_tokens", "Generated tokens of a sequence."),
            max_tokens: histogram("vllm:request_params_max_tokens", "The token limit of a sequence."),
        }
    }

    pub fn started(&self, tenant: &TenantMetrics, timeline: &mut Timeline, now: Instant, cached_tokens: usize) {
        timeline.started = Some(now);
        self.queue.record(now - timeline.arrived);
        let prompt_tokens = (timeline.prompt_tokens - timeline.shared_tokens) as u64;
        let cached_tokens = cached_tokens.saturating_sub(timeline.shared_tokens) as u64;
        self.prompt_tokens.increment(prompt_tokens);
        self.cached_prompt_tokens.increment(cached_tokens);
        tenant.queue_time.record(now - timeline.arrived);
        tenant.prompt_tokens.increment(prompt_tokens);
        tenant.cached_tokens.increment(cached_tokens);
        if self.prefix_cache {
            self.cache_queries.increment(prompt_tokens);
            self.cache_hits.increment(cached_tokens);
        }
    }

    pub fn emitted(&self, tenant: &TenantMetrics, timeline: &mut Timeline, now: Instant, tokens: usize) {
        if tokens == 0 {
            return;
        }
        timeline.generated += tokens;
        self.generation_tokens.increment(tokens as u64);
        tenant.generated_tokens.increment(tokens as u64);
        match &mut timeline.first_and_last_token {
            Some((_, last)) => self.between_tokens.record(now - std::mem::replace(last, now)),
            none => {
                self.first_token.record(now - timeline.arrived);
                tenant.first_token.record(now - timeline.arrived);
                *none = Some((now, now));
            }
        }
    }

    pub fn ended(&self, timeline: &Timeline, now: Instant, reason: EndReason) {
        self.ended[reason as usize].increment(1);
        self.whole.record(now - timeline.arrived);
        self.prompt_length.record(timeline.prompt_tokens as f64);
        self.reply_length.record(timeline.generated as f64);
        self.max_tokens.record(timeline.max_tokens as f64);
        let Some(started) = timeline.started else { return };
        self.inference.record(now - started);
        let Some((first, last)) = timeline.first_and_last_token else { return };
        self.prefill.record(first - started);
        self.decode.record(last - first);
        if timeline.generated > 1 {
            self.per_token.record((last - first).div_f64((timeline.generated - 1) as f64));
        }
    }
}
