//! Drafts by suffix lookup, like vLLM's n-gram and suffix decoding. If a sequence's last tokens occurred before, in the
//! sequence itself or in a recent reply, the draft is what most often followed them.

mod automaton;
mod replies;

use std::collections::HashMap;
use std::time::Instant;

use automaton::{Automaton, Follower, Match};
pub use replies::remembered_reply_bytes;
use replies::{Replies, symbol};

use super::drafter::{Draft, DraftJob, DraftRequest, DraftTarget, Drafter, Owner};
use crate::backend;
use crate::engine::ids::{SequenceId, TenantId};

/// A match longer than this earns no more confidence.
const LONGEST_MATCH: usize = 48;

pub struct LookupDrafter {
    sequences: HashMap<SequenceId, Automaton>,
    replies: Option<Replies>,
}

/// Estimates the probability that a follower comes next. A longer match leaves less probability for unseen tokens.
fn confidence(Follower { count, total, length, .. }: Follower) -> f32 {
    let unseen = 4.0 / (length.min(LONGEST_MATCH as u32) as f32).powf(1.4);
    count as f32 / (total as f32 + unseen)
}

impl LookupDrafter {
    pub fn new(remembers_replies: bool) -> Self {
        Self { sequences: HashMap::new(), replies: remembers_replies.then(Replies::default) }
    }

    fn propose(&mut self, id: SequenceId, owner: Owner, tokens: &[u32], room: usize, draft: &mut Draft) {
        let own = self.sequences.entry(id).or_default();
        let indexed = own.end().length as usize;
        for &token in &tokens[indexed..] {
            own.push(symbol(owner, token));
        }
        // The stored replies change between steps, so the match in them is found anew each time.
        let tail = &tokens[tokens.len().saturating_sub(LONGEST_MATCH)..];
        let find = |text: &Automaton| {
            tail.iter().fold(Match::default(), |found, &token| text.extended(found, symbol(owner, token)))
        };
        let stored = self.replies.iter().flat_map(|replies| replies.of(owner));
        let mut matches: Vec<_> = stored.map(|text| (text, find(text))).chain([(&*own, own.end())]).collect();

        while draft.tokens.len() < room && !draft.is_hopeless() {
            let guesses = matches.iter().filter_map(|(text, found)| {
                let follower = text.follower(*found)?;
                Some((replies::token(owner, follower.symbol)?, confidence(follower)))
            });
            let Some((token, confidence)) = guesses.max_by(|a, b| a.1.total_cmp(&b.1)) else { break };
            draft.push(token, confidence);
            for (text, found) in &mut matches {
                *found = text.extended(*found, symbol(owner, token));
            }
        }
        draft.is_closed = true;
    }
}

impl<Target: DraftTarget> Drafter<Target> for LookupDrafter {
    fn name(&self) -> &'static str {
        "lookup"
    }

    fn backlog(&mut self, _: &mut Target, _: &DraftRequest) -> Option<usize> {
        Some(0)
    }

    fn extend(&mut self, _: &mut Target, jobs: &mut [DraftJob]) -> backend::Result<usize> {
        for DraftJob { request, draft, .. } in jobs {
            let start = Instant::now();
            self.propose(request.id, request.owner, request.tokens, request.room, draft);
            draft.search_time = start.elapsed();
        }
        Ok(0)
    }

    fn forget(&mut self, id: SequenceId, reply: Option<(Owner, &[u32])>) {
        self.sequences.remove(&id);
        if let (Some(replies), Some((owner, reply @ [_, _, ..]))) = (&mut self.replies, reply) {
            replies.add(owner, reply);
        }
    }

    fn forget_tenant(&mut self, tenant: TenantId) {
        if let Some(replies) = &mut self.replies {
            replies.forget(tenant);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::cache::CacheScope;

    fn owner(tenant: u32, salt: &str) -> Owner {
        Owner { tenant: TenantId(tenant), scope: CacheScope::new(salt).short_key(TenantId(tenant)) }
    }

    fn propose(drafter: &mut LookupDrafter, owner: Owner, tokens: &[u32], room: usize) -> Vec<u32> {
        let mut draft = Draft::default();
        drafter.propose(SequenceId(0), owner, tokens, room, &mut draft);
        Drafter::<()>::forget(drafter, SequenceId(0), None);
        draft.tokens
    }

    #[test]
    fn the_longest_match_wins_and_then_the_most_frequent_follower() {
        let drafter = &mut LookupDrafter::new(false);
        let owner = owner(0, "");
        assert_eq!(propose(drafter, owner, &[1, 2, 3, 10, 11, 9, 2, 3, 20, 21, 1, 2, 3], 2), [10, 11]);
        assert_eq!(propose(drafter, owner, &[1, 2, 7, 30, 1, 2, 7, 31, 1, 2, 8, 32, 1, 2], 1), [7]);
        assert!(propose(drafter, owner, &[5, 1, 2], 4).is_empty());
    }

    #[test]
    fn a_loop_and_a_long_copy_fill_all_the_room() {
        let drafter = &mut LookupDrafter::new(false);
        let owner = owner(0, "");
        assert_eq!(propose(drafter, owner, &[1, 2].repeat(8), 32), [1, 2].repeat(16));
        let copying: Vec<u32> = (0..60).chain(0..12).collect();
        assert_eq!(propose(drafter, owner, &copying, 32), Vec::from_iter(12..44));
    }

    #[test]
    fn a_reply_helps_only_its_own_tenant_and_salt() {
        let drafter = &mut LookupDrafter::new(true);
        for reply in [&[1, 2, 3, 4, 5, 6][..], &[7, 8]] {
            Drafter::<()>::forget(drafter, SequenceId(1), Some((owner(0, "a"), reply)));
        }
        assert_eq!(propose(drafter, owner(0, "a"), &[9, 1, 2, 3], 8), [4, 5, 6]);
        for stranger in [owner(0, "b"), owner(1, "a")] {
            assert!(propose(drafter, stranger, &[9, 1, 2, 3], 8).is_empty());
        }
        Drafter::<()>::forget_tenant(drafter, TenantId(0));
        assert!(propose(drafter, owner(0, "a"), &[9, 1, 2, 3], 8).is_empty());
    }
}
