//! A draft model's own cache, with the page numbers of the target's.
//!
//! So it needs no allocator: sequences share its pages when they share the target's, and lose them when preempted.
//! Each slot is marked with a hash of the tokens that it was computed for, which tells whether it is still of use.

use std::collections::HashMap;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Pages;
use crate::backend::Backend;
use crate::draft::seam::{DraftRequest, Job};
use crate::model::Decoder;
use crate::scheduler::SequenceId;
use crate::tensor::{Batch, PAGE_TOKENS, cache_slot};

#[derive(Default)]
pub struct Mirrored {
    /// By slot of the cache.
    marks: Vec<u64>,
    /// For each position of a sequence, the hash of its owner and its tokens up to there.
    trails: HashMap<SequenceId, Vec<u64>>,
}

fn followed_by(hash: u64, token: &u32) -> u64 {
    xxh3_64_with_seed(&token.to_le_bytes(), hash)
}

impl Mirrored {
    /// The first position that it lacks, or else the last, whose logits are needed.
    fn first_missing(&mut self, request: &DraftRequest) -> usize {
        let trail = self.trails.entry(request.id).or_default();
        for token in &request.tokens[trail.len()..] {
            trail.push(followed_by(trail.last().copied().unwrap_or(request.owner.scope), token));
        }
        let has = |position: usize| self.marks.get(cache_slot(request.pages, position)) == Some(&trail[position]);
        let last = request.tokens.len() - 1;
        let has_page = |page: &usize| has((page + 1) * PAGE_TOKENS - 1);
        let whole_pages = (0..last / PAGE_TOKENS).take_while(has_page).count();
        (whole_pages * PAGE_TOKENS..last).find(|&position| !has(position)).unwrap_or(last)
    }

    /// A page's last mark vouches for the whole page, so it goes when any other changes.
    fn mark(&mut self, slot: usize, hash: u64) {
        let page_end = (slot + 1).next_multiple_of(PAGE_TOKENS);
        if self.marks.len() < page_end {
            self.marks.resize(page_end, 0);
        }
        if self.marks[slot] != hash {
            self.marks[page_end - 1] = 0;
        }
        self.marks[slot] = hash;
    }
}

impl Pages for Mirrored {
    const DRAFTER: &str = "model";

    fn backlog(&mut self, request: &DraftRequest) -> Option<usize> {
        Some(request.tokens.len() - self.first_missing(request))
    }

    /// Slots are marked at once, so that a prefix is fed once for all the jobs of a pass that share it.
    fn feed<B: Backend>(&mut self, _: &mut Decoder<B>, job: &Job, batch: &mut Batch) -> bool {
        let (request @ &DraftRequest { id, tokens, pages, .. }, drafted) = (job.request, &job.draft.tokens);
        if let Some(&token) = drafted.last() {
            let position = tokens.len() + drafted.len() - 1;
            self.mark(
                cache_slot(pages, position),
                drafted.iter().fold(self.trails[&id][tokens.len() - 1], followed_by),
            );
            batch.push([token], position, pages, 1);
            return true;
        }
        let start = self.first_missing(request);
        let end = tokens.len().min(start + job.rows);
        (start..end).for_each(|position| self.mark(cache_slot(pages, position), self.trails[&id][position]));
        batch.push(tokens[start..end].iter().copied(), start, pages, usize::from(end == tokens.len()));
        end == tokens.len()
    }

    fn forget(&mut self, id: SequenceId) {
        self.trails.remove(&id);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::draft::seam::Owner;
    use crate::sampling::RowSampler;
    use crate::scheduler::TenantId;

    #[test]
    fn a_page_that_was_overwritten_only_in_the_middle_is_missed_from_there() {
        let (tokens, mut cache) = (Vec::from_iter(0..40), Mirrored::default());
        let request = DraftRequest {
            id: SequenceId(0),
            owner: Owner { tenant: TenantId(0), scope: 0 },
            tokens: &tokens,
            generated: 0,
            remaining: 9,
            computed: 0,
            pages: &[0, 1, 2],
            sampler: &RowSampler::new(Arc::default(), 0, &tokens),
            room: 3,
            allowance: 0,
        };
        assert_eq!(cache.first_missing(&request), 0);
        let trail = cache.trails[&request.id].clone();
        trail.iter().enumerate().for_each(|(slot, &hash)| cache.mark(slot, hash));
        assert_eq!(cache.first_missing(&request), 39);
        // As by a shorter sequence that had the page meanwhile, and began alike.
        cache.mark(20, 1);
        assert_eq!(cache.first_missing(&request), 20);
    }
}
