//! The scheduler's interface to the KV cache. It deals in tokens and page counts, and hides the kinds of layers.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::events::{Announcement, CacheEvent, EventLog};
use super::group::{Allocation, BegunStep, EndedStep, Group, PageCopy, resumable_pages};
use super::paged::PagedGroup;
use super::pool::PagePool;
use super::prefix::{CacheScope, PageDigest, PrefixDigests};
use super::recurrent::RecurrentGroup;
use super::retention::Retention;
use super::windowed::WindowedGroup;
use crate::engine::ids::{SequenceId, TenantId};
use crate::engine::request::Prompt;
use crate::tensor::{PAGE_TOKENS, PageGroups, PageId, PageTable};

/// Describes how much of a sequence is in the prefix cache, and so need not be computed.
#[derive(Debug, PartialEq)]
pub struct Resumable {
    pub tokens: usize,
    /// True if the cache hit will soon be longer, because a scheduled or in-flight step computes more of the prefix for
    /// another sequence.
    pub grows_this_step: bool,
    /// The length of the cache hit in the main table. It exceeds `tokens` if another group can't resume from there.
    shared_tokens: usize,
}

pub struct Cache {
    pool: PagePool,
    shape: PageGroups,
    groups: Vec<Box<dyn Group>>,
    /// A model that has only the main table needs no more than LRU.
    retention: Option<Retention>,
    allocations: HashMap<SequenceId, Allocation>,
    reuses_prefixes: bool,
    /// The pages that scheduled or in-flight steps are about to compute, each with a sequence that computes it.
    expected: HashMap<PageDigest, SequenceId>,
    /// The sequences whose pages go into the pool's log of events.
    announcements: HashMap<SequenceId, Announcement>,
}

impl Cache {
    pub fn new(pages: usize, shape: PageGroups, reuses_prefixes: bool) -> Self {
        let mut groups: Vec<Box<dyn Group>> = vec![Box::new(PagedGroup)];
        for (table, &window) in shape.windows.iter().enumerate() {
            groups.push(Box::new(WindowedGroup { table, window, step_rows: shape.step_rows() }));
        }
        if shape.state_pages > 0 {
            groups.push(Box::new(RecurrentGroup { state_pages: shape.state_pages, log_pages: shape.log_pages }));
        }
        Self {
            pool: PagePool::new(pages, shape.state_pages),
            retention: (!shape.is_plain()).then(|| Retention::new(shape.tables())),
            shape,
            groups,
            allocations: HashMap::new(),
            reuses_prefixes,
            expected: HashMap::new(),
            announcements: HashMap::new(),
        }
    }

    /// Returns true if a sequence of `positions` could run alone.
    pub fn fits(&self, positions: usize) -> bool {
        self.shape.pages_for(positions) <= self.pool.capacity()
    }

    /// Returns the most known tokens of one sequence that a step may compute.
    pub fn step_rows(&self) -> usize {
        if self.shape.windows.is_empty() { usize::MAX } else { self.shape.step_rows() }
    }

    /// Adds a sequence. Its `branch_points` are the lengths of the prefixes that it shares with others of its request,
    /// in ascending order. It can resume at each of them, even inside a page. Such a sequence uses the prefix cache
    /// even if that is turned off, so its scope must then be private to its request.
    pub fn add(
        &mut self,
        id: SequenceId,
        tenant: TenantId,
        scope: CacheScope,
        prompt: Prompt,
        branch_points: Arc<[usize]>,
    ) {
        let shares = self.reuses_prefixes || !branch_points.is_empty();
        let allocation = Allocation {
            tenant,
            digests: PrefixDigests::new(shares.then_some(scope), tenant, prompt, branch_points),
            page_table: PageTable::default(),
            computed: 0,
            hit: 0,
            is_late: false,
            branch: 0,
            partial_pages: Vec::new(),
        };
        self.allocations.insert(id, allocation);
    }

    /// Removes a sequence. Its full pages stay in the prefix cache until they are evicted.
    pub fn remove(&mut self, id: SequenceId) {
        self.release(id);
        self.allocations.remove(&id);
        self.announcements.remove(&id);
    }

    pub fn start_event_log(&mut self) {
        self.pool.event_log = Some(EventLog::new());
    }

    /// Makes the sequence's pages go into the log of events, if there is one.
    pub fn announce(&mut self, id: SequenceId, announcement: Announcement) {
        if self.pool.event_log.is_some() {
            self.announcements.insert(id, announcement);
        }
    }

    pub fn take_events(&mut self) -> Vec<CacheEvent> {
        self.pool.event_log.as_mut().map_or(Vec::new(), EventLog::take)
    }

