//! Manages one page table of sliding-window layers. A sequence holds only the pages for the window and one step's rows.
//! Earlier pages are released, and stay in the prefix cache.

use std::ops::Range;

use super::group::{Allocation, EndedStep, Group, fill, truncate};
use super::pool::PagePool;
use super::prefix::PageDigest;
use crate::tensor::{PAGE_TOKENS, PageId, WINDOWED_STEP_ROWS};

pub struct WindowedGroup {
    /// The index of this group's table in `PageTable::windows`.
    pub table: usize,
    pub window: usize,
}

impl WindowedGroup {
    /// Returns the index of the first page that the row at `position` attends to.
    fn first_page(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window) / PAGE_TOKENS
    }

    /// Returns the indices of the pages that a step needs after `computed` of `known` tokens.
    fn needed(&self, computed: usize, known: usize) -> Range<usize> {
        self.first_page(computed)..known.min(computed + WINDOWED_STEP_ROWS).div_ceil(PAGE_TOKENS)
    }

    fn find(&self, pool: &PagePool, digest: PageDigest) -> Option<PageId> {
        pool.find(&digest.of_window(self.table))
    }

    /// Yields the cached pages that the row after a resumable `prefix` attends to.
    fn pages_in_window(&self, pool: &PagePool, prefix: &[PageDigest]) -> impl Iterator<Item = PageId> {
        let digests = &prefix[self.first_page(prefix.len() * PAGE_TOKENS)..];
        digests.iter().map(move |&digest| self.find(pool, digest).expect("the prefix is resumable"))
    }
}

impl Group for WindowedGroup {
    fn resumable(&self, pool: &PagePool, prefix: &[PageDigest]) -> usize {
        let mut end = prefix.len();
        // A prefix can't be resumed if its window lacks a page, so the next candidate ends just before that page.
        while let Some(missing) =
            (self.first_page(end * PAGE_TOKENS)..end).find(|&page| self.find(pool, prefix[page]).is_none())
        {
            end = missing;
        }
        end
    }

    fn pages_to_resume(&self, pool: &PagePool, prefix: &[PageDigest], known: usize) -> usize {
        let held = self.pages_in_window(pool, prefix).filter(|&page| pool.holders(page) > 0).count();
        self.needed(prefix.len() * PAGE_TOKENS, known).len() - held
    }

    fn resume(&self, pool: &mut PagePool, Allocation { digests, page_table, computed, .. }: &mut Allocation) {
        let cached: Vec<_> = self.pages_in_window(pool, digests.within(*computed)).collect();
        cached.iter().for_each(|&page| pool.share(page));
        page_table.windows.push([vec![0; self.first_page(*computed)], cached].concat());
    }

    fn reserve(&self, pool: &mut PagePool, allocation: &mut Allocation, unplanned: Range<usize>) -> bool {
        let count = self.needed(unplanned.start, unplanned.end).end;
        fill(pool, allocation.tenant, &mut allocation.page_table.windows[self.table], count)
    }

    fn reserve_drafts(&self, pool: &mut PagePool, allocation: &mut Allocation, known: usize, wanted: usize) -> usize {
        let pages = &mut allocation.page_table.windows[self.table];
        fill(pool, allocation.tenant, pages, (known + wanted).div_ceil(PAGE_TOKENS));
        wanted.min(pages.len() * PAGE_TOKENS - known)
    }

    fn keep(&self, pool: &mut PagePool, allocation: &mut Allocation, &EndedStep { computed, reach, .. }: &EndedStep) {
        let pages = &mut allocation.page_table.windows[self.table];
        let full = pages.iter().zip(allocation.digests.within(computed)).skip(allocation.computed / PAGE_TOKENS);
        for (&page, digest) in full {
            pool.publish(page, digest.of_window(self.table));
        }
        let left_window = self.first_page(allocation.computed)..self.first_page(computed);
        for &page in &pages[left_window] {
            pool.release(page);
        }
        truncate(pool, pages, reach.div_ceil(PAGE_TOKENS));
    }

    fn held(&self, allocation: &Allocation) -> Vec<PageId> {
        let pages = allocation.page_table.windows.get(self.table);
        pages.map_or_else(Vec::new, |pages| pages[self.first_page(allocation.computed)..].to_vec())
    }
}
