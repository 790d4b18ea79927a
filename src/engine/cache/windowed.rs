//! Manages one page table of sliding-window layers. A sequence holds only the pages for the window and one step's rows.
//! Earlier pages are released, and stay in the prefix cache.

use std::ops::Range;

use super::group::{Allocation, EndedStep, Group, count_unheld, fill, truncate};
use super::pool::{PagePool, Worth};
use super::prefix::{PageDigest, Prefix};
use crate::tensor::{PAGE_TOKENS, PageId};

pub struct WindowedGroup {
    /// The index of this group's table in `PageTable::windows`.
    pub table: usize,
    pub window: usize,
    pub step_rows: usize,
}

impl WindowedGroup {
    /// Returns the index of the first page that the row at `position` attends to.
    fn first_page(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window) / PAGE_TOKENS
    }

    /// Returns the indices of the pages that a step needs after `computed` of `known` tokens.
    fn needed(&self, computed: usize, known: usize) -> Range<usize> {
        self.first_page(computed)..known.min(computed + self.step_rows).div_ceil(PAGE_TOKENS)
    }

    fn find(&self, pool: &PagePool, digest: PageDigest) -> Option<PageId> {
        pool.find(&digest.of_window(self.table))
    }

    /// Returns the digests of the full pages that the row after `prefix` attends to.
    fn in_window<'a>(&self, prefix: Prefix<'a>) -> &'a [PageDigest] {
        &prefix.full_pages[self.first_page(prefix.tokens)..]
    }

    /// Returns the cached pages that the row after a resumable `prefix` attends to: the full ones, and the partial one.
    fn cached_pages(&self, pool: &PagePool, prefix: Prefix) -> (Vec<PageId>, Option<PageId>) {
        let find = |digest| self.find(pool, digest).expect("the prefix is resumable");
        (self.in_window(prefix).iter().copied().map(find).collect(), prefix.partial_page.map(find))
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

    fn has(&self, pool: &PagePool, prefix: Prefix) -> bool {
        prefix.partial_page.iter().chain(self.in_window(prefix)).all(|&digest| self.find(pool, digest).is_some())
    }

    fn pages_at(&self, pool: &PagePool, prefix: Prefix) -> Vec<PageId> {
        let partial_page = prefix.partial_page.and_then(|digest| self.find(pool, digest));
        self.pages_within(pool, self.in_window(prefix)).into_iter().chain(partial_page).collect()
    }

    fn pages_within(&self, pool: &PagePool, prefix: &[PageDigest]) -> Vec<PageId> {
        prefix.iter().filter_map(|&digest| self.find(pool, digest)).collect()
    }

    fn pages_to_resume(&self, pool: &PagePool, prefix: Prefix, known: usize) -> usize {
        let (full, partial) = self.cached_pages(pool, prefix);
        let own_pages = self.needed(prefix.tokens, known).len() - full.len();
        own_pages + count_unheld(pool, full.into_iter().chain(partial))
    }

    fn resume(&self, pool: &mut PagePool, allocation: &mut Allocation) {
        let (full, partial) = self.cached_pages(pool, allocation.digests.prefix(allocation.computed));
        full.iter().chain(&partial).for_each(|&page| pool.share(page));
        allocation.page_table.windows.push([vec![0; self.first_page(allocation.computed)], full].concat());
        if let Some(page) = partial {
            allocation.partial_pages.push((Some(self.table), page));
        }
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
            pool.republish(page, digest.of_window(self.table), Worth::Spare);
        }
        for branch in allocation.digests.branches(allocation.computed + 1..computed + 1) {
            if let Some(digest) = branch.partial_page {
                pool.publish(pages[branch.full_pages.len()], digest.of_window(self.table));
            }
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
