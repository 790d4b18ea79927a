//! Finds the sums, ranks and best tokens of one row, from which its logprobs are formed.

use super::pick::{Draw, PickedRow};
use super::rows::Row;
use crate::backend::cpu::kernels::{self, Ranked};
use crate::sampling::{Distribution, RankedLogit, Report, ReportJob};

#[derive(Default)]
pub struct ReportScratch {
    ranked: Vec<Ranked>,
}

impl ReportScratch {
    pub fn report_pick(&mut self, picked: &PickedRow, job: &ReportJob) -> Report {
        match job.distribution {
            Distribution::Raw => self.report_row(picked.raw, job),
            Distribution::Edited => self.report_row(picked.edited, job),
            Distribution::Drawn { .. } => {
                let &Draw { weights, total, survivors } = picked.draw.as_ref().expect("a sampled token has a draw");
                let sum = |ids: &[u32]| ids.iter().map(|&id| f64::from(weights[id as usize])).sum();
                self.report(picked.edited, survivors.map_or(total, sum), survivors, job)
            }
        }
    }

    /// Reports on the row's own distribution, with no temperature or cutoff.
    pub fn report_row(&mut self, row: Row, job: &ReportJob) -> Report {
        self.report(row, kernels::exp_total(row.isa(), row.logits(), row.peak()), None, job)
    }

    fn report(&mut self, row: Row, total: f64, survivors: Option<&[u32]>, job: &ReportJob) -> Report {
        let isa = row.isa();
        let logits = row.logits();
        // The tokens that pass the cutoffs are the row's best, so they are a prefix of its ranking.
        row.top_k(survivors.map_or(job.top, |ids| ids.len().min(job.top)), &mut self.ranked);
        let ranked_logit = |id: u32| {
            let logit = logits[id as usize];
            let survives = survivors.is_none_or(|ids| ids.binary_search(&id).is_ok());
            // If a top token has a lower logit than this token, its position gives the rank without another scan.
            let first_worse = self.ranked.partition_point(|ranked| ranked.value >= logit);
            let rank =
                if first_worse < self.ranked.len() { first_worse } else { kernels::count_at_least(isa, logits, logit) };
            RankedLogit { logit: if survives { logit } else { f32::NEG_INFINITY }, rank: rank as u32 }
        };
        let weighted_exponents = || {
            let lowest_logit = |ids: &[u32]| ids.iter().map(|&id| logits[id as usize]).fold(row.peak(), f32::min);
            let floor = survivors.map_or(f32::MIN, lowest_logit);
            kernels::weighted_exponents(isa, logits, row.peak(), job.distribution.temperature(), floor)
        };
        Report {
            peak: row.peak(),
            total,
            weighted_exponents: if job.with_entropy { weighted_exponents() } else { 0.0 },
            chosen: ranked_logit(job.token),
            named: job.named_ids.iter().map(|&id| ranked_logit(id)).collect(),
            top: self.ranked.iter().map(|&Ranked { id, value }| (id, value)).collect(),
        }
    }
}
