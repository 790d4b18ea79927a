//! Records each step in the metrics, and divides the step's time among the tenants that had sequences in it.

use std::collections::HashMap;
use std::sync::Arc;

use crate::engine::{Progress, StepOutput, StepTimes};
use crate::server::telemetry::Metrics;
use crate::server::tenant::Tenants;

pub struct StepAccounts {
    pub metrics: Arc<Metrics>,
    pub tenants: Arc<Tenants>,
}

#[derive(Default)]
struct TenantUsage {
    rows: usize,
    logprob_rows: usize,
    draft_tokens: usize,
    accepted_draft_tokens: usize,
}

impl StepAccounts {
    /// Records a step. Each tenant is billed the time that its own sequences added, plus a share of the remaining time
    /// in proportion to its rows. The time spent on logprobs is also reported separately, divided in proportion to the
    /// rows that have logprobs.
    pub fn record(&self, output: &StepOutput, times: &StepTimes) {
        self.metrics.steps.record(output, times);
        self.metrics.drafts.record(output);

        let mut by_tenant: HashMap<_, TenantUsage> = HashMap::new();
        for sequence in &output.sequences {
            let usage = by_tenant.entry(sequence.tenant).or_default();
            let progress = sequence.result.as_ref().ok();
            usage.rows += sequence.rows;
            usage.logprob_rows += progress.map_or(0, Progress::logprob_rows);
            if let Some(draft) = progress.and_then(|progress| progress.draft) {
                usage.draft_tokens += draft.tokens;
                usage.accepted_draft_tokens += draft.accepted;
            }
        }
        let rows = output.rows();
        let logprob_rows = output.logprob_rows();
        let share = |part: usize, whole: usize| part as f64 / whole.max(1) as f64;
        let whole = times.draft + times.forward + times.sample + times.logprobs;
        let common = whole.saturating_sub(times.cost.tenants.values().sum());
        let tenants = by_tenant.len();
        for (id, usage) in by_tenant {
            let logprobs = times.logprobs.mul_f64(share(usage.logprob_rows, logprob_rows));
            let of_common = common.mul_f64(if rows > 0 { share(usage.rows, rows) } else { share(1, tenants) });
            // A tenant that a reload removed no longer exists if its last request was cancelled during the step.
            let Some(tenant) = self.tenants.get(id) else { continue };
            tenant.metrics.stepped(times.cost.tenants[&id] + of_common, logprobs);
            tenant.metrics.drafted(usage.draft_tokens, usage.accepted_draft_tokens);
        }
    }
}
