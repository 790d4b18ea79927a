//! The cache as the scheduler sees it. It speaks of tokens and counts of pages, and never of a kind of layer.

use std::collections::{HashMap, HashSet};

use super::group::{Group, Placement};
use super::paged::PagedGroup;
use super::pool::PagePool;
use super::prefix::{CacheScope, PageDigest, PrefixDigests};
use crate::engine::ids::{SequenceId, TenantId};
use crate::tensor::PAGE_TOKENS;

/// Describes how much of a sequence is in the prefix cache, and so need not be computed.
#[derive(Debug, PartialEq)]
pub struct Resumable {
    pub tokens: usize,
    /// True if the step being planned computes this prefix's next page for another sequence.
    pub grows_this_step: bool,
}

struct Entry {
    tenant: TenantId,
    digests: PrefixDigests,
    placement: Placement,
    /// The placement holds the layers' results for this many positions.
    computed: usize,
    /// The placement has room for this many positions.
    reserved: usize,
}

pub struct Cache {
    pool: PagePool,
    groups: Vec<Box<dyn Group>>,
    entries: HashMap<SequenceId, Entry>,
    reuses_prefixes: bool,
    /// Sequences of the step that is being planned are about to compute these pages.
    expected: HashSet<PageDigest>,
}

impl Cache {
    pub fn new(pages: usize, reuses_prefixes: bool) -> Self {
        let (entries, expected) = Default::default();
        Self { pool: PagePool::new(pages), groups: vec![Box::new(PagedGroup)], entries, reuses_prefixes, expected }
    }

    pub fn add(&mut self, id: SequenceId, tenant: TenantId, scope: CacheScope) {
        let digests = PrefixDigests::new(self.reuses_prefixes.then_some(scope), tenant);
        self.entries.insert(id, Entry { tenant, digests, placement: Placement::default(), computed: 0, reserved: 0 });
    }

    /// Ends a sequence. Its full pages stay for later ones, until their memory is needed.
    pub fn remove(&mut self, id: SequenceId) {
        self.release(id);
        self.entries.remove(&id);
    }

    /// Says how much of `tokens` every group of layers can resume. The last token never counts, as its row is needed.
    pub fn resumable(&mut self, id: SequenceId, tokens: &[u32]) -> Resumable {
        let entry = entry_mut(&mut self.entries, id);
        entry.digests.update(tokens);
        let reusable = entry.digests.within(tokens.len() - 1);
        let mut prefix = reusable;
        // One group's answer may be a length that another can't resume from, so they are asked until all agree.
        let mut agreeing = 0;
        for group in self.groups.iter().cycle() {
            let pages = group.resumable(&self.pool, prefix);
            (agreeing, prefix) = (if pages < prefix.len() { 1 } else { agreeing + 1 }, &prefix[..pages]);
            if agreeing == self.groups.len() {
                break;
            }
        }
        Resumable {
            tokens: prefix.len() * PAGE_TOKENS,
            grows_this_step: reusable.get(prefix.len()).is_some_and(|next| self.expected.contains(next)),
        }
    }

    /// Counts the unheld pages that it takes to resume a sequence, with room for all of its `known_tokens`.
    pub fn pages_to_resume(&self, id: SequenceId, resumable: &Resumable, known_tokens: usize) -> usize {
        let prefix = self.entries[&id].digests.within(resumable.tokens);
        self.groups.iter().map(|group| group.pages_to_resume(&self.pool, prefix, known_tokens)).sum()
    }

    /// Starts a sequence that holds nothing, after as many tokens as [`Self::resumable`] gave.
    pub fn resume(&mut self, id: SequenceId, resumable: &Resumable) {
        let entry = entry_mut(&mut self.entries, id);
        (entry.computed, entry.reserved) = (resumable.tokens, resumable.tokens);
        for group in &self.groups {
            group.resume(&mut self.pool, &mut entry.placement, entry.digests.within(resumable.tokens));
        }
    }

    /// Makes room for up to `positions` out of pages that nobody holds, and returns how many there is room for.
    pub fn reserve(&mut self, id: SequenceId, positions: usize) -> usize {
        let Entry { tenant, placement, reserved, .. } = entry_mut(&mut self.entries, id);
        let room =
            self.groups.iter().fold(positions, |room, group| group.reserve(&mut self.pool, placement, *tenant, room));
        *reserved = room.max(*reserved);
        room
    }

    /// Keeps what was computed for the first `computed` of `tokens`, and drops the rows of rejected drafts after them.
    pub fn keep(&mut self, id: SequenceId, tokens: &[u32], computed: usize) {
        let entry = entry_mut(&mut self.entries, id);
        assert!(computed <= entry.reserved);
        entry.digests.update(tokens);
        for group in &self.groups {
            group.publish(
                &mut self.pool,
                &entry.placement,
                entry.digests.within(computed),
                entry.computed / PAGE_TOKENS,
            );
            group.truncate(&mut self.pool, &mut entry.placement, tokens.len());
        }
        (entry.computed, entry.reserved) = (computed, entry.reserved.min(tokens.len()));
    }

