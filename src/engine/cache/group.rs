//! The interface between the cache and each kind of layer.

use std::ops::Range;

use super::pool::PagePool;
use super::prefix::{PageDigest, PrefixDigests};
use crate::engine::ids::TenantId;
use crate::tensor::{PageId, PageTable};

/// One sequence's part of the cache. Each group fills in its own part of the placement.
pub struct Allocation {
    pub tenant: TenantId,
    pub digests: PrefixDigests,
    pub page_table: PageTable,
    /// The placement holds the layers' results for this many positions.
    pub computed: usize,
    /// Up to here, the sequence's tokens are those of an earlier one.
    pub branch: usize,
}

/// A sequence's part in the step that is being planned. The step before it may still be under way.
pub struct BegunStep {
    /// The known tokens of the sequence's last step end here. Kept drafts lie between this and `positions`.
    pub committed: usize,
    /// If the step feeds a token that is still being decided, these and `known` are the most that they can be.
    pub positions: Range<usize>,
    pub known: usize,
}

/// What a step has done for a sequence.
pub struct EndedStep {
    /// The step's known tokens end here.
    pub committed: usize,
    /// Its kept drafts end here.
    pub computed: usize,
    /// The sequence needs room for this many positions: its tokens, and the drafts of a step that is already planned.
    pub reach: usize,
}

/// Manages the memory of the layers that keep their past in the same way.
///
/// All groups draw on one pool, so a tenant's share counts all that it holds. A prefix is given as its pages' digests.
pub trait Group: Send {
    /// Returns the most pages of `prefix` after which these layers could go on.
    fn resumable(&self, pool: &PagePool, prefix: &[PageDigest]) -> usize;
    /// Counts the unheld pages that it takes to resume after `prefix` and reserve for `known` tokens.
    fn pages_to_resume(&self, pool: &PagePool, prefix: &[PageDigest], known: usize) -> usize;
    /// Makes the sequence a holder of what is cached for its computed positions, which must be resumable.
    fn resume(&self, pool: &mut PagePool, allocation: &mut Allocation);
    /// Makes room for the next step's rows, which are the first of `unplanned`, and returns false if it couldn't.
    fn reserve(&self, pool: &mut PagePool, allocation: &mut Allocation, unplanned: Range<usize>) -> bool;
    /// Makes room for up to `wanted` drafts after `known` tokens, and returns how many there is room for.
    fn reserve_drafts(&self, pool: &mut PagePool, allocation: &mut Allocation, known: usize, wanted: usize) -> usize;
    /// Prepares a step, and adapts its copy of the holding's placement.
    fn begin_step(&self, _: &mut PagePool, _: &mut Allocation, _: &BegunStep, _: &mut PageTable) {}
    /// Offers what the step made final to later sequences, and releases what is no longer needed.
    fn keep(&self, pool: &mut PagePool, allocation: &mut Allocation, step: &EndedStep);
    /// Lists the pages that the sequence holds. The last is to be evicted first.
    fn held(&self, allocation: &Allocation) -> Vec<PageId>;
}

/// Adds pages that nobody holds to `pages` until it has `count`, and returns false if they run out.
pub fn fill(pool: &mut PagePool, tenant: TenantId, pages: &mut Vec<PageId>, count: usize) -> bool {
    pages.extend((pages.len()..count).map_while(|_| pool.allocate(tenant)));
    pages.len() >= count
}

/// Releases all but the first `count` of `pages`. The last goes first, so that a prefix is evicted from its end.
pub fn truncate(pool: &mut PagePool, pages: &mut Vec<PageId>, count: usize) {
    pages.drain(count.min(pages.len())..).rev().for_each(|page| pool.release(page));
}
