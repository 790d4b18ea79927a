//! The interface between the cache and each kind of layer.

use std::ops::Range;

use super::pool::PagePool;
use super::prefix::{PageDigest, Prefix, PrefixDigests};
use crate::engine::ids::TenantId;
use crate::tensor::{PAGE_TOKENS, PageId, PageTable};

/// The pages and cache state of one sequence. Each group fills in its own part of the page table.
pub struct Allocation {
    pub tenant: TenantId,
    pub digests: PrefixDigests,
    pub page_table: PageTable,
    /// The number of positions whose results are stored in the pages.
    pub computed: usize,
    /// The length of the cache hit that the sequence resumed from.
    pub hit: usize,
    /// True if the sequence continues a conversation that was evicted, and keeping it would evict others that
    /// have had a turn since.
    pub is_late: bool,
    /// The length of the prefix that this sequence shares with an earlier one. Recurrent layers take a snapshot there.
    pub branch: usize,
    /// The cached partial pages that the sequence resumed from and has yet to copy, each with its `PageCopy::table`.
    pub partial_pages: Vec<(Option<usize>, PageId)>,
}

impl Allocation {
    /// Returns the length of a prefix that a conversation's next turn will share. A chat template may rewrite the last
    /// few tokens of this prompt, so the prefix ends one page before the prompt's last full page does.
    pub fn next_turn(&self) -> usize {
        ((self.digests.prompt_length() - 1) / PAGE_TOKENS).saturating_sub(1) * PAGE_TOKENS
    }
}

/// A page that must be copied before a step. A sequence that resumes inside a page continues in its own copy of it.
#[derive(Debug)]
pub struct PageCopy {
    /// The index of a sliding-window table, or `None` for the main table.
    pub table: Option<usize>,
    pub from: PageId,
    pub to: PageId,
}

/// Describes one sequence in the step that is being scheduled. The previous step may still be in flight.
pub struct BegunStep {
    /// The end of the known tokens in the sequence's previous step. Accepted drafts lie between this and `positions`.
    pub committed: usize,
    /// The positions that the step computes. If its input token is still being sampled, these positions and `known` are
    /// upper bounds.
    pub positions: Range<usize>,
    pub known: usize,
}

/// Describes what a finished step computed for one sequence.
pub struct EndedStep {
    /// The end of the step's known tokens.
    pub committed: usize,
    /// The end of the step's accepted draft tokens.
    pub computed: usize,
    /// The number of positions that must stay allocated: the sequence's tokens, plus the drafts of a step that is
    /// already scheduled.
    pub reach: usize,
}

/// Manages the pages of one kind of layer: full attention, sliding window or recurrent. It corresponds to a KV cache
/// group in vLLM.
///
/// All groups allocate from one pool, so a tenant's share counts every page that it holds.
pub trait Group: Send {
    /// Returns the length, in pages, of the longest part of `prefix` that is a cache hit for these layers.
    fn resumable(&self, pool: &PagePool, prefix: &[PageDigest]) -> usize;
    /// Returns true if these layers can resume after exactly `prefix`, which may end inside a page.
    fn has(&self, pool: &PagePool, prefix: Prefix) -> bool;
    /// Lists the cached pages, apart from the main table's, that these layers need to resume after `prefix`.
    fn pages_at(&self, _: &PagePool, _: Prefix) -> Vec<PageId> {
        Vec::new()
    }
    /// Lists those that are cached for any part of `prefix`.
    fn pages_within(&self, _: &PagePool, _prefix: &[PageDigest]) -> Vec<PageId> {
        Vec::new()
    }
    /// Counts the available pages needed to resume after `prefix` and to reserve room for `known` tokens.
    fn pages_to_resume(&self, pool: &PagePool, prefix: Prefix, known: usize) -> usize;
    /// Takes a reference to the cached pages for the sequence's computed positions, which must be a cache hit.
    fn resume(&self, pool: &mut PagePool, allocation: &mut Allocation);
    /// Allocates pages for the next step's rows, which begin at the start of `unplanned`. Returns false if there are
    /// too few pages.
    fn reserve(&self, pool: &mut PagePool, allocation: &mut Allocation, unplanned: Range<usize>) -> bool;
    /// Makes room for up to `wanted` drafts after `known` tokens, and returns how many there is room for.
    fn reserve_drafts(&self, pool: &mut PagePool, allocation: &mut Allocation, known: usize, wanted: usize) -> usize;
    /// Prepares for a step, and adjusts the step's copy of the allocation's page table.
    fn begin_step(&self, _: &mut PagePool, _: &mut Allocation, _: &BegunStep, _: &mut PageTable) {}
    /// Adds the pages that the step completed to the prefix cache, and releases the pages that are no longer needed.
    fn keep(&self, pool: &mut PagePool, allocation: &mut Allocation, step: &EndedStep);
    /// Lists the pages that the sequence holds. The last is to be evicted first.
    fn held(&self, allocation: &Allocation) -> Vec<PageId>;
}

/// Returns the length, in pages, of the longest part of `prefix` that is a cache hit for all the groups.
pub fn resumable_pages(groups: &[Box<dyn Group>], pool: &PagePool, mut prefix: &[PageDigest]) -> usize {
    // One group's answer may be a length that another can't resume from, so they are asked until all agree.
    while let Some(pages) = groups.iter().map(|group| group.resumable(pool, prefix)).find(|&pages| pages < prefix.len())
    {
        prefix = &prefix[..pages];
    }
    prefix.len()
}

/// Counts the pages that a sequence would newly take from the available ones by sharing `pages`.
pub fn count_unheld(pool: &PagePool, pages: impl IntoIterator<Item = PageId>) -> usize {
    pages.into_iter().filter(|&page| pool.holders(page) == 0).count()
}

/// Allocates pages until `pages` has `count` of them. Returns false if the pool runs out.
pub fn fill(pool: &mut PagePool, tenant: TenantId, pages: &mut Vec<PageId>, count: usize) -> bool {
    pages.extend((pages.len()..count).map_while(|_| pool.allocate(tenant)));
    pages.len() >= count
}

/// Releases all but the first `count` of `pages`. The last goes first, so that a prefix is evicted from its end.
pub fn truncate(pool: &mut PagePool, pages: &mut Vec<PageId>, count: usize) {
    pages.drain(count.min(pages.len())..).rev().for_each(|page| pool.release(page));
}
