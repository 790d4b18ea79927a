//! Decides which sequences a draft model should run for, in a step's first pass and in each further one.

use super::cost::CostCurve;
use super::pricing::{DraftChances, RowPricing};

/// To decide on a first pass, we estimate the gain from up to this many passes. Each later pass is decided separately.
const PLANNED_PASSES: usize = 8;
/// A drafter may catch up on its backlog for as long as the step itself takes, or for this many rows if that is more.
const LEAST_CATCH_UP_ROWS: usize = 32;

/// A sequence that the drafter could serve.
#[derive(Clone, Copy)]
pub struct DraftCandidate {
    pub index: usize,
    pub backlog: usize,
    pub room: usize,
    /// The chance that a token of this drafter is accepted.
    pub rate: f32,
    /// The number of steps that the sequence is expected to last, over which the cost of catching up is spread.
    pub steps_left: f64,
}

impl DraftCandidate {
    pub fn chances(&self, tokens: usize) -> Vec<f32> {
        (1..=tokens.min(self.room)).map(|length| self.rate.powi(length as i32)).collect()
    }
}

/// The rows that a drafter may run for one sequence in one pass. `index` is the sequence's place in the step.
#[derive(Clone, Copy, Debug)]
pub struct PassWork {
    pub index: usize,
    pub rows: usize,
}

/// Weighs what a draft model's passes cost against the tokens that they are expected to gain.
pub struct PassPlanner<'a> {
    pub pricing: &'a RowPricing<'a>,
    pub curve: &'a CostCurve,
    /// The number of tokens that one pass adds to a draft.
    pub block: usize,
    /// True if the draft length is fixed. The number of rows that a pass catches up on then doesn't depend on `curve`.
    pub is_fixed: bool,
}

/// Returns the `(surplus, count)` pair at the first local maximum of the surplus.
fn peak(values: impl Iterator<Item = (f64, usize)>) -> (f64, usize) {
    let mut best = (f64::MIN, 0);
    for value in values {
        if value.0 <= best.0 {
            break;
        }
        best = value;
    }
    best
}

impl PassPlanner<'_> {
    /// Keeps only the `candidates` for which this drafter beats the `baseline` drafts of cheaper drafters.
    pub fn select(&self, candidates: &mut Vec<DraftCandidate>, baseline: &[DraftChances]) {
        let surplus_of = |chances: &[f32]| self.pricing.expected_surplus(chances, baseline.len());
        let gain = |candidate: &DraftCandidate| {
            surplus_of(&candidate.chances(PLANNED_PASSES * self.block))
                - surplus_of(baseline[candidate.index].1)
                - self.pricing.price_of_time(self.catching_up(candidate))
        };
        let mut ranked: Vec<_> = candidates.drain(..).map(|candidate| (gain(&candidate), candidate)).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        candidates.extend(ranked.into_iter().filter(|(gain, _)| *gain > 0.0).map(|(_, candidate)| candidate));

        // The surplus rises and then falls, both in the number of passes and in the number of sequences, so we stop at
        // the first peak.
        let with_best_passes = |count: usize| {
            peak((1..=PLANNED_PASSES).map(|passes| (self.surplus(&candidates[..count], passes, baseline), count)))
        };
        let halvings =
            std::iter::successors(Some(candidates.len()), |count| Some(count / 2)).take_while(|&count| count > 0);
        let (surplus, count) = peak(halvings.map(with_best_passes));
        let pays = surplus > self.pricing.allocate(baseline.iter().copied(), false).surplus;
        candidates.truncate(if pays { count } else { 0 });
    }

    /// Returns the seconds that catching up on the candidate's backlog costs, spread over the steps that it has left.
    fn catching_up(&self, candidate: &DraftCandidate) -> f64 {
        if candidate.backlog == 1 {
            return 0.0;
        }
        (self.curve.seconds(candidate.backlog as f64) - self.curve.seconds(1.0)) / candidate.steps_left
    }

    fn surplus(&self, served: &[DraftCandidate], passes: usize, baseline: &[DraftChances]) -> f64 {
        let drafts: Vec<_> = served.iter().map(|candidate| candidate.chances(passes * self.block)).collect();
        let mut draft_chances = baseline.to_vec();
        for (candidate, chances) in served.iter().zip(&drafts) {
            draft_chances[candidate.index].1 = chances;
        }
        let catching_up: f64 = served.iter().map(|candidate| self.catching_up(candidate)).sum();
        let seconds = passes as f64 * self.curve.seconds(served.len() as f64) + catching_up;
        self.pricing.allocate(draft_chances.into_iter(), false).surplus - self.pricing.price_of_time(seconds)
    }

    /// Returns the work for a first pass. A long backlog is spread over several steps, so that no stream waits long.
    pub fn first_pass(&self, served: &[DraftCandidate]) -> Vec<PassWork> {
        let is_timed = !self.is_fixed && self.curve.timings > 0;
        let affordable = if is_timed { self.curve.rows_within(self.pricing.step_seconds(0)) } else { 0 };
        let mut spare = affordable.max(LEAST_CATCH_UP_ROWS);
        let mut pass_work: Vec<_> =
            served.iter().map(|candidate| PassWork { index: candidate.index, rows: candidate.backlog }).collect();
        pass_work.sort_by_key(|work| work.rows);
        for work in &mut pass_work {
            work.rows = work.rows.min(1 + spare);
            spare -= work.rows - 1;
        }
        pass_work
    }

    /// Keeps only the drafts in `open` that are worth another pass. Each entry has a sequence's index, and the
    /// probability that its draft is accepted up to and including the next token.
    pub fn retain_worth_extending(&self, open: &mut Vec<(usize, f32)>, allocated_rows: usize) {
        open.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut gain = 0.0;
        let mut best = (0.0, 0);
        for (count, &(_, chance)) in (1..).zip(&*open) {
            gain += f64::from(chance) - self.pricing.price_of_row(allocated_rows + count - 1);
            let surplus = gain - self.pricing.price_of_time(self.curve.seconds(count as f64));
            if surplus > best.0 {
                best = (surplus, count);
            }
        }
        open.truncate(best.1);
    }
}
