//! The interface between the cache and each kind of layer.

use super::pool::PagePool;
use super::prefix::{PageDigest, PrefixDigests};
use crate::engine::ids::TenantId;
use crate::tensor::{PageId, Placement};

/// One sequence's part of the cache. Each group fills in its own part of the placement.
pub struct Holding {
    pub tenant: TenantId,
    pub digests: PrefixDigests,
    pub placement: Placement,
    /// The placement holds the layers' results for this many positions.
    pub computed: usize,
    /// Up to here, the sequence's tokens are those of an earlier one.
    pub branch: usize,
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
    fn resume(&self, pool: &mut PagePool, holding: &mut Holding);
    /// Makes room for the next step's rows of `known` tokens, and returns false if it couldn't.
    fn reserve(&self, pool: &mut PagePool, holding: &mut Holding, known: usize) -> bool;
    /// Makes room for up to `wanted` drafts after `known` tokens, and returns how many there is room for.
    fn reserve_drafts(&self, pool: &mut PagePool, holding: &mut Holding, known: usize, wanted: usize) -> usize;
    /// Prepares a step that computes the `known` tokens up to `end`.
    fn begin_step(&self, _pool: &mut PagePool, _holding: &mut Holding, _end: usize, _known: usize) {}
    /// Ends a step that raised the holding's positions to `computed`. It offers what is final to later sequences, and
    /// releases what `known` tokens don't need.
    fn keep(&self, pool: &mut PagePool, holding: &mut Holding, computed: usize, known: usize);
    /// Lists the pages that the sequence holds. The last is to be evicted first.
    fn held(&self, holding: &Holding) -> Vec<PageId>;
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
