//! Divides a step's time among its tenants.

use std::collections::HashMap;

use super::events::Failure;
use super::slot::Slot;
use super::step::Progress;
use crate::scheduler::Work;
use crate::telemetry::StepReport;

/// The logprobs' time goes by the rows that have logprobs, and the rest by all rows.
pub fn attribute(report: &StepReport, work: &[Work], slots: &[Slot], outcomes: &[Result<Progress, Failure>]) {
    let mut parts = HashMap::new();
    for ((work, slot), outcome) in work.iter().zip(slots).zip(outcomes) {
        let (_, rows, logprob_rows) = parts.entry(slot.tenant.id).or_insert((&slot.tenant, 0, 0));
        *rows += work.positions.len() + slot.draft.tokens.len();
        *logprob_rows += outcome.as_ref().map_or(0, Progress::logprob_rows);
    }
    let share = |part: usize, whole: usize| part as f64 / whole.max(1) as f64;
    for (tenant, rows, logprob_rows) in parts.into_values() {
        let logprobs = report.logprobs.mul_f64(share(logprob_rows, report.logprob_rows));
        let rest = (report.draft + report.forward + report.sample).mul_f64(share(rows, report.rows));
        tenant.metrics.stepped(rest + logprobs, logprobs);
    }
}
