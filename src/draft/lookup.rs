//! Prompt lookup: if the last few tokens occurred before, guess that what followed them then follows again.

use std::collections::HashMap;

use super::{DraftRequest, Drafter};
use crate::scheduler::SequenceId;

/// The lengths of suffix that are looked up, longest first.
const GRAM_LENGTHS: [usize; 3] = [6, 3, 2];
const LONGEST: usize = GRAM_LENGTHS[0];
/// A match this long is as convincing as any.
const MEASURED_MATCH: usize = 32;

#[derive(Default)]
struct Index {
    /// For each n-gram, padded with a non-token, the position after its latest occurrence.
    followers: HashMap<[u32; LONGEST], u32>,
    /// N-grams that end before this position are in the map.
    indexed: usize,
}

fn grams(tokens: &[u32]) -> impl Iterator<Item = [u32; LONGEST]> {
    GRAM_LENGTHS.into_iter().filter_map(|length| {
        let mut gram = [u32::MAX; LONGEST];
        gram[..length].copy_from_slice(&tokens[tokens.len().checked_sub(length)?..]);
        Some(gram)
    })
}

impl Index {
    /// Where the continuation of an earlier occurrence of the suffix of `tokens` begins.
    fn find(&mut self, tokens: &[u32]) -> Option<usize> {
        for end in self.indexed..tokens.len() {
            self.followers.extend(grams(&tokens[..end]).map(|gram| (gram, end as u32)));
        }
        self.indexed = tokens.len();
        grams(tokens).find_map(|gram| self.followers.get(&gram)).map(|&position| position as usize)
    }
}

#[derive(Default)]
pub struct LookupDrafter {
    indexes: HashMap<SequenceId, Index>,
}

impl Drafter for LookupDrafter {
    fn name(&self) -> &'static str {
        "lookup"
    }

    fn propose(&mut self, requests: &mut [DraftRequest]) {
        for DraftRequest { id, tokens, room, draft } in requests {
            let Some(start) = self.indexes.entry(*id).or_default().find(tokens) else { continue };
            // A continuation that runs into the present is a loop: go round again.
            draft.tokens.extend(tokens[start..].iter().cycle().take(*room));
            let pairs = tokens[..start].iter().rev().zip(tokens.iter().rev()).take(MEASURED_MATCH);
            let matched = pairs.take_while(|(then, now)| then == now).count() as f32;
            // A copy that has lasted n tokens tends to last about as long again.
            draft.keep_rate = (matched - 1.0) / (matched + 1.0);
        }
    }

    fn forget(&mut self, id: SequenceId) {
        self.indexes.remove(&id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::draft::Draft;

    fn propose(drafter: &mut LookupDrafter, tokens: &[u32], room: usize) -> Draft {
        let mut draft = Draft::default();
        drafter.propose(&mut [DraftRequest { id: SequenceId(0), tokens, room, draft: &mut draft }]);
        draft
    }

    #[test]
    fn a_longer_match_beats_a_later_one() {
        let tokens = [1, 2, 3, 10, 11, 9, 2, 3, 20, 21, 1, 2, 3];
        assert_eq!(propose(&mut LookupDrafter::default(), &tokens, 2).tokens, [10, 11]);
    }

    #[test]
    fn it_learns_from_the_reply_and_continues_a_loop() {
        let drafter = &mut LookupDrafter::default();
        assert!(propose(drafter, &[5, 1, 2], 4).tokens.is_empty());
        let short = propose(drafter, &[5, 1, 2, 1, 2], 5);
        assert_eq!(short.tokens, [1, 2, 1, 2, 1]);
        assert!(propose(drafter, &[5, 1, 2, 1, 2, 1, 2, 1, 2], 5).keep_rate > short.keep_rate);
    }
}
