//! The main page table, which covers every position. Its pages hold the final hidden states, and the keys and values of
//! the full-attention layers.

use std::ops::Range;

use super::group::{Allocation, EndedStep, Group, count_unheld, fill, truncate};
use super::pool::{PagePool, Worth};
use super::prefix::{PageDigest, Prefix};
use crate::tensor::{PAGE_TOKENS, PageId};

pub struct PagedGroup;

fn cached_pages(pool: &PagePool, prefix: &[PageDigest]) -> impl Iterator<Item = PageId> {
    prefix.iter().map_while(|digest| pool.find(digest))
}

fn partial_page(pool: &PagePool, prefix: Prefix) -> Option<PageId> {
    pool.find(&prefix.partial_page?)
}

impl Group for PagedGroup {
    fn resumable(&self, pool: &PagePool, prefix: &[PageDigest]) -> usize {
        cached_pages(pool, prefix).count()
    }

    fn has(&self, pool: &PagePool, prefix: Prefix) -> bool {
        prefix.partial_page.iter().chain(prefix.full_pages).all(|digest| pool.find(digest).is_some())
    }

    fn pages_to_resume(&self, pool: &PagePool, prefix: Prefix, known: usize) -> usize {
        let shared = cached_pages(pool, prefix.full_pages).chain(partial_page(pool, prefix));
        known.div_ceil(PAGE_TOKENS) - prefix.full_pages.len() + count_unheld(pool, shared)
    }

    fn resume(&self, pool: &mut PagePool, allocation: &mut Allocation) {
        let prefix = allocation.digests.prefix(allocation.computed);
        assert!(prefix.tokens == allocation.computed && self.has(pool, prefix), "the prefix is resumable");
        let partial = partial_page(pool, prefix);
        allocation.page_table.pages = cached_pages(pool, prefix.full_pages).collect();
        allocation.page_table.pages.iter().chain(&partial).for_each(|&page| pool.share(page));
        if let Some(page) = partial {
            allocation.partial_pages.push((None, page));
        }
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
        for (index, (&page, &digest)) in full.enumerate().skip(allocation.computed / PAGE_TOKENS) {
            match index < allocation.branch / PAGE_TOKENS {
                true => pool.republish(page, digest, Worth::Needed),
                false => pool.publish(page, digest),
            }
        }
        for branch in allocation.digests.branches(allocation.computed + 1..computed + 1) {
            if let Some(digest) = branch.partial_page {
                pool.publish(allocation.page_table.pages[branch.full_pages.len()], digest);
            }
        }
        truncate(pool, &mut allocation.page_table.pages, reach.div_ceil(PAGE_TOKENS));
    }

    fn held(&self, allocation: &Allocation) -> Vec<PageId> {
        allocation.page_table.pages.clone()
    }
}
