//! The main table, which keeps something for every position: the final states, and keys and values without a window.

use std::ops::Range;

use super::group::{EndedStep, Group, Holding, fill, truncate};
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

    fn resume(&self, pool: &mut PagePool, Holding { digests, placement, computed, .. }: &mut Holding) {
        placement.pages = cached_pages(pool, digests.within(*computed)).collect();
        assert_eq!(placement.pages.len() * PAGE_TOKENS, *computed, "the prefix is resumable");
        placement.pages.iter().for_each(|&page| pool.share(page));
    }

    fn reserve(&self, pool: &mut PagePool, holding: &mut Holding, unplanned: Range<usize>) -> bool {
        fill(pool, holding.tenant, &mut holding.placement.pages, unplanned.end.div_ceil(PAGE_TOKENS))
    }

    fn reserve_drafts(&self, pool: &mut PagePool, holding: &mut Holding, known: usize, wanted: usize) -> usize {
        self.reserve(pool, holding, known..known + wanted);
        wanted.min(holding.placement.pages.len() * PAGE_TOKENS - known)
    }

    fn keep(&self, pool: &mut PagePool, holding: &mut Holding, &EndedStep { computed, reach, .. }: &EndedStep) {
        let full = holding.placement.pages.iter().zip(holding.digests.within(computed));
        full.skip(holding.computed / PAGE_TOKENS).for_each(|(&page, &digest)| pool.publish(page, digest));
        truncate(pool, &mut holding.placement.pages, reach.div_ceil(PAGE_TOKENS));
    }

    fn held(&self, holding: &Holding) -> Vec<PageId> {
        holding.placement.pages.clone()
    }
}
