//! Chooses in each step which drafter serves which sequence and how many rows it gets, for the most tokens a second.
//!
//! It has no clock and no model: it is told what things took and which drafts were right. A choice is good if its
//! expected tokens exceed those that the server would make in the same time.

mod acceptance;
mod cost;
mod engagement;
mod market;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use acceptance::{Acceptance, Form};
use cost::CostCurve;
pub use engagement::Turn;
use engagement::{Engagement, Prospect};
use market::{Bid, Market};

use super::seam::Draft;
use crate::scheduler::SequenceId;

const MAX_ADAPTIVE_TOKENS: usize = 32;
/// A drafter that seems not to pay gets this share of the time for new trials, each of about so many passes.
const TRIAL_SHARE: f64 = 0.01;
const TRIAL_PASSES: f64 = 16.0;
/// There is no trial while a row costs more tokens than this.
const TRIAL_PRICE: f64 = 0.5;
/// The first passes of a model are slow, so it isn't judged before this many.
const FIRST_TIMINGS: u64 = 6;
/// The share of a load's running speed-up that is left after each step.
const SPEEDUP_DECAY: f64 = 0.92;
/// A reply is expected to go on for as long as it has, and for at least this many tokens.
const LEAST_EXPECTED_TOKENS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DraftSizing {
    Adaptive,
    /// Every draft has this length, as far as there is room.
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
pub struct Entrant {
    pub id: SequenceId,
    pub allowance: usize,
    pub room: usize,
    pub generated: usize,
    pub remaining: usize,
    /// By drafter.
    pub backlogs: Vec<Option<usize>>,
}

pub struct Step<'a> {
    /// The rows of real work.
    pub known_rows: usize,
    pub allowances: &'a [usize],
    pub entrants: &'a [Entrant],
}

/// What a drafter's pass ran, and how long it took.
pub struct Pass {
    pub rows: usize,
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    pub drafter: usize,
    pub length: usize,
}

#[derive(Clone, Default)]
struct Record {
    acceptance: Acceptance,
    curve: CostCurve,
    /// The longest draft that its last first pass gave.
    block: usize,
    /// Of steps since its last pass.
    idle_seconds: f64,
}

/// Running sums of expected tokens, and of those that the same time would have given without drafts.
#[derive(Clone, Copy, Default)]
struct Speedup(f64, f64);

impl Speedup {
    fn factor(self) -> f64 {
        ((self.0 + 1.0) / (self.1 + 1.0)).max(1.0)
    }
}

/// The best draft so far for one entrant.
#[derive(Clone, Default)]
struct Offer {
    drafter: usize,
    chances: Vec<f32>,
}

/// Call [`Self::choose`], run the step, then [`Self::timed`], and [`Self::judge`] every draft.
pub struct Controller {
    sizing: DraftSizing,
    curve: CostCurve,
    /// Cheapest drafter first.
    records: Vec<Record>,
    forms: HashMap<(SequenceId, usize), Form>,
    /// By the log of the known rows.
    speedups: [Speedup; usize::BITS as usize],
}

fn bids<'a>(step: &'a Step, offers: &'a [Offer]) -> impl Iterator<Item = Bid<'a>> {
    step.entrants.iter().zip(offers).map(|(entrant, offer)| (entrant.allowance, &offer.chances[..]))
}

