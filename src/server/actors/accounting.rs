//! Enters what a step did in the metrics, and divides its time among its tenants.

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
    kept_drafts: usize,
}

impl StepAccounts {
    /// Records a step. Each tenant gets the time that its sequences added, and its part of the pass's base time by rows.
    /// The time spent on logprobs is also divided on its own, by the rows that have them.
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
                usage.kept_drafts += draft.accepted;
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
            // A removed tenant is gone if its last request was abandoned during the step.
            let Some(tenant) = self.tenants.get(id) else { continue };
            tenant.metrics.stepped(times.cost.tenants[&id] + of_common, logprobs);
            tenant.metrics.drafted(usage.draft_tokens, usage.kept_drafts);
        }
    }
}
