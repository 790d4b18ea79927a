//! Chooses which snapshots and sliding windows to keep. A prefix can be resumed only where they are cached, but most of
//! them would save few tokens, because an earlier one is near.
//!
//! A conversation keeps one just before the end of its latest prompt, where its next turn can resume whatever the chat
//! template does to the reply. It keeps a later one only if that saves enough tokens for its pages. All others are
//! spare, and are evicted first.

use std::collections::{HashMap, HashSet, VecDeque};

use super::group::{Allocation, Group, resumable_pages};
use super::pool::{PagePool, Worth};
use super::prefix::{PageDigest, Prefix};
use crate::tensor::{PAGE_TOKENS, PageId};

/// The policy for the groups beside the main table.
pub struct Retention {
    /// The number of page tables, and so the number of pages that a page of ordinary tokens takes.
    tables: usize,
    /// The pool's clock when a sequence last ended, by the digest at its [`Allocation::next_turn`].
    ended_at: HashMap<PageDigest, u64>,
    oldest_first: VecDeque<PageDigest>,
}

type Groups<'a> = &'a [Box<dyn Group>];

fn pages_at(groups: Groups, pool: &PagePool, prefix: Prefix) -> Vec<PageId> {
    groups.iter().flat_map(|group| group.pages_at(pool, prefix)).collect()
}

/// Returns the longest prefix within `tokens` from which all the groups can resume.
fn latest<'a>(groups: Groups, pool: &PagePool, allocation: &'a Allocation, tokens: usize) -> Prefix<'a> {
    let pages = allocation.digests.within(tokens);
    Prefix::of_pages(&pages[..resumable_pages(groups, pool, pages)])
}

fn keep(groups: Groups, pool: &mut PagePool, prefix: Prefix, worth: Worth) {
    pages_at(groups, pool, prefix).into_iter().for_each(|page| pool.set_worth(page, worth));
}

impl Retention {
    pub fn new(tables: usize) -> Self {
        Self { tables, ended_at: HashMap::new(), oldest_first: VecDeque::new() }
    }

    /// Makes spare what the sequence's earlier turns left, unless other conversations begin with it too.
    pub fn resumed(&self, groups: Groups, pool: &mut PagePool, allocation: &mut Allocation) {
        let hit = allocation.digests.prefix(allocation.computed);
        let last_page = hit.digest().and_then(|digest| pool.find(&digest));
        if last_page.is_some_and(|page| pool.count_resume(page) > 1) {
            keep(groups, pool, hit, Worth::Shared);
        }
        for page in Vec::from_iter(groups.iter().flat_map(|group| group.pages_within(pool, hit.full_pages))) {
            pool.set_worth(page, Worth::Spare);
        }
        if allocation.next_turn() <= allocation.computed {
            keep(groups, pool, latest(groups, pool, allocation, allocation.next_turn()), Worth::Needed);
        }

        let missed = &allocation.digests.within(usize::MAX)[hit.full_pages.len()..];
        let last_turn = missed.iter().rev().find_map(|digest| self.ended_at.get(digest));
        allocation.is_late = last_turn.is_some_and(|&ended| !pool.has_room_before(ended, missed.len()));
    }

    /// Returns true if `pages` save `tokens` of computation at least as cheaply as the pages of ordinary tokens do.
    fn pays(&self, pages: usize, tokens: usize) -> bool {
        pages * PAGE_TOKENS <= tokens * self.tables
    }

    /// Keeps the places to resume from that a step has passed on its way to `computed`.
    pub fn advanced(&self, groups: Groups, pool: &mut PagePool, allocation: &Allocation, computed: usize) {
        let passed = allocation.computed + 1..computed + 1;
        for branch in allocation.digests.branches(passed.clone()) {
            keep(groups, pool, branch, Worth::Shared);
        }
        if allocation.is_late {
            return;
        }
        if passed.contains(&allocation.branch) {
            let branch = allocation.digests.prefix(allocation.branch);
            if self.pays(pages_at(groups, pool, branch).len(), branch.tokens - allocation.hit) {
                keep(groups, pool, branch, Worth::Needed);
            }
        }
        if passed.contains(&allocation.next_turn()) {
            keep(groups, pool, allocation.digests.prefix(allocation.next_turn()), Worth::Needed);
        }
    }

    /// Sets the worth of what a sequence leaves in the cache. Call it before releasing the sequence's pages.
    ///
    /// Under LRU, conversations that take turns and don't all fit would each evict the one that comes next. So one that
    /// came back too late for a hit leaves only spare pages, and the others keep their hits.
    pub fn ending(&mut self, groups: Groups, pool: &mut PagePool, allocation: &Allocation) {
        let reached = allocation.next_turn().min(allocation.computed);
        if let Some(&digest) = allocation.digests.within(reached).last() {
            self.remember(digest, pool);
        }
        let next_turn = latest(groups, pool, allocation, reached);
        let worth = if allocation.is_late { Worth::Spare } else { Worth::Needed };
        let end = latest(groups, pool, allocation, allocation.computed);
        let kept: HashSet<_> = pages_at(groups, pool, next_turn).into_iter().collect();
        let further = pages_at(groups, pool, end).into_iter().filter(|page| !kept.contains(page)).count();
        if self.pays(further, end.tokens.saturating_sub(next_turn.tokens)) {
            keep(groups, pool, end, worth);
        }
        keep(groups, pool, next_turn, worth);
        for (index, &page) in allocation.page_table.pages.iter().enumerate() {
            pool.set_worth(page, if index < allocation.hit / PAGE_TOKENS { Worth::Needed } else { worth });
        }
    }

    fn remember(&mut self, digest: PageDigest, pool: &PagePool) {
        if self.ended_at.insert(digest, pool.clock()).is_none() {
            self.oldest_first.push_back(digest);
        }
        if self.oldest_first.len() > pool.capacity()
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.ended_at.remove(&oldest);
        }
    }

    pub fn forget(&mut self) {
        self.ended_at.clear();
        self.oldest_first.clear();
    }
}