impl Controller {
    pub fn new(sizing: DraftSizing, drafters: usize) -> Self {
        let (curve, records, forms) = (CostCurve::default(), vec![Record::default(); drafters], HashMap::new());
        Self { sizing, curve, records, forms, speedups: [Speedup::default(); _] }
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

    /// False if the step is so full that not even a certain token would pay for its row.
    pub fn could_pay(&self, known_rows: usize) -> bool {
        self.is_fixed() || Market::new(&self.curve, known_rows, &[], 1.0).price_of_row(0) < 1.0
    }

    /// `run` makes one pass of a drafter over its drafts, which are by entrant. `drafts` are by drafter.
    pub fn choose(
        &mut self,
        step: &Step,
        drafts: &mut [Vec<Draft>],
        mut run: impl FnMut(usize, &[Turn], &mut [Draft]) -> Pass,
    ) -> Vec<Choice> {
        let curve = self.curve.clone();
        let speedup = self.speedups[Self::load_class(step.known_rows)].factor();
        let market = Market::new(&curve, step.known_rows, step.allowances, speedup);
        let (mut offers, mut drafting_seconds) = (vec![Offer::default(); step.entrants.len()], 0.0);
        for (drafter, drafts) in drafts.iter_mut().enumerate() {
            let mut turns = self.first_turns(&market, step, drafter, &offers);
            if turns.is_empty() {
                continue;
            }
            let (mut trying, mut is_first) = (offers.clone(), true);
            while !turns.is_empty() {
                let Pass { rows, seconds } = run(drafter, &turns, drafts);
                let record = &mut self.records[drafter];
                if rows > 0 {
                    record.curve.record(rows, seconds);
                    record.idle_seconds = 0.0;
                    drafting_seconds += record.curve.seconds(turns.len() as f64);
                }
                if std::mem::take(&mut is_first) {
                    record.block = drafts.iter().map(|draft| draft.tokens.len()).max().unwrap_or(0);
                }
                for &Turn { index, .. } in &turns {
                    let form = self.form(step.entrants[index].id, drafter);
                    let chances = self.records[drafter].acceptance.chances(form, &drafts[index].confidences);
                    trying[index] = Offer { drafter, chances };
                }
                turns = self.next_turns(&market, step, drafter, &turns, drafts, &trying);
            }
            for (offer, new) in offers.iter_mut().zip(trying) {
                if self.worth(&market, step, &new.chances) > self.worth(&market, step, &offer.chances) {
                    *offer = new;
                }
            }
        }

        let deal = market.deal(bids(step, &offers), self.is_fixed());
        let (known, seconds) = (step.known_rows as f64, market.step_seconds(deal.rows) + drafting_seconds);
        let Speedup(made, plain) = &mut self.speedups[Self::load_class(step.known_rows)];
        *made = SPEEDUP_DECAY * *made + known + deal.tokens;
        *plain = SPEEDUP_DECAY * *plain + known * seconds / market.step_seconds(0);
        offers.iter().zip(deal.lengths).map(|(offer, length)| Choice { drafter: offer.drafter, length }).collect()
    }

    fn form(&self, id: SequenceId, drafter: usize) -> Form {
        self.forms.get(&(id, drafter)).copied().unwrap_or_default()
    }

    fn worth(&self, market: &Market, step: &Step, chances: &[f32]) -> f64 {
        if self.is_fixed() { chances.iter().sum::<f32>().into() } else { market.worth(chances, step.entrants.len()) }
    }

    fn engagement<'a>(&'a self, market: &'a Market, drafter: usize) -> Engagement<'a> {
        let record = &self.records[drafter];
        Engagement { market, curve: &record.curve, block: record.block.max(1) }
    }

    fn first_turns(&mut self, market: &Market, step: &Step, drafter: usize, offers: &[Offer]) -> Vec<Turn> {
        let prospect = |(index, entrant): (usize, &Entrant)| {
            let rate = self.records[drafter].acceptance.rate(self.form(entrant.id, drafter));
            let expected = entrant.remaining.min(entrant.generated.max(LEAST_EXPECTED_TOKENS));
            let steps_left = (expected as f64 * f64::from(1.0 - rate).max(0.2)).max(1.0);
            Some(Prospect { index, backlog: entrant.backlogs[drafter]?, room: entrant.room, rate, steps_left })
        };
        let mut prospects: Vec<_> = step.entrants.iter().enumerate().filter_map(prospect).collect();
        let Some(nearest) = prospects.iter().min_by_key(|prospect| prospect.backlog) else { return Vec::new() };
        if nearest.backlog == 0 {
            return prospects.iter().map(|prospect| Turn { index: prospect.index, rows: 0 }).collect();
        }
        let (record, engagement) = (&self.records[drafter], self.engagement(market, drafter));
        let trial = engagement.first_turns(std::slice::from_ref(nearest));
        let trial_seconds = record.curve.seconds(nearest.backlog as f64) + TRIAL_PASSES * record.curve.seconds(1.0);
        let is_due = record.curve.timings < FIRST_TIMINGS || trial_seconds < TRIAL_SHARE * record.idle_seconds;
        if self.is_fixed() {
            let expected = |chances: &[f32]| chances.iter().sum::<f32>();
            prospects.retain(|one| expected(&one.chances(one.room)) > expected(&offers[one.index].chances));
        } else if record.curve.timings == 0 {
            prospects.clear();
        } else {
            engagement.select(&mut prospects, &bids(step, offers).collect::<Vec<_>>());
        }
        if !prospects.is_empty() || !is_due || market.price_of_row(0) > TRIAL_PRICE {
            return engagement.first_turns(&prospects);
        }
        let form = self.forms.entry((step.entrants[trial[0].index].id, drafter)).or_default();
        self.records[drafter].acceptance.start_over(form);
        trial
    }

    /// A draft stops early once it is unsure of the tokens that it has.
    fn next_turns(
        &self,
        market: &Market,
        step: &Step,
        drafter: usize,
        turns: &[Turn],
        drafts: &[Draft],
        offers: &[Offer],
    ) -> Vec<Turn> {
        let next_chance = |&Turn { index, .. }: &Turn| {
            let (entrant, draft) = (&step.entrants[index], &drafts[index]);
            let whole =
                offers[index].chances.last().filter(|_| !draft.is_closed && draft.tokens.len() < entrant.room)?;
            Some((index, whole * self.records[drafter].acceptance.rate(self.form(entrant.id, drafter))))
        };
        let mut open: Vec<_> = turns.iter().filter_map(next_chance).collect();
        if !open.is_empty() {
            let deal = market.deal(bids(step, offers), self.is_fixed());
            open.retain(|&(index, _)| deal.left[step.entrants[index].allowance] > 0);
            if !self.is_fixed() {
                self.engagement(market, drafter).carry_on(&mut open, deal.rows);
            }
        }
        open.into_iter().map(|(index, _)| Turn { index, rows: 1 }).collect()
    }

    /// The target's part of a step.
    pub fn timed(&mut self, rows: usize, seconds: f64) {
        self.curve.record(rows, seconds);
        self.records.iter_mut().for_each(|record| record.idle_seconds += seconds);
    }

    /// Any draft can be held against the tokens that came, whether or not it got rows.
    pub fn judge(&mut self, id: SequenceId, drafter: usize, draft: &Draft, emitted: &[u32]) {
        for ((guess, &confidence), token) in draft.tokens.iter().zip(&draft.confidences).zip(emitted) {
            let form = self.forms.entry((id, drafter)).or_default();
            self.records[drafter].acceptance.record(form, confidence, guess == token);
            if guess != token {
                break;
            }
        }
    }

    pub fn forget(&mut self, id: SequenceId) {
        (0..self.records.len()).for_each(|drafter| _ = self.forms.remove(&(id, drafter)));
    }
}
