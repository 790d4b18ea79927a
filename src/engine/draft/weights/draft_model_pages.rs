//! A draft model's own KV cache, which uses the same page numbers as the target's.
//!
//! The cache needs no allocator: sequences share its pages when they share the target's, and lose them when preempted.
//! Each slot is marked with a hash of the tokens that it was computed for, which tells whether it is still valid.

use std::collections::HashMap;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::recurrent_states::DraftStates;
use crate::engine::draft::drafter::CachedSequence;
use crate::engine::ids::SequenceId;
use crate::tensor::{Batch, LOGGED_ROWS, PAGE_TOKENS, PageTable, cache_slot};

pub struct DraftModelPages {
    /// For each slot of the cache, the hash of the prefix that the slot was computed for.
    marks: Vec<u64>,
    /// For each position of a sequence, the hash of its cache scope and its tokens up to that position.
    prefix_hashes: HashMap<SequenceId, Vec<u64>>,
    states: Option<DraftStates>,
}

fn followed_by(hash: u64, token: &u32) -> u64 {
    xxh3_64_with_seed(&token.to_le_bytes(), hash)
}

impl DraftModelPages {
    pub fn new(states: Option<DraftStates>) -> Self {
        Self { marks: Vec::new(), prefix_hashes: HashMap::new(), states }
    }

    /// Returns the first position that this cache lacks, or else the last position, whose logits are needed.
    fn first_missing(&mut self, sequence: CachedSequence) -> usize {
        let hashes = self.prefix_hashes.entry(sequence.id).or_default();
        for token in &sequence.tokens[hashes.len()..] {
            hashes.push(followed_by(hashes.last().copied().unwrap_or(sequence.scope), token));
        }
        let has = |position: usize| {
            self.marks.get(cache_slot(&sequence.page_table.pages, position)) == Some(&hashes[position])
        };
        let last = sequence.tokens.len() - 1;
        let has_page = |page: &usize| has((page + 1) * PAGE_TOKENS - 1);
        let whole_pages = (0..last / PAGE_TOKENS).take_while(has_page).count();
        (whole_pages * PAGE_TOKENS..last).find(|&position| !has(position)).unwrap_or(last)
    }

    /// Marks a slot with a prefix hash. A valid mark in a page's last slot stands for the whole page, so that mark is
    /// cleared when any other mark in the page changes.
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

    /// Returns the first position that the draft model must run, or `None` if it can't run this sequence.
    fn start(&mut self, sequence: CachedSequence) -> Option<usize> {
        let cached = self.first_missing(sequence);
        self.states.as_ref().map_or(Some(cached), |states| states.start(sequence.id, cached))
    }

    pub fn backlog(&mut self, sequence: CachedSequence) -> Option<usize> {
        Some(sequence.tokens.len() - self.start(sequence)?)
    }

    /// Adds the draft model's next rows to `batch`, and returns true if the last of them has logits. Slots are marked
    /// before the pass runs, so that a prefix is fed only once for all the sequences that share it.
    pub fn push_rows(&mut self, sequence: CachedSequence, drafted: &[u32], max_rows: usize, batch: &mut Batch) -> bool {
        let id = sequence.id;
        let tokens = sequence.tokens;
        let pages = &sequence.page_table.pages[..];
        let page_table_with = |state: Option<_>| PageTable {
            pages: pages.to_vec(),
            windows: Vec::new(),
            state: state.unwrap_or_default(),
            uses_long_rope: sequence.page_table.uses_long_rope,
            rope_shift: 0,
        };
        if let Some(&token) = drafted.last() {
            if self.states.is_some() && drafted.len() > LOGGED_ROWS {
                return false;
            }
            let position = tokens.len() + drafted.len() - 1;
            let hash = drafted.iter().fold(self.prefix_hashes[&id][tokens.len() - 1], followed_by);
            self.mark(cache_slot(pages, position), hash);
            let page_table = page_table_with(self.states.as_ref().map(|states| states.for_draft(id)));
            batch.push_paged([token], position, &page_table, 1);
            return true;
        }
        let Some(start) = self.start(sequence).filter(|_| max_rows > 0) else { return false };
        let end = tokens.len().min(start + max_rows);
        for position in start..end {
            let hash = self.prefix_hashes[&id][position];
            self.mark(cache_slot(pages, position), hash);
        }
        let page_table = page_table_with(self.states.as_mut().map(|states| states.for_known(id, start, end)));
        batch.push_paged(tokens[start..end].iter().copied(), start, &page_table, usize::from(end == tokens.len()));
        end == tokens.len()
    }

    pub fn forget(&mut self, id: SequenceId) {
        self.prefix_hashes.remove(&id);
        if let Some(states) = &mut self.states {
            states.forget(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_that_was_overwritten_only_in_the_middle_is_missed_from_there() {
        let tokens = Vec::from_iter(0..40);
        let mut cache = DraftModelPages::new(None);
        let page_table = &PageTable { pages: vec![0, 1, 2], ..PageTable::default() };
        let sequence = CachedSequence { id: SequenceId(0), scope: 0, tokens: &tokens, computed: 0, page_table };
        assert_eq!(cache.first_missing(sequence), 0);
        let hashes = cache.prefix_hashes[&sequence.id].clone();
        hashes.iter().enumerate().for_each(|(slot, &hash)| cache.mark(slot, hash));
        assert_eq!(cache.first_missing(sequence), 39);
        // This mark stands for a shorter sequence with the same prefix, which used the page in the meantime.
        cache.mark(20, 1);
        assert_eq!(cache.first_missing(sequence), 20);
    }
}
