//! Speculative decoding metrics: which drafter the controller chose, and how many draft tokens were accepted.

use metrics::{Counter, Gauge};

use super::MetricsSetup;
use super::registry::Registry;
use crate::engine::{DrafterPass, StepOutput, VerifiedDraft};

/// The fitted cost of a step is exported for each of these row counts.
const COSTED_ROWS: [usize; 5] = [1, 4, 8, 16, 64];

struct DrafterMetrics {
    /// The counts of draft tokens, indexed first by sampled or greedy, and then by accepted or rejected.
    outcomes: [[Counter; 2]; 2],
    choices: Counter,
    passes: Counter,
    rows: Counter,
    failures: Counter,
}

pub struct DraftMetrics {
    drafts: Counter,
    tokens: Counter,
    accepted: Counter,
    accepted_by_position: Vec<Counter>,
    undrafted: Counter,
    verify_rows: Counter,
    verify_tokens: Counter,
    step_costs: [Gauge; COSTED_ROWS.len()],
    drafters: Vec<DrafterMetrics>,
}

impl DraftMetrics {
    pub(super) fn new(registry: &Registry, setup: &MetricsSetup) -> Self {
        let counter = |name, help| registry.counter(name, &[], help);
        let at_position = |position: usize| {
            let name = "vllm:spec_decode_num_accepted_tokens_per_pos_total";
            let help = "Draft tokens kept, by position.";
            registry.counter(name, &[("position", &position.to_string())], help)
        };
        let choices = |drafter| {
            let help = "Times that a sequence decided a token, by the drafter that the controller gave rows to.";
            registry.counter("verirow_draft_choices_total", &[("drafter", drafter)], help)
        };
        let drafter = |&drafter: &&'static str| {
            let counter = |name, help| registry.counter(name, &[("drafter", drafter)], help);
            let outcome = |sampling, outcome| {
                let labels = [("drafter", drafter), ("sampling", sampling), ("outcome", outcome)];
                registry.counter(
                    "verirow_draft_tokens_total",
                    &labels,
                    "Draft tokens by drafter, sampling and outcome.",
                )
            };
            DrafterMetrics {
                outcomes: ["sampled", "greedy"]
                    .map(|sampling| ["accepted", "rejected"].map(|end| outcome(sampling, end))),
                choices: choices(drafter),
                passes: counter("verirow_drafter_passes_total", "Passes of a drafter, each for several sequences."),
                rows: counter("verirow_drafter_rows_total", "Rows that a draft model ran, catching up included."),
                failures: counter("verirow_drafter_failures_total", "Passes of a drafter that failed."),
            }
        };
        let step_cost = |rows: usize| {
            let help = "What the controller expects a step of so many rows to take.";
            registry.gauge("verirow_step_cost_seconds", &[("rows", &rows.to_string())], help)
        };
        Self {
            drafts: counter("vllm:spec_decode_num_drafts_total", "Drafts verified."),
            tokens: counter("vllm:spec_decode_num_draft_tokens_total", "Draft tokens verified."),
            accepted: counter("vllm:spec_decode_num_accepted_tokens_total", "Draft tokens kept."),
            accepted_by_position: (0..setup.max_draft_tokens).map(at_position).collect(),
            undrafted: choices("none"),
            verify_rows: counter(
                "verirow_verify_rows_total",
                "Rows of sequences with a draft: its tokens and one more.",
            ),
            verify_tokens: counter("verirow_verify_tokens_total", "Tokens that sequences with a draft gained."),
            step_costs: COSTED_ROWS.map(step_cost),
            drafters: setup.drafters.iter().map(drafter).collect(),
        }
    }

    pub fn record(&self, step: &StepOutput) {
        for &DrafterPass { drafter, rows } in &step.drafter_passes {
            let drafter = &self.drafters[drafter];
            drafter.passes.increment(1);
            match rows {
                Some(rows) => drafter.rows.increment(rows as u64),
                None => drafter.failures.increment(1),
            }
        }
        for progress in step.progress() {
            match progress.draft {
                Some(draft) => self.verified(draft, progress.emitted.len()),
                None => self.undrafted.increment((!progress.emitted.is_empty()).into()),
            }
        }
    }

    pub fn set_step_costs(&self, seconds: impl Fn(usize) -> f64) {
        for (gauge, rows) in self.step_costs.iter().zip(COSTED_ROWS) {
            gauge.set(seconds(rows));
        }
    }

    fn verified(&self, draft: VerifiedDraft, emitted: usize) {
        let VerifiedDraft { drafter, is_greedy, tokens: drafted, accepted } = draft;
        self.drafts.increment(1);
        self.tokens.increment(drafted as u64);
        self.accepted.increment(accepted as u64);
        for counter in self.accepted_by_position.iter().take(accepted) {
            counter.increment(1);
        }
        self.verify_rows.increment(drafted as u64 + 1);
        self.verify_tokens.increment(emitted as u64);
        let DrafterMetrics { choices, outcomes, .. } = &self.drafters[drafter];
        choices.increment(1);
        outcomes[usize::from(is_greedy)][0].increment(accepted as u64);
        outcomes[usize::from(is_greedy)][1].increment((drafted - accepted) as u64);
    }
}
