//! Which sequences a drafter with a model should run for, in a step's first pass and in each further one.

use super::cost::CostCurve;
use super::market::{Bid, Market};

/// How far ahead the first pass looks. Later ones decide for themselves.
const PLANNED_PASSES: usize = 8;
/// Catching up may take as long as the step itself, or this many rows.
const LEAST_CATCH_UP_ROWS: usize = 32;

/// A sequence that the drafter could serve.
pub struct Prospect {
    pub index: usize,
    pub backlog: usize,
    pub room: usize,
    /// The chance that a token of this drafter is kept.
    pub rate: f32,
    /// Over how many steps catching up can pay off.
    pub steps_left: f64,
}

impl Prospect {
    pub fn chances(&self, tokens: usize) -> Vec<f32> {
        (1..=tokens.min(self.room)).map(|length| self.rate.powi(length as i32)).collect()
    }
}

/// One sequence's part in a pass.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub index: usize,
    pub rows: usize,
}

pub struct Engagement<'a> {
    pub market: &'a Market<'a>,
    pub curve: &'a CostCurve,
    /// The tokens that a pass adds to a draft.
    pub block: usize,
}

/// The last of a rising run, by the first of each pair.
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

impl Engagement<'_> {
    /// Cuts `prospects` down to those for which drafting beats the `standing` bids of cheaper drafters.
    pub fn select(&self, prospects: &mut Vec<Prospect>, standing: &[Bid]) {
        let worth = |chances: &[f32]| self.market.worth(chances, standing.len());
        let gain = |prospect: &Prospect| {
            worth(&prospect.chances(PLANNED_PASSES * self.block))
                - worth(standing[prospect.index].1)
                - self.market.price_of_time(self.catching_up(prospect))
        };
        let mut ranked: Vec<_> = prospects.drain(..).map(|prospect| (gain(&prospect), prospect)).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        prospects.extend(ranked.into_iter().filter(|(gain, _)| *gain > 0.0).map(|(_, prospect)| prospect));

        // The surplus rises and then falls, both with the passes and with the sequences served.
        let with_best_passes = |count: usize| {
            peak((1..=PLANNED_PASSES).map(|passes| (self.surplus(&prospects[..count], passes, standing), count)))
        };
        let halvings =
            std::iter::successors(Some(prospects.len()), |count| Some(count / 2)).take_while(|&count| count > 0);
        let (surplus, count) = peak(halvings.map(with_best_passes));
        let pays = surplus > self.market.deal(standing.iter().copied(), false).surplus;
        prospects.truncate(if pays { count } else { 0 });
    }

    /// In seconds for each step that it serves.
    fn catching_up(&self, prospect: &Prospect) -> f64 {
        if prospect.backlog == 1 {
            return 0.0;
        }
        (self.curve.seconds(prospect.backlog as f64) - self.curve.seconds(1.0)) / prospect.steps_left
    }

    fn surplus(&self, served: &[Prospect], passes: usize, standing: &[Bid]) -> f64 {
        let drafts: Vec<_> = served.iter().map(|prospect| prospect.chances(passes * self.block)).collect();
        let mut bids = standing.to_vec();
        served.iter().zip(&drafts).for_each(|(prospect, chances)| bids[prospect.index].1 = chances);
        let catching_up: f64 = served.iter().map(|prospect| self.catching_up(prospect)).sum();
        let seconds = passes as f64 * self.curve.seconds(served.len() as f64) + catching_up;
        self.market.deal(bids.into_iter(), false).surplus - self.market.price_of_time(seconds)
    }

    /// A long backlog is spread over several steps, so that no stream waits long for it.
    pub fn first_turns(&self, served: &[Prospect]) -> Vec<Turn> {
        let affordable = if self.curve.timings == 0 { 0 } else { self.curve.rows_within(self.market.step_seconds(0)) };
        let mut spare = affordable.max(LEAST_CATCH_UP_ROWS);
        let mut turns: Vec<_> =
            served.iter().map(|prospect| Turn { index: prospect.index, rows: prospect.backlog }).collect();
        turns.sort_by_key(|turn| turn.rows);
        for turn in &mut turns {
            turn.rows = turn.rows.min(1 + spare);
            spare -= turn.rows - 1;
        }
        turns
    }

    /// Cuts `open` down to the drafts that are worth another pass. Each comes with the chance of its next token.
    pub fn carry_on(&self, open: &mut Vec<(usize, f32)>, dealt_rows: usize) {
        open.sort_by(|a, b| b.1.total_cmp(&a.1));
        let (mut gain, mut best) = (0.0, (0.0, 0));
        for (count, &(_, chance)) in (1..).zip(&*open) {
            gain += f64::from(chance) - self.market.price_of_row(dealt_rows + count - 1);
            let surplus = gain - self.market.price_of_time(self.curve.seconds(count as f64));
            if surplus > best.0 {
                best = (surplus, count);
            }
        }
        open.truncate(best.1);
    }
}
