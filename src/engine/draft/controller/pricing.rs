//! Prices one step's time in tokens, and allocates its draft rows to the tokens that are worth their price.

use std::cell::RefCell;

use super::cost::CostCurve;

/// The kernels' real cost is less smooth than the cost curve, so a row must pay by a margin. Its price is the tokens
/// that its time is worth, multiplied by `PRICE_MARGIN`, plus `ROW_FEE` tokens.
const PRICE_MARGIN: f64 = 1.05;
const ROW_FEE: f64 = 0.04;

/// Describes one draft. It has the index of the allowance that its rows count against and, for each token, the
/// probability that the draft is accepted up to and including that token.
pub type DraftChances<'a> = (usize, &'a [f32]);

/// Prices one step's draft rows, in the tokens that the server could otherwise make in the same time.
pub struct RowPricing<'a> {
    curve: &'a CostCurve,
    known_rows: usize,
    allowances: &'a [usize],
    /// The server's throughput at this load, in tokens per second. Time spent on drafts is priced at this rate.
    rate: f64,
    /// Caches the price of each draft row, up to the highest row requested so far.
    prices: RefCell<Vec<f64>>,
}

/// Says how many rows each draft gets in a step, and how many tokens they are expected to gain.
#[derive(Default)]
pub struct RowAllocation {
    pub lengths: Vec<usize>,
    /// The rows that remain of each allowance.
    pub left: Vec<usize>,
    pub rows: usize,
    pub tokens: f64,
    /// The expected tokens, less the price of their rows.
    pub surplus: f64,
}

impl<'a> RowPricing<'a> {
    /// Makes the prices for one step. `speedup` is the recent speed-up from drafts at this load.
    pub fn new(curve: &'a CostCurve, known_rows: usize, allowances: &'a [usize], speedup: f64) -> Self {
        let rate = speedup * known_rows as f64 / curve.seconds(known_rows as f64);
        Self { curve, known_rows, allowances, rate, prices: RefCell::default() }
    }

    pub fn step_seconds(&self, draft_rows: usize) -> f64 {
        self.curve.seconds((self.known_rows + draft_rows) as f64)
    }

    pub fn price_of_time(&self, seconds: f64) -> f64 {
        PRICE_MARGIN * self.rate * seconds
    }

    /// Returns the price, in tokens, of one more row after `draft_rows`. The price never falls as rows are added.
    pub fn price_of_row(&self, draft_rows: usize) -> f64 {
        let mut prices = self.prices.borrow_mut();
        for rows in prices.len()..=draft_rows {
            prices.push(self.price_of_time(self.step_seconds(rows + 1) - self.step_seconds(rows)) + ROW_FEE);
        }
        prices[draft_rows]
    }

    /// Returns a draft's expected tokens less the price of its rows, if each of `sequences` had a draft like it.
    pub fn expected_surplus(&self, chances: &[f32], sequences: usize) -> f64 {
        let surplus = |(index, &chance)| f64::from(chance) - self.price_of_row(index * sequences + sequences / 2);
        chances.iter().enumerate().map(surplus).take_while(|&surplus| surplus > 0.0).sum()
    }

    /// Gives rows to the likeliest tokens first, within the allowances, while they are worth their price. With
    /// `at_any_price`, every token that fits gets a row.
    pub fn allocate<'b>(
        &self,
        draft_chances: impl Iterator<Item = DraftChances<'b>>,
        at_any_price: bool,
    ) -> RowAllocation {
        let mut allocation = RowAllocation { left: self.allowances.to_vec(), ..RowAllocation::default() };
        let mut tokens = Vec::new();
        let floor = if at_any_price { 0.0 } else { self.price_of_row(0) };
        for (index, (allowance, chances)) in draft_chances.enumerate() {
            let chances_of_draft = chances.iter().map(|&chance| (f64::from(chance), index, allowance));
            tokens.extend(chances_of_draft.take_while(|&(chance, ..)| chance >= floor));
            allocation.lengths.push(0);
        }
        tokens.sort_by(|a, b| b.0.total_cmp(&a.0));
        for (chance, index, allowance) in tokens {
            let surplus = chance - self.price_of_row(allocation.rows);
            if surplus <= 0.0 && !at_any_price {
                break;
            }
            if allocation.left[allowance] > 0 {
                allocation.left[allowance] -= 1;
                allocation.lengths[index] += 1;
                allocation.rows += 1;
                allocation.tokens += chance;
                allocation.surplus += surplus;
            }
        }
        allocation
    }
}
