//! What goes into each step, where its time goes, and how drafts fare.

use std::time::Duration;

use metrics::{Counter, Histogram};

use super::MetricsSetup;
use super::registry::Registry;

#[derive(Default)]
pub struct StepReport {
    pub rows: usize,
    pub sequences: usize,
    pub drafted_sequences: usize,
    pub draft_tokens: usize,
    pub logprob_rows: usize,
    pub projected_prompt_rows: usize,
    pub draft: Duration,
    pub forward: Duration,
    pub sample: Duration,
    pub logprobs: Duration,
}

pub struct StepMetrics {
    rows: Histogram,
    sequences: Histogram,
    verify_rows: Histogram,
    verify_sequences: Histogram,
    logprob_rows: Counter,
    projected_prompt_rows: Counter,
    phases: [Histogram; 4],
    pub scheduling: Histogram,
}

impl StepMetrics {
    pub(super) fn new(registry: &Registry) -> Self {
        let histogram = |name, help| registry.histogram(name, &[], help);
        let phase =
            |phase| registry.histogram("verirow_step_phase_seconds", &[("phase", phase)], "Time in a step's phase.");
        Self {
            rows: histogram("vllm:iteration_tokens_total", "Rows in a step."),
            sequences: histogram("verirow_step_sequences", "Sequences in a step."),
            verify_rows: histogram("verirow_verify_batch_rows", "Rows that verify drafts, in a step that has any."),
            verify_sequences: histogram(
                "verirow_verify_batch_sequences",
                "Sequences with drafts, in a step that has any.",
            ),
            logprob_rows: registry.counter("verirow_logprob_rows_total", &[], "Rows whose logprobs were reported."),
            projected_prompt_rows: registry.counter(
                "verirow_prompt_head_rows_total",
                &[],
                "Prompt rows that went through the head to be scored.",
            ),
            phases: ["draft", "forward", "sample", "logprobs"].map(phase),
            scheduling: histogram("verirow_schedule_seconds", "Time to take in a step's results and plan the next."),
        }
    }

    pub fn record(&self, step: &StepReport) {
        self.rows.record(step.rows as f64);
        self.sequences.record(step.sequences as f64);
        if step.drafted_sequences > 0 {
            self.verify_rows.record((step.draft_tokens + step.drafted_sequences) as f64);
            self.verify_sequences.record(step.drafted_sequences as f64);
        }
        self.logprob_rows.increment(step.logprob_rows as u64);
        self.projected_prompt_rows.increment(step.projected_prompt_rows as u64);
        for (phase, time) in self.phases.iter().zip([step.draft, step.forward, step.sample, step.logprobs]) {
            phase.record(time);
        }
    }
}

pub struct DraftMetrics {
    drafts: Counter,
    tokens: Counter,
    accepted: Counter,
    accepted_by_position: Vec<Counter>,
    /// Sampled, then greedy; for each, accepted and rejected.
    outcomes: Option<[[Counter; 2]; 2]>,
}

impl DraftMetrics {
    pub(super) fn new(registry: &Registry, setup: &MetricsSetup) -> Self {
        let counter = |name, help| registry.counter(name, &[], help);
        let at_position = |position: usize| {
            let (name, help) =
                ("vllm:spec_decode_num_accepted_tokens_per_pos_total", "Draft tokens kept, by position.");
            registry.counter(name, &[("position", &position.to_string())], help)
        };
        let outcome = |drafter, sampling, outcome| {
            let labels = [("drafter", drafter), ("sampling", sampling), ("outcome", outcome)];
            registry.counter("verirow_draft_tokens_total", &labels, "Draft tokens by drafter, sampling and outcome.")
        };
        Self {
            drafts: counter("vllm:spec_decode_num_drafts_total", "Drafts verified."),
            tokens: counter("vllm:spec_decode_num_draft_tokens_total", "Draft tokens verified."),
            accepted: counter("vllm:spec_decode_num_accepted_tokens_total", "Draft tokens kept."),
            accepted_by_position: (0..setup.drafter.map_or(0, |_| setup.max_draft_tokens)).map(at_position).collect(),
            outcomes: setup.drafter.map(|drafter| {
                ["sampled", "greedy"]
                    .map(|sampling| ["accepted", "rejected"].map(|end| outcome(drafter, sampling, end)))
            }),
        }
    }

    pub fn record(&self, greedy: bool, drafted: usize, accepted: usize) {
        self.drafts.increment(1);
        self.tokens.increment(drafted as u64);
        self.accepted.increment(accepted as u64);
        self.accepted_by_position.iter().take(accepted).for_each(|counter| counter.increment(1));
        if let Some([kept, refused]) = self.outcomes.as_ref().map(|outcomes| &outcomes[usize::from(greedy)]) {
            kept.increment(accepted as u64);
            refused.increment((drafted - accepted) as u64);
        }
    }
}
