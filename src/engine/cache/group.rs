//! The interface between the cache and each kind of layer.

use super::pool::PagePool;
use super::prefix::PageDigest;
use crate::engine::ids::TenantId;
use crate::tensor::PageId;

/// Says where one sequence's memory is. Each group fills in its own part, and the scheduler only passes it on.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// Holds a page for each [`crate::tensor::PAGE_TOKENS`] positions, from the sequence's start.
    pub pages: Vec<PageId>,
}

/// Manages the memory of the layers that keep their past in the same way.
///
/// All groups draw on one pool, so a tenant's share counts all that it holds. A prefix is given as its pages' digests.
pub trait Group: Send {
    /// Returns the most pages of `prefix` after which these layers could go on.
    fn resumable(&self, pool: &PagePool, prefix: &[PageDigest]) -> usize;
    /// Counts the unheld pages that it takes to resume after `prefix` and have room for `positions`.
    fn pages_to_resume(&self, pool: &PagePool, prefix: &[PageDigest], positions: usize) -> usize;
    /// Makes the sequence a holder of what is cached for `prefix`, which must be resumable.
    fn resume(&self, pool: &mut PagePool, placement: &mut Placement, prefix: &[PageDigest]);
    /// Makes room for up to `positions`, and returns how many there is room for.
    fn reserve(&self, pool: &mut PagePool, placement: &mut Placement, tenant: TenantId, positions: usize) -> usize;
    /// Offers the pages of `prefix` from `first_new` on to later sequences. They won't be written again.
    fn publish(&self, pool: &mut PagePool, placement: &Placement, prefix: &[PageDigest], first_new: usize);
    /// Releases all the memory that the first `positions` don't need.
    fn truncate(&self, pool: &mut PagePool, placement: &mut Placement, positions: usize);
    /// Counts the pages that no other sequence holds.
    fn unshared_pages(&self, pool: &PagePool, placement: &Placement) -> usize;
}
