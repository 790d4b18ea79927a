//! Cuts a step's drafts down to the rows that are likely to pay.

use super::Draft;

/// Up to about this many rows, a step's time is that of reading the weights, and a further row is nearly free.
const NEARLY_FREE_ROWS: usize = 6;
/// What a nearly free row costs, in rows past those.
const FREE_ROW_COST: f32 = 0.15;
const MAX_ADAPTIVE_TOKENS: usize = 16;

#[derive(Clone, Copy, Debug)]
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

    /// Shortens `drafts` to at most `budget` tokens in all, beside `known_rows` rows of real work.
    pub fn trim(self, drafts: &mut [&mut Draft], known_rows: usize, budget: usize) {
        // Each draft token's chance of being reached and kept, best first; those of one draft stay in order.
        let mut chances: Vec<(f32, usize)> = Vec::new();
        for (index, draft) in drafts.iter().enumerate() {
            let falling = std::iter::successors(Some(draft.keep_rate), |chance| Some(chance * draft.keep_rate));
            chances.extend(falling.take(draft.tokens.len()).map(|chance| (chance, index)));
        }
        chances.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut lengths = vec![0; drafts.len()];
        let (mut gain, mut cost) = (known_rows as f32, known_rows.max(NEARLY_FREE_ROWS) as f32);
        for (rows, (chance, index)) in (known_rows..).zip(chances).take(budget) {
            let row_cost = if rows < NEARLY_FREE_ROWS { FREE_ROW_COST } else { 1.0 };
            // A row pays if it yields tokens faster than the step does without it.
            if matches!(self, Self::Adaptive) && chance / row_cost <= gain / cost {
                break;
            }
            (gain, cost) = (gain + chance, cost + row_cost);
            lengths[index] += 1;
        }
        drafts.iter_mut().zip(lengths).for_each(|(draft, length)| draft.tokens.truncate(length));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lengths(sizing: DraftSizing, keep_rates: &[f32], known_rows: usize, budget: usize) -> Vec<usize> {
        let mut drafts: Vec<_> = keep_rates.iter().map(|&keep_rate| Draft { tokens: vec![0; 8], keep_rate }).collect();
        sizing.trim(&mut drafts.iter_mut().collect::<Vec<_>>(), known_rows, budget);
        drafts.iter().map(|draft| draft.tokens.len()).collect()
    }

    #[test]
    fn a_lone_sequence_drafts_and_a_full_batch_does_not() {
        assert!(lengths(DraftSizing::Adaptive, &[0.9], 1, 100)[0] >= NEARLY_FREE_ROWS - 1);
        assert_eq!(lengths(DraftSizing::Adaptive, &[0.9], 32, 100), [0]);
    }

    #[test]
    fn scarce_rows_go_to_the_likelier_draft() {
        assert_eq!(lengths(DraftSizing::Fixed(8), &[0.3, 0.9], 2, 5), [0, 5]);
        assert_eq!(lengths(DraftSizing::Fixed(8), &[0.3, 0.9], 32, 100), [8, 8]);
    }
}
