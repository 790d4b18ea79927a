//! The main page table, which covers every position. Its pages hold the final hidden states, and the keys and values of
//! the full-attention layers.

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
        let already_held = cached_pages(pool, prefix).filter(|&page| pool.holders(page) > 0).count();
        known.div_ceil(PAGE_TOKENS) - already_held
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
        for (&page, &digest) in full.skip(allocation.computed / PAGE_TOKENS) {
            pool.publish(page, digest);
        }
        truncate(pool, &mut allocation.page_table.pages, reach.div_ceil(PAGE_TOKENS));
    }

    fn held(&self, allocation: &Allocation) -> Vec<PageId> {
        allocation.page_table.pages.clone()
    }
}