    /// Releases all the pages that a sequence holds. The sequence may be resumed later.
    pub fn release(&mut self, id: SequenceId) {
        let entry = entry_mut(&mut self.entries, id);
        self.groups.iter().for_each(|group| group.truncate(&mut self.pool, &mut entry.placement, 0));
        (entry.computed, entry.reserved) = (0, 0);
    }

    pub fn begin_plan(&mut self) {
        self.expected.clear();
    }

    /// Notes that the sequence is in the step that is being planned, so that others can wait for its pages.
    pub fn expect(&mut self, id: SequenceId) {
        let Entry { digests, computed, .. } = &self.entries[&id];
        self.expected.extend(digests.within(usize::MAX).iter().skip(computed / PAGE_TOKENS));
    }

    pub fn placement(&self, id: SequenceId) -> &Placement {
        &self.entries[&id].placement
    }

    /// Counts the pages that preempting the sequence would make available.
    pub fn unshared_pages(&self, id: SequenceId) -> usize {
        self.groups.iter().map(|group| group.unshared_pages(&self.pool, self.placement(id))).sum()
    }

    /// Lends the pool read-only, for its counts of pages.
    pub fn pool(&self) -> &PagePool {
        &self.pool
    }
}

fn entry_mut(entries: &mut HashMap<SequenceId, Entry>, id: SequenceId) -> &mut Entry {
    entries.get_mut(&id).expect("the sequence was added")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Layers that can go on only after certain counts of pages, as if they had snapshots there.
    struct Snapshots(&'static [usize]);

    impl Group for Snapshots {
        fn resumable(&self, _: &PagePool, prefix: &[PageDigest]) -> usize {
            self.0.iter().copied().filter(|&pages| pages <= prefix.len()).max().unwrap_or(0)
        }

        fn pages_to_resume(&self, _: &PagePool, _: &[PageDigest], _: usize) -> usize {
            1
        }

        fn resume(&self, _: &mut PagePool, _: &mut Placement, prefix: &[PageDigest]) {
            assert!(prefix.is_empty() || self.0.contains(&prefix.len()), "there is no snapshot to resume from");
        }

        fn reserve(&self, _: &mut PagePool, _: &mut Placement, _: TenantId, positions: usize) -> usize {
            positions
        }

        fn publish(&self, _: &mut PagePool, _: &Placement, _: &[PageDigest], _: usize) {}

        fn truncate(&self, _: &mut PagePool, _: &mut Placement, _: usize) {}

        fn unshared_pages(&self, _: &PagePool, _: &Placement) -> usize {
            0
        }
    }

    /// Computes `tokens` as the sequence `id`, keeps the first `kept`, and ends it. Returns the tokens that it could
    /// resume, and the pages that this took.
    fn run(cache: &mut Cache, id: u64, tokens: &[u32], kept: usize) -> (usize, usize) {
        let id = SequenceId(id);
        cache.add(id, TenantId(0), CacheScope::new(""));
        let resumable = cache.resumable(id, tokens);
        let pages = cache.pages_to_resume(id, &resumable, tokens.len());
        cache.resume(id, &resumable);
        assert_eq!(cache.reserve(id, tokens.len()), tokens.len());
        cache.keep(id, tokens, kept);
        cache.remove(id);
        (resumable.tokens, pages)
    }

    #[test]
    fn only_pages_that_were_kept_whole_can_be_resumed() {
        let (cache, tokens) = (&mut Cache::new(20, true), Vec::from_iter(0..100));
        assert_eq!(run(cache, 0, &tokens, 47).0, 0);
        assert_eq!(run(cache, 1, &tokens, 99).0, 32);
        assert_eq!(run(cache, 2, &tokens, 99).0, 96);
        assert_eq!(run(cache, 3, &tokens[..96], 95).0, 80, "the last token's row is needed");
    }

    #[test]
    fn a_prefix_is_resumed_where_every_group_can_go_on() {
        let (cache, tokens) = (&mut Cache::new(20, true), Vec::from_iter(0..200));
        run(cache, 0, &tokens, 6 * PAGE_TOKENS);
        // The pages allow 6. From there the second group falls back to 5, the third to 4, and the second to 2.
        cache.groups.extend([Snapshots(&[2, 5, 9]), Snapshots(&[2, 4, 6])].map(|group| Box::new(group) as _));
        let wanted = (2 * PAGE_TOKENS, 13 + 1 + 1);
        assert_eq!(run(cache, 1, &tokens, 199), wanted);
    }
}
