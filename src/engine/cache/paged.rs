//! The group of layers that keep something for every position: attention's keys and values, and the final states.

use super::group::{Group, Placement};
use super::pool::PagePool;
use super::prefix::PageDigest;
use crate::engine::ids::TenantId;
use crate::tensor::{PAGE_TOKENS, PageId};

pub struct PagedGroup;

fn cached_pages(pool: &PagePool, prefix: &[PageDigest]) -> impl Iterator<Item = PageId> {
    prefix.iter().map_while(|digest| pool.find(digest))
}

impl Group for PagedGroup {
    fn resumable(&self, pool: &PagePool, prefix: &[PageDigest]) -> usize {
        cached_pages(pool, prefix).count()
    }

    fn pages_to_resume(&self, pool: &PagePool, prefix: &[PageDigest], positions: usize) -> usize {
        positions.div_ceil(PAGE_TOKENS) - cached_pages(pool, prefix).filter(|&page| pool.holders(page) > 0).count()
    }

    fn resume(&self, pool: &mut PagePool, placement: &mut Placement, prefix: &[PageDigest]) {
        placement.pages = cached_pages(pool, prefix).collect();
        assert_eq!(placement.pages.len(), prefix.len(), "the prefix is resumable");
        placement.pages.iter().for_each(|&page| pool.share(page));
    }

    fn reserve(&self, pool: &mut PagePool, placement: &mut Placement, tenant: TenantId, positions: usize) -> usize {
        while placement.pages.len() * PAGE_TOKENS < positions {
            let Some(page) = pool.allocate(tenant) else { break };
            placement.pages.push(page);
        }
        positions.min(placement.pages.len() * PAGE_TOKENS)
    }

    fn publish(&self, pool: &mut PagePool, placement: &Placement, prefix: &[PageDigest], first_new: usize) {
        placement.pages.iter().zip(prefix).skip(first_new).for_each(|(&page, &digest)| pool.publish(page, digest));
    }

    /// Releases the last page first, so that a prefix is evicted from its end.
    fn truncate(&self, pool: &mut PagePool, placement: &mut Placement, positions: usize) {
        let kept = positions.div_ceil(PAGE_TOKENS).min(placement.pages.len());
        placement.pages.drain(kept..).rev().for_each(|page| pool.release(page));
    }

    fn unshared_pages(&self, pool: &PagePool, placement: &Placement) -> usize {
        placement.pages.iter().filter(|&&page| pool.holders(page) == 1).count()
    }
}
