//! Manages the state of recurrent layers. Each sequence has its own state, so a prefix is a cache hit only where a
//! snapshot was taken.
//!
//! A snapshot is a copy of the state at the end of a page or at a branch point. Its pages are cached under digests that
//! are derived from the digest of the prefix.

use std::collections::BTreeSet;
use std::ops::Range;

use super::group::{Allocation, BegunStep, EndedStep, Group, count_unheld, fill, truncate};
use super::pool::{PagePool, Worth};
use super::prefix::{PageDigest, Prefix};
use crate::tensor::{LOGGED_ROWS, PAGE_TOKENS, PageId, PageTable, StateSlots};

/// A snapshot is taken every this many tokens, which bounds the recomputation after a preemption or for a chat's next
/// turn.
const SNAPSHOT_INTERVAL: usize = 256;
/// A prompt gets a snapshot at the end of each of this many final pages. The last snapshot serves the prompt's other
/// choices. The one before it serves prompts that differ only near the end, such as a chat's next turn.
const LAST_PAGES: usize = 2;

pub struct RecurrentGroup {
    pub state_pages: usize,
    pub log_pages: usize,
}

impl RecurrentGroup {
    /// Returns the pages of the snapshot after `prefix`, if all are cached. The empty prefix needs none.
    fn snapshot(&self, pool: &PagePool, prefix: Prefix) -> Option<Vec<PageId>> {
        let Some(last) = prefix.digest() else { return Some(Vec::new()) };
        (0..self.state_pages).map(|part| pool.find(&last.of_snapshot(part))).collect()
    }

    /// Allocates pages for the snapshots that are due in a step. A snapshot that the step doesn't reach stays reserved
    /// for the next step.
    fn reserve_snapshots(&self, pool: &mut PagePool, allocation: &mut Allocation, step: &BegunStep) {
        let next_turn = allocation.next_turn();
        let Allocation { tenant, digests, page_table, hit, branch, is_late, .. } = allocation;
        let BegunStep { committed, positions, known } = step;
        let snapshots = &mut page_table.state.snapshots;
        let last_pages = if known - positions.start > 1 { (known - 1) / PAGE_TOKENS } else { 0 };
        let reserved = snapshots.last().map_or(0, |(position, _)| *position);
        let due = reserved.max(*committed) + 1..positions.end + 1;
        let is_wanted = |&position: &usize| {
            let pages = position / PAGE_TOKENS;
            position.is_multiple_of(SNAPSHOT_INTERVAL)
                || [*branch, next_turn].contains(&position)
                || (pages..pages + LAST_PAGES).contains(&last_pages)
        };
        let page_ends = (due.start.next_multiple_of(PAGE_TOKENS)..due.end).step_by(PAGE_TOKENS).filter(is_wanted);
        let branch_points = digests.branches(due).map(|branch| branch.tokens);
        for position in BTreeSet::from_iter(page_ends.chain(branch_points)) {
            let prefix = digests.prefix(position);
            // A page whose tokens are still being sampled has no digest to look up.
            let is_cached = prefix.tokens == position && self.has(pool, prefix);
            let is_far_branch = position == *branch && position - *hit >= self.state_pages * PAGE_TOKENS;
            let serves_later_request = !*is_late && (position == next_turn || is_far_branch);
            let is_needed = serves_later_request || digests.branches(position..position + 1).next().is_some();
            let has_room = if is_needed {
                pool.available() >= self.state_pages
            } else {
                pool.has_room_for_spare(self.state_pages)
            };
            if has_room && !is_cached {
                let mut copy = Vec::new();
                fill(pool, *tenant, &mut copy, self.state_pages);
                snapshots.push((position, copy));
            }
        }
    }
}

impl Group for RecurrentGroup {
    fn resumable(&self, pool: &PagePool, prefix: &[PageDigest]) -> usize {
        (1..=prefix.len()).rfind(|&pages| self.has(pool, Prefix::of_pages(&prefix[..pages]))).unwrap_or(0)
    }

    fn has(&self, pool: &PagePool, prefix: Prefix) -> bool {
        self.snapshot(pool, prefix).is_some()
    }

    fn pages_at(&self, pool: &PagePool, prefix: Prefix) -> Vec<PageId> {
        self.snapshot(pool, prefix).unwrap_or_default()
    }

    fn pages_within(&self, pool: &PagePool, prefix: &[PageDigest]) -> Vec<PageId> {
        (1..=prefix.len()).flat_map(|pages| self.pages_at(pool, Prefix::of_pages(&prefix[..pages]))).collect()
    }

    fn pages_to_resume(&self, pool: &PagePool, prefix: Prefix, _: usize) -> usize {
        self.state_pages + count_unheld(pool, self.pages_at(pool, prefix))
    }

    fn resume(&self, pool: &mut PagePool, Allocation { digests, page_table, computed, .. }: &mut Allocation) {
        let source = self.snapshot(pool, digests.prefix(*computed)).expect("the prefix is resumable");
        source.iter().for_each(|&page| pool.share(page));
        page_table.state = StateSlots { source, position: *computed, ..StateSlots::default() };
    }

    fn reserve(&self, pool: &mut PagePool, allocation: &mut Allocation, _: Range<usize>) -> bool {
        fill(pool, allocation.tenant, &mut allocation.page_table.state.pages, self.state_pages)
    }

    fn reserve_drafts(&self, pool: &mut PagePool, allocation: &mut Allocation, _: usize, wanted: usize) -> usize {
        let log = &mut allocation.page_table.state.log;
        let has_log = wanted > 0
            && log.len() + pool.available() >= self.log_pages
            && fill(pool, allocation.tenant, log, self.log_pages);
        if has_log { wanted.min(LOGGED_ROWS) } else { 0 }
    }

    fn begin_step(
        &self,
        pool: &mut PagePool,
        allocation: &mut Allocation,
        step: &BegunStep,
        page_table: &mut PageTable,
    ) {
        if allocation.digests.are_kept() {
            self.reserve_snapshots(pool, allocation, step);
        }
        let held = &allocation.page_table.state;
        let state = &mut page_table.state;
        let span = step.committed + 1..=step.positions.end;
        state.position = step.committed;
        state.committed = step.positions.end;
        state.snapshots = held.snapshots.iter().filter(|(position, _)| span.contains(position)).cloned().collect();
        if held.position < step.committed {
            // The in-flight step already copies the state from the source snapshot, so this step must not.
            state.source.clear();
        }
    }

    fn keep(&self, pool: &mut PagePool, Allocation { digests, page_table, .. }: &mut Allocation, step: &EndedStep) {
        let state = &mut page_table.state;
        let previous_position = std::mem::replace(&mut state.position, step.committed);
        if previous_position < step.committed {
            truncate(pool, &mut state.source, 0);
        }
        for (position, mut pages) in state.snapshots.extract_if(.., |(position, _)| *position <= step.committed) {
            let digest = digests.prefix(position).digest().expect("a snapshot follows a token");
            pages
                .iter()
                .enumerate()
                .for_each(|(part, &page)| pool.republish(page, digest.of_snapshot(part), Worth::Spare));
            truncate(pool, &mut pages, 0);
        }
    }

    fn held(&self, allocation: &Allocation) -> Vec<PageId> {
        let StateSlots { pages, log, source, snapshots, .. } = &allocation.page_table.state;
        [source, pages, log].into_iter().chain(snapshots.iter().map(|(_, pages)| pages)).flatten().copied().collect()
    }
}
