//! Chooses, in each step, a drafter and a draft length for each sequence, so as to maximize tokens per second.
//!
//! The controller has no clock and no model. It is told how long passes took and which draft tokens were accepted. It
//! measures every cost in tokens: the price of some time is the number of tokens that the server would otherwise
//! generate in it. A draft's surplus is its expected accepted tokens minus its price, and the draft pays if its surplus
//! is positive.

mod acceptance;
mod cost;
mod passes;
mod pricing;
mod search;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use acceptance::{Acceptance, SequenceAcceptance};
use cost::CostCurve;
pub use passes::PassWork;
use passes::{DraftCandidate, PassPlanner};
use pricing::{DraftChances, RowPricing};
use search::SearchRecord;

use super::drafter::Draft;
use crate::engine::ids::SequenceId;

const MAX_ADAPTIVE_TOKENS: usize = 32;
/// A drafter that seems not to pay is tried again with `TRIAL_SHARE` of the time. Each trial is budgeted at about
/// `TRIAL_PASSES` passes.
const TRIAL_SHARE: f64 = 0.01;
const TRIAL_PASSES: f64 = 16.0;
/// No trial starts while the price of a draft row is above this many tokens.
const TRIAL_PRICE: f64 = 0.5;
/// The first passes of a draft model are slow, so it isn't judged until this many have been timed.
const FIRST_TIMINGS: u64 = 6;
/// Each step multiplies the running sums of its load's [`Speedup`] by this factor.
const SPEEDUP_DECAY: f64 = 0.92;
/// A reply is expected to continue for as many tokens as it already has, and for at least this many.
const LEAST_EXPECTED_TOKENS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DraftSizing {
    Adaptive,
    /// Every draft has this length, if there is room. No choice depends on a measured time, so runs are reproducible.
    Fixed(usize),
}

impl DraftSizing {
    pub fn max_tokens(self) -> usize {
        match self {
            Self::Adaptive => MAX_ADAPTIVE_TOKENS,
            Self::Fixed(tokens) => tokens,
        }
    }
}

/// A sequence that may get a draft.
pub struct DraftableSequence {
    pub id: SequenceId,
    pub allowance: usize,
    pub room: usize,
    pub generated: usize,
    pub remaining: usize,
    /// For each drafter, the rows that it must run before it can draft a token, or `None` if it can't draft for this
    /// sequence.
    pub backlogs: Vec<Option<usize>>,
}

pub struct DraftingStep<'a> {
    /// The step has this many rows for known tokens, before any drafts are added.
    pub known_rows: usize,
    pub allowances: &'a [usize],
    pub sequences: &'a [DraftableSequence],
}

/// The number of rows in a drafter's pass, and how long the pass took.
pub struct TimedPass {
    pub rows: usize,
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DraftChoice {
    pub drafter: usize,
    pub length: usize,
}

#[derive(Clone, Default)]
struct DrafterStats {
    acceptance: Acceptance,
    curve: CostCurve,
    /// The longest draft that the drafter's first pass gave, in the last step in which it ran.
    block: usize,
    /// The time that the target's steps have taken since the drafter's last pass.
    idle_seconds: f64,
    search: SearchRecord,
}

/// Running sums of the tokens expected with drafts, and of those that the same time would have given without drafts.
#[derive(Clone, Copy, Default)]
struct Speedup(f64, f64);

impl Speedup {
    fn factor(self) -> f64 {
        ((self.0 + 1.0) / (self.1 + 1.0)).max(1.0)
    }
}

/// The best draft so far for one sequence.
#[derive(Clone, Default)]
struct Proposal {
    drafter: usize,
    chances: Vec<f32>,
}

/// Decides each step's drafts. Call [`Self::choose`], run the step, call [`Self::record_step`], and then call
/// [`Self::record_outcome`] for every draft.
pub struct Controller {
    sizing: DraftSizing,
    curve: CostCurve,
    /// Each drafter's statistics, with the cheapest drafter first.
    drafter_stats: Vec<DrafterStats>,
    sequence_acceptance: HashMap<(SequenceId, usize), SequenceAcceptance>,
    /// The recent speed-up from drafts at each load, indexed by the base-2 logarithm of a step's known rows.
    speedups: [Speedup; usize::BITS as usize],
}

fn draft_chances<'a>(step: &'a DraftingStep, proposals: &'a [Proposal]) -> impl Iterator<Item = DraftChances<'a>> {
    step.sequences.iter().zip(proposals).map(|(sequence, proposal)| (sequence.allowance, &proposal.chances[..]))
}

impl Controller {
    pub fn new(sizing: DraftSizing, drafters: usize, has_experts: bool) -> Self {
        let curve = CostCurve::new(has_experts);
        let drafter_stats = vec![DrafterStats::default(); drafters];
        let sequence_acceptance = HashMap::new();
        Self { sizing, curve, drafter_stats, sequence_acceptance, speedups: [Speedup::default(); _] }
    }

    pub fn step_seconds(&self, rows: usize) -> f64 {
        self.curve.seconds(rows as f64)
    }

    fn is_fixed(&self) -> bool {
        self.sizing != DraftSizing::Adaptive
    }

