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
    /// Records a step. The time spent on logprobs is divided among the tenants by their rows that have logprobs, and
    /// the rest of the time by all their rows.
    pub fn record(&self, output: &StepOutput, times: &StepTimes) {
        self.metrics.steps.record(output, times);
        self.metrics.drafts.record(output);

        let mut by_tenant: HashMap<_, TenantUsage> = HashMap::new();
        for sequence in &output.sequences {
            let (usage, progress) = (by_tenant.entry(sequence.tenant).or_default(), sequence.result.as_ref().ok());
            usage.rows += sequence.rows;
            usage.logprob_rows += progress.map_or(0, Progress::logprob_rows);
            if let Some(draft) = progress.and_then(|progress| progress.draft) {
                usage.draft_tokens += draft.tokens;
                usage.kept_drafts += draft.kept;
            }
        }
        let (rows, logprob_rows) = (output.rows(), output.logprob_rows());
        let share = |part: usize, whole: usize| part as f64 / whole.max(1) as f64;
        for (id, usage) in by_tenant {
            let logprobs = times.logprobs.mul_f64(share(usage.logprob_rows, logprob_rows));
            let rest = (times.draft + times.forward + times.sample).mul_f64(share(usage.rows, rows));
            let tenant = self.tenants.get(id);
            tenant.metrics.stepped(rest + logprobs, logprobs);
            tenant.metrics.drafted(usage.draft_tokens, usage.kept_drafts);
        }
    }
}