    /// Selects LongRoPE's long or short factors for a sequence that holds no pages. Sequences share pages only if they
    /// use the same factors.
    pub fn set_long_rope(&mut self, id: SequenceId, is_long: bool) {
        allocation_mut(&mut self.allocations, id).digests.set_long_rope(is_long);
    }

    /// Finds the longest prefix of `tokens` that is a cache hit for every group. The last token never counts, because
    /// it must be computed to get its logits.
    pub fn resumable(&mut self, id: SequenceId, tokens: &[u32]) -> Resumable {
        allocation_mut(&mut self.allocations, id).digests.update(tokens);
        self.ask_to_keep_prompt(id);
        let allocation = &self.allocations[&id];
        let reusable = allocation.digests.within(tokens.len() - 1);
        let shared = PagedGroup.resumable(&self.pool, reusable);
        let prefix = &reusable[..resumable_pages(&self.groups[1..], &self.pool, &reusable[..shared])];
        // Waiting helps if a step is about to compute the first page that the main table lacks. If another group
        // shortened the hit, it also helps if a step is about to compute the last page of the main table's hit.
        let first_awaited = shared - usize::from(prefix.len() < shared);
        let awaited = &reusable[first_awaited..reusable.len().min(shared + 1)];
        let mut resumable = Resumable {
            tokens: prefix.len() * PAGE_TOKENS,
            grows_this_step: awaited.iter().any(|page| self.expected.contains_key(page)),
            shared_tokens: shared * PAGE_TOKENS,
        };
        // Until it has copied a partial page, a sequence holds one more page in each table.
        if self.shape.pages_for(tokens.len()) + self.shape.tables() > self.pool.capacity() {
            return resumable;
        }
        for branch in allocation.digests.branches(resumable.tokens + 1..tokens.len()).rev() {
            if self.groups.iter().all(|group| group.has(&self.pool, branch)) {
                resumable.tokens = branch.tokens;
                break;
            }
            resumable.grows_this_step |= branch.digest().is_some_and(|digest| self.expected.contains_key(&digest));
        }
        resumable
    }

    /// If another sequence is computing this one's prompt, makes it keep a place to resume from even if it came late.
    /// Otherwise each rollout of a group would compute the whole prompt.
    fn ask_to_keep_prompt(&mut self, id: SequenceId) {
        let waiting = &self.allocations[&id];
        let last_page = waiting.digests.within(waiting.next_turn()).last();
        let computing = last_page.and_then(|page| self.expected.get(page));
        if let Some(allocation) = computing.and_then(|other| self.allocations.get_mut(other)) {
            allocation.is_late = false;
        }
    }

    /// Counts the available pages needed to resume a sequence and to reserve room for its `known` tokens.
    pub fn pages_to_resume(&self, id: SequenceId, resumable: &Resumable, known: usize) -> usize {
        let prefix = self.allocations[&id].digests.prefix(resumable.tokens);
        self.groups.iter().map(|group| group.pages_to_resume(&self.pool, prefix, known)).sum()
    }

    /// Starts a sequence that holds no pages from the cache hit that [`Self::resumable`] found.
    pub fn resume(&mut self, id: SequenceId, resumable: &Resumable) {
        let allocation = allocation_mut(&mut self.allocations, id);
        allocation.computed = resumable.tokens;
        allocation.hit = resumable.tokens;
        allocation.branch = resumable.shared_tokens;
        self.groups.iter().for_each(|group| group.resume(&mut self.pool, allocation));
        if let Some(retention) = &self.retention {
            retention.resumed(&self.groups[1..], &mut self.pool, allocation);
        }
    }

    /// Allocates available pages so that the sequence can continue with the `unplanned` positions. Returns false if
    /// there are too few.
    pub fn reserve(&mut self, id: SequenceId, unplanned: Range<usize>) -> bool {
        let allocation = allocation_mut(&mut self.allocations, id);
        self.groups.iter().all(|group| group.reserve(&mut self.pool, allocation, unplanned.clone()))
    }

    /// Makes room for up to `wanted` drafts after `known` tokens, and returns how many there is room for.
    pub fn reserve_drafts(&mut self, id: SequenceId, known: usize, wanted: usize) -> usize {
        let allocation = allocation_mut(&mut self.allocations, id);
        let mut room = wanted;
        for group in &self.groups {
            room = group.reserve_drafts(&mut self.pool, allocation, known, room);
        }
        room
    }