    fn load_class(known_rows: usize) -> usize {
        known_rows.max(1).ilog2() as usize
    }

    /// Returns false if the step is so full that not even a token that is sure to be accepted would pay for its row.
    pub fn could_pay(&self, known_rows: usize) -> bool {
        self.is_fixed() || RowPricing::new(&self.curve, known_rows, &[], 1.0).price_of_row(0) < 1.0
    }

    /// Runs the drafters for as long as they pay, and returns a drafter and a draft length for each sequence. `drafts`
    /// is indexed by drafter and then by sequence. `run` makes one pass of a drafter, and extends that drafter's
    /// drafts.
    pub fn choose(
        &mut self,
        step: &DraftingStep,
        drafts: &mut [Vec<Draft>],
        mut run: impl FnMut(usize, &[PassWork], &mut [Draft]) -> TimedPass,
    ) -> Vec<DraftChoice> {
        let curve = self.curve.clone();
        let speedup = self.speedups[Self::load_class(step.known_rows)].factor();
        let pricing = RowPricing::new(&curve, step.known_rows, step.allowances, speedup);
        let mut proposals = vec![Proposal::default(); step.sequences.len()];
        let mut drafting_seconds = 0.0;
        for (drafter, drafts) in drafts.iter_mut().enumerate() {
            let mut pass_work = self.first_pass(&pricing, step, drafter, &proposals);
            if pass_work.is_empty() {
                continue;
            }
            let mut trying = proposals.clone();
            let mut is_first = true;
            let mut search_seconds = None;
            while !pass_work.is_empty() {
                let TimedPass { rows, seconds } = run(drafter, &pass_work, drafts);
                let stats = &mut self.drafter_stats[drafter];
                if rows > 0 {
                    stats.curve.record(rows, seconds);
                    stats.idle_seconds = 0.0;
                    drafting_seconds += stats.curve.seconds(pass_work.len() as f64);
                } else if pass_work.iter().all(|work| work.rows == 0) {
                    stats.idle_seconds = 0.0;
                    search_seconds = Some(seconds);
                    drafting_seconds += seconds;
                }
                if std::mem::take(&mut is_first) {
                    stats.block = drafts.iter().map(|draft| draft.tokens.len()).max().unwrap_or(0);
                }
                for &PassWork { index, .. } in &pass_work {
                    let sequence_acceptance = self.acceptance_of(step.sequences[index].id, drafter);
                    let chances =
                        self.drafter_stats[drafter].acceptance.chances(sequence_acceptance, &drafts[index].confidences);
                    trying[index] = Proposal { drafter, chances };
                }
                pass_work = self.next_pass(&pricing, step, drafter, &pass_work, drafts, &trying);
            }
            let mut gained = 0.0;
            for (proposal, new) in proposals.iter_mut().zip(trying) {
                let gain =
                    self.surplus_of(&pricing, step, &new.chances) - self.surplus_of(&pricing, step, &proposal.chances);
                if gain > 0.0 {
                    *proposal = new;
                    gained += gain;
                }
            }
            if let Some(seconds) = search_seconds {
                self.drafter_stats[drafter].search.record(seconds, gained - pricing.price_of_time(seconds));
            }
        }

        let allocation = pricing.allocate(draft_chances(step, &proposals), self.is_fixed());
        let known = step.known_rows as f64;
        let seconds = pricing.step_seconds(allocation.rows) + drafting_seconds;
        let Speedup(with_drafts, without_drafts) = &mut self.speedups[Self::load_class(step.known_rows)];
        *with_drafts = SPEEDUP_DECAY * *with_drafts + known + allocation.tokens;
        *without_drafts = SPEEDUP_DECAY * *without_drafts + known * seconds / pricing.step_seconds(0);
        proposals
            .iter()
            .zip(allocation.lengths)
            .map(|(proposal, length)| DraftChoice { drafter: proposal.drafter, length })
            .collect()
    }

    fn acceptance_of(&self, id: SequenceId, drafter: usize) -> SequenceAcceptance {
        self.sequence_acceptance.get(&(id, drafter)).copied().unwrap_or_default()
    }

    fn surplus_of(&self, pricing: &RowPricing, step: &DraftingStep, chances: &[f32]) -> f64 {
        if self.is_fixed() {
            chances.iter().sum::<f32>().into()
        } else {
            pricing.expected_surplus(chances, step.sequences.len())
        }
    }

    fn pass_planner<'a>(&'a self, pricing: &'a RowPricing, drafter: usize) -> PassPlanner<'a> {
        let stats = &self.drafter_stats[drafter];
        PassPlanner { pricing, curve: &stats.curve, block: stats.block.max(1), is_fixed: self.is_fixed() }
    }

