//! The main table, which keeps something for every position: the final states, and keys and values without a window.

use std::ops::Range;

use super::group::{Allocation, EndedStep, Group, fill, truncate};
use super::pool::PagePool;
use super::prefix::PageDigest;
use crate::tensor::{PAGE_TOKENS, PageId};

pub struct PagedGroup;

fn cached_pages(pool: &PagePool, prefix: &[PageDigest]) -> impl Iterator<Item = PageId> {
    prefix.iter().map_while(|digest| pool.find(digest))
}

impl Group for PagedGroup {
    fn resumable(&self, pool: &PagePool, prefix: &[PageDigest]) -> usize {
        cached_pages(pool, prefix).count()
    }

    fn pages_to_resume(&self, pool: &PagePool, prefix: &[PageDigest], known: usize) -> usize {
        known.div_ceil(PAGE_TOKENS) - cached_pages(pool, prefix).filter(|&page| pool.holders(page) > 0).count()
    }

    fn resume(&self, pool: &mut PagePool, Allocation { digests, page_table, computed, .. }: &mut Allocation) {
        page_table.pages = cached_pages(pool, digests.within(*computed)).collect();
        assert_eq!(page_table.pages.len() * PAGE_TOKENS, *computed, "the prefix is resumable");
        page_table.pages.iter().for_each(|&page| pool.share(page));
    }

    fn reserve(&self, pool: &mut PagePool, allocation: &mut Allocation, unplanned: Range<usize>) -> bool {
        fill(pool, allocation.tenant, &mut allocation.page_table.pages, unplanned.end.div_ceil(PAGE_TOKENS))
    }

    fn reserve_drafts(&self, pool: &mut PagePool, allocation: &mut Allocation, known: usize, wanted: usize) -> usize {
        self.reserve(pool, allocation, known..known + wanted);
        wanted.min(allocation.page_table.pages.len() * PAGE_TOKENS - known)
    }

    fn keep(&self, pool: &mut PagePool, allocation: &mut Allocation, &EndedStep { computed, reach, .. }: &EndedStep) {
        let full = allocation.page_table.pages.iter().zip(allocation.digests.within(computed));
        full.skip(allocation.computed / PAGE_TOKENS).for_each(|(&page, &digest)| pool.publish(page, digest));
        truncate(pool, &mut allocation.page_table.pages, reach.div_ceil(PAGE_TOKENS));
    }

    fn held(&self, allocation: &Allocation) -> Vec<PageId> {
        allocation.page_table.pages.clone()
    }
}
