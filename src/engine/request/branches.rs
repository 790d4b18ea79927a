//! Finds the prefixes that a request's prompts have in common.

use std::sync::Arc;

use super::Prompt;

/// One prompt's place in the trie of its request's prompts.
#[derive(Clone, Default)]
pub struct Branches {
    /// The lengths of the prefixes after which another prompt differs from this one or ends, in ascending order.
    pub points: Arc<[usize]>,
    /// The longest prefix that an earlier prompt has too. Earlier prompts are scheduled first, so they compute it.
    pub shared_tokens: usize,
}

pub fn common_length(first: &[u32], second: &[u32]) -> usize {
    first.iter().zip(second).take_while(|(one, other)| one == other).count()
}

/// Given the common length of each sorted prompt with the one before it, returns each prompt's distinct common lengths
/// with all those before it.
fn lengths_with_earlier(with_previous: impl Iterator<Item = usize>) -> Vec<Vec<usize>> {
    let mut lengths = Vec::new();
    let mut all = vec![Vec::new()];
    for length in with_previous {
        lengths.truncate(lengths.partition_point(|&shorter| shorter < length));
        if length > 0 {
            lengths.push(length);
        }
        all.push(lengths.clone());
    }
    all
}

pub fn find_branches(prompts: &[Prompt]) -> Vec<Branches> {
    let ids = Vec::from_iter(prompts.iter().map(Prompt::distinct_ids));
    let mut order = Vec::from_iter(0..prompts.len());
    order.sort_by_key(|&index| &ids[index]);
    let of_pair = |pair: &[usize]| common_length(&ids[pair[0]], &ids[pair[1]]);
    let neighbours = Vec::from_iter(order.windows(2).map(of_pair));
    let with_earlier = lengths_with_earlier(neighbours.iter().copied());
    let with_later = lengths_with_earlier(neighbours.iter().copied().rev()).into_iter().rev();

    let mut branches = vec![Branches::default(); prompts.len()];
    for (place, (mut points, later)) in with_earlier.into_iter().zip(with_later).enumerate() {
        let index = order[place];
        let before = order[..place].iter().zip(&neighbours).rev();
        let after = order[place + 1..].iter().zip(&neighbours[place..]);
        points.extend(later);
        points.sort_unstable();
        points.dedup();
        let shared_tokens = length_with_nearest(before, index).max(length_with_nearest(after, index));
        branches[index] = Branches { points: points.into(), shared_tokens };
    }
    branches
}

/// Returns the common length with the nearest prompt whose index is below `index`. `walk` goes away from a prompt in
/// sorted order, and yields each prompt's index and its common length with the one just passed.
fn length_with_nearest<'a>(walk: impl Iterator<Item = (&'a usize, &'a usize)>, index: usize) -> usize {
    let mut common = usize::MAX;
    for (&other, &length) in walk {
        common = common.min(length);
        if other < index {
            return common;
        }
    }
    0
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[test]
    fn the_points_are_those_of_comparing_every_pair_and_each_prefix_counts_once() {
        for seed in 0..200 {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            let count = random.random_range(1..12);
            let mut prompt = || Vec::from_iter((0..random.random_range(1..8)).map(|_| random.random_range(0..2)));
            let tokens: Vec<Vec<u32>> = (0..count).map(|_| prompt()).collect();
            let branches = find_branches(&Vec::from_iter(tokens.iter().cloned().map(Prompt::from)));
            for (index, own) in tokens.iter().enumerate() {
                let others = tokens.iter().enumerate().filter(|(other, _)| *other != index);
                let lengths = others.map(|(_, other)| common_length(own, other)).filter(|&length| length > 0);
                let earlier = tokens[..index].iter().map(|other| common_length(own, other));
                assert_eq!(branches[index].shared_tokens, earlier.max().unwrap_or(0), "seed {seed}");
                assert!(branches[index].points.iter().eq(&BTreeSet::from_iter(lengths)), "seed {seed}");
            }
            let prefixes = BTreeSet::from_iter(tokens.iter().flat_map(|own| (1..=own.len()).map(|end| &own[..end])));
            let counted = tokens.iter().zip(&branches).map(|(own, branches)| own.len() - branches.shared_tokens);
            assert_eq!(counted.sum::<usize>(), prefixes.len(), "seed {seed}");
        }
    }
}
