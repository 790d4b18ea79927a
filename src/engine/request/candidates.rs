//! Lays out the prompts that score candidates after their contexts.
//!
//! The candidates of a context form a trie. Each inner node of the trie is one row, which gives the logprobs of the
//! node's children, so every shared token goes through the LM head once. A candidate's last token needs no row of its
//! own. There is one prompt for each deepest inner node, and it scores the rows that no earlier prompt has.

use super::branches::common_length;
use super::{Prompt, PromptScores, ScoreKind, ScoredRows};

/// Says where one token's logprob is among a request's scores.
#[derive(Clone, Copy)]
pub struct ScorePlace {
    pub prompt: usize,
    /// The index among the prompt's scored rows.
    pub row: usize,
    /// The index among that row's token ids.
    pub column: usize,
}

#[derive(Default)]
pub struct CandidatePrompts {
    prompts: Vec<Prompt>,
    rows: Vec<ScoredRows>,
}

impl CandidatePrompts {
    /// Adds the prompts that score `candidates` after `context`, and returns the place of each candidate's tokens.
    /// Neither the context nor any candidate may be empty.
    ///
    /// `admit` is called with the length of each prompt before that prompt is made, and can stop the work.
    pub fn add<E>(
        &mut self,
        context: &Prompt,
        candidates: &[Vec<u32>],
        mut admit: impl FnMut(usize) -> Result<(), E>,
    ) -> Result<Vec<Vec<ScorePlace>>, E> {
        let inputs = |index: usize| &candidates[index][..candidates[index].len() - 1];
        let mut order = Vec::from_iter(0..candidates.len());
        // In descending order, a list comes before all its prefixes, whose rows it then already has.
        order.sort_by(|&first, &second| inputs(second).cmp(inputs(first)));

        let mut places = vec![Vec::new(); candidates.len()];
        let mut last_inputs: &[u32] = &[];
        // This has the prompt and the row of each node on the path to `last_inputs`, from the root on.
        let mut path: Vec<(usize, usize)> = Vec::new();
        for index in order {
            let own_inputs = inputs(index);
            let known_nodes = path.len().min(common_length(own_inputs, last_inputs) + 1);
            if known_nodes <= own_inputs.len() {
                let length = context.tokens().len() + own_inputs.len();
                admit(length)?;
                let positions = context.tokens().len() - 1 + known_nodes..length;
                path.truncate(known_nodes);
                path.extend((0..positions.len()).map(|row| (self.prompts.len(), row)));
                self.prompts.push(context.between(&[], own_inputs));
                self.rows.push(ScoredRows { token_ids: vec![Vec::new(); positions.len()], positions });
                last_inputs = own_inputs;
            }
            for (&token, &(prompt, row)) in candidates[index].iter().zip(&path) {
                let children = &mut self.rows[prompt].token_ids[row];
                let column = children.iter().position(|&child| child == token).unwrap_or(children.len());
                if column == children.len() {
                    children.push(token);
                }
                places[index].push(ScorePlace { prompt, row, column });
            }
        }
        Ok(places)
    }

    pub fn into_parts(self) -> (Vec<Prompt>, PromptScores) {
        (self.prompts, PromptScores { kind: ScoreKind::Logprobs(None), rows: self.rows })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[test]
    fn each_token_is_scored_after_its_own_prefix_and_no_prefix_has_two_rows() {
        let context = [7, 8];
        for seed in 0..300 {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            let count = random.random_range(1..20);
            let mut candidate = || Vec::from_iter((0..random.random_range(1..6)).map(|_| random.random_range(0..3)));
            let candidates: Vec<Vec<u32>> = (0..count).map(|_| candidate()).collect();
            let mut layout = CandidatePrompts::default();
            let places = layout.add(&context.to_vec().into(), &candidates, |_| Ok::<(), ()>(())).unwrap();
            let mut prefixes = HashSet::new();
            for (candidate, places) in candidates.iter().zip(places) {
                assert_eq!(places.len(), candidate.len());
                for (index, ScorePlace { prompt, row, column }) in places.into_iter().enumerate() {
                    let rows = &layout.rows[prompt];
                    let seen = &layout.prompts[prompt].tokens()[..=rows.positions.start + row];
                    assert_eq!(seen, [&context, &candidate[..index]].concat(), "seed {seed}");
                    assert_eq!(rows.token_ids[row][column], candidate[index], "seed {seed}");
                    prefixes.insert(seen);
                }
            }
            assert_eq!(layout.rows.iter().map(|rows| rows.positions.len()).sum::<usize>(), prefixes.len());
        }
    }
}