    fn first_pass(
        &mut self,
        pricing: &RowPricing,
        step: &DraftingStep,
        drafter: usize,
        proposals: &[Proposal],
    ) -> Vec<PassWork> {
        let candidate = |(index, sequence): (usize, &DraftableSequence)| {
            let rate = self.drafter_stats[drafter].acceptance.rate(self.acceptance_of(sequence.id, drafter));
            let expected = sequence.remaining.min(sequence.generated.max(LEAST_EXPECTED_TOKENS));
            let steps_left = (expected as f64 * f64::from(1.0 - rate).max(0.2)).max(1.0);
            Some(DraftCandidate { index, backlog: sequence.backlogs[drafter]?, room: sequence.room, rate, steps_left })
        };
        let mut candidates: Vec<_> = step.sequences.iter().enumerate().filter_map(candidate).collect();
        let Some(nearest) = candidates.iter().min_by_key(|candidate| candidate.backlog) else { return Vec::new() };
        if nearest.backlog == 0 {
            let DrafterStats { search, idle_seconds, .. } = &self.drafter_stats[drafter];
            if !self.is_fixed() && !search.is_worth(TRIAL_SHARE * idle_seconds) {
                return Vec::new();
            }
            return candidates.iter().map(|candidate| PassWork { index: candidate.index, rows: 0 }).collect();
        }
        let nearest = *nearest;
        let pass_planner = self.pass_planner(pricing, drafter);
        if self.is_fixed() {
            let expected = |chances: &[f32]| chances.iter().sum::<f32>();
            candidates.retain(|one| expected(&one.chances(one.room)) > expected(&proposals[one.index].chances));
        } else if pass_planner.curve.timings == 0 {
            candidates.clear();
        } else {
            pass_planner.select(&mut candidates, &draft_chances(step, proposals).collect::<Vec<_>>());
        }
        if !candidates.is_empty() || !self.is_trial_due(pricing, drafter, nearest.backlog) {
            return pass_planner.first_pass(&candidates);
        }
        let trial = pass_planner.first_pass(&[nearest]);
        let sequence_acceptance =
            self.sequence_acceptance.entry((step.sequences[nearest.index].id, drafter)).or_default();
        self.drafter_stats[drafter].acceptance.start_over(sequence_acceptance);
        trial
    }

    /// Returns true if a draft model that was chosen for no sequence should run anyway, as a trial on a sequence for
    /// which it is `backlog` rows behind.
    fn is_trial_due(&self, pricing: &RowPricing, drafter: usize, backlog: usize) -> bool {
        let DrafterStats { curve, idle_seconds, .. } = &self.drafter_stats[drafter];
        let is_new = curve.timings < FIRST_TIMINGS;
        if self.is_fixed() {
            return is_new;
        }
        let trial_seconds = curve.seconds(backlog as f64) + TRIAL_PASSES * curve.seconds(1.0);
        (is_new || trial_seconds < TRIAL_SHARE * idle_seconds) && pricing.price_of_row(0) <= TRIAL_PRICE
    }

    /// Returns the work for the drafter's next pass. A draft stops early once its tokens are unlikely to be accepted.
    fn next_pass(
        &self,
        pricing: &RowPricing,
        step: &DraftingStep,
        drafter: usize,
        pass_work: &[PassWork],
        drafts: &[Draft],
        proposals: &[Proposal],
    ) -> Vec<PassWork> {
        let next_chance = |&PassWork { index, .. }: &PassWork| {
            let sequence = &step.sequences[index];
            let draft = &drafts[index];
            if draft.is_closed || draft.tokens.len() >= sequence.room {
                return None;
            }
            let all_accepted = *proposals[index].chances.last()?;
            let rate = self.drafter_stats[drafter].acceptance.rate(self.acceptance_of(sequence.id, drafter));
            Some((index, all_accepted * rate))
        };
        let mut open: Vec<_> = pass_work.iter().filter_map(next_chance).collect();
        if !open.is_empty() {
            let allocation = pricing.allocate(draft_chances(step, proposals), self.is_fixed());
            open.retain(|&(index, _)| allocation.left[step.sequences[index].allowance] > 0);
            if !self.is_fixed() {
                self.pass_planner(pricing, drafter).retain_worth_extending(&mut open, allocation.rows);
            }
        }
        open.into_iter().map(|(index, _)| PassWork { index, rows: 1 }).collect()
    }

    /// Records how long the target model took for a step of `rows`.
    pub fn record_step(&mut self, rows: usize, seconds: f64) {
        self.curve.record(rows, seconds);
        self.drafter_stats.iter_mut().for_each(|stats| stats.idle_seconds += seconds);
    }

    /// Updates the acceptance estimates by comparing a draft with the tokens that were emitted. Any draft can be
    /// compared, whether or not it was given rows.
    pub fn record_outcome(&mut self, id: SequenceId, drafter: usize, draft: &Draft, emitted: &[u32]) {
        for ((guess, &confidence), token) in draft.tokens.iter().zip(&draft.confidences).zip(emitted) {
            let sequence_acceptance = self.sequence_acceptance.entry((id, drafter)).or_default();
            self.drafter_stats[drafter].acceptance.record(sequence_acceptance, confidence, guess == token);
            if guess != token {
                break;
            }
        }
    }

    pub fn forget(&mut self, id: SequenceId) {
        for drafter in 0..self.drafter_stats.len() {
            self.sequence_acceptance.remove(&(id, drafter));
        }
    }
}