    /// Returns the copies that the sequence's next step must begin with. Their sources are released at once. That is
    /// safe once a plan has started all its sequences, because a step makes its copies before it writes anything else.
    pub fn take_copies(&mut self, id: SequenceId) -> Vec<PageCopy> {
        let Allocation { partial_pages, page_table, computed, .. } = allocation_mut(&mut self.allocations, id);
        let mut copies = Vec::new();
        for (table, from) in partial_pages.drain(..) {
            let own_pages = table.map_or(&page_table.pages, |table| &page_table.windows[table]);
            copies.push(PageCopy { table, from, to: own_pages[*computed / PAGE_TOKENS] });
            self.pool.release(from);
        }
        copies
    }

    pub fn begin_step(&mut self, id: SequenceId, step: &BegunStep) -> PageTable {
        let allocation = allocation_mut(&mut self.allocations, id);
        let mut page_table = allocation.page_table.clone();
        self.groups.iter().for_each(|group| group.begin_step(&mut self.pool, allocation, step, &mut page_table));
        page_table
    }

    /// Keeps what a step computed for `tokens`, and drops the rows of rejected drafts after them.
    pub fn keep(&mut self, id: SequenceId, tokens: &[u32], step: &EndedStep) {
        let allocation = allocation_mut(&mut self.allocations, id);
        assert!(step.computed <= allocation.page_table.pages.len() * PAGE_TOKENS);
        allocation.digests.update(tokens);
        self.groups.iter().for_each(|group| group.keep(&mut self.pool, allocation, step));
        if let Some(retention) = &self.retention {
            retention.advanced(&self.groups[1..], &mut self.pool, allocation, step.computed);
        }
        if let Some((log, announcement)) = self.pool.event_log.as_mut().zip(self.announcements.get(&id)) {
            let digests = allocation.digests.within(step.computed);
            log.stored(announcement, digests, tokens, allocation.computed / PAGE_TOKENS..digests.len());
        }
        allocation.computed = step.computed;
    }

    /// Releases all the pages that a sequence holds. The sequence may be resumed later.
    pub fn release(&mut self, id: SequenceId) {
        if let Some(retention) = &mut self.retention {
            retention.ending(&self.groups[1..], &mut self.pool, &self.allocations[&id]);
        }
        self.held(id).into_iter().rev().for_each(|page| self.pool.release(page));
        let allocation = allocation_mut(&mut self.allocations, id);
        allocation.page_table = PageTable::default();
        allocation.partial_pages.clear();
        allocation.computed = 0;
    }

    /// Empties the prefix cache. Running sequences keep their pages.
    pub fn forget_prefixes(&mut self) {
        self.pool.unpublish_all();
        self.retention.iter_mut().for_each(Retention::forget);
    }

    pub fn forget_tenant(&mut self, tenant: TenantId) {
        self.pool.forget_tenant(tenant);
    }

    pub fn begin_plan(&mut self) {
        self.expected.clear();
    }

    /// Records that the sequence is in a scheduled or in-flight step, so that other sequences can wait for its pages.
    pub fn expect(&mut self, id: SequenceId) {
        let Allocation { digests, computed, .. } = &self.allocations[&id];
        let full_pages = digests.within(usize::MAX).iter().copied().skip(computed / PAGE_TOKENS);
        let partial_pages = digests.branches(computed + 1..usize::MAX).filter_map(|branch| branch.partial_page);
        self.expected.extend(full_pages.chain(partial_pages).map(|page| (page, id)));
    }

    pub fn held(&self, id: SequenceId) -> Vec<PageId> {
        let allocation = &self.allocations[&id];
        let partial_pages = allocation.partial_pages.iter().map(|&(_, page)| page);
        self.groups.iter().flat_map(|group| group.held(allocation)).chain(partial_pages).collect()
    }

    /// Counts the pages that a sequence holds for positions after its `known` tokens.
    pub fn pages_beyond(&self, id: SequenceId, known: usize) -> usize {
        let PageTable { pages, windows, .. } = &self.allocations[&id].page_table;
        windows.iter().chain([pages]).map(|table| table.len().saturating_sub(known.div_ceil(PAGE_TOKENS))).sum()
    }

    /// Counts the pages that preempting the sequence would make available.
    pub fn unshared_pages(&self, id: SequenceId) -> usize {
        self.held(id).into_iter().filter(|&page| self.pool.holders(page) == 1).count()
    }

    /// Returns the pool, so that the scheduler can read its page counts.
    pub fn pool(&self) -> &PagePool {
        &self.pool
    }
}

fn allocation_mut(allocations: &mut HashMap<SequenceId, Allocation>, id: SequenceId) -> &mut Allocation {
    allocations.get_mut(&id).expect("the sequence was added")
}
