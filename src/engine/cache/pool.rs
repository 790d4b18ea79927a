//! Tracks who holds each page of the KV cache, and which prefixes are still cached in pages that nobody holds.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};

use super::events::EventLog;
use super::prefix::PageDigest;
use crate::engine::ids::TenantId;
use crate::tensor::PageId;

/// A cache that has overflowed keeps one page in this many for spare pages. Otherwise, once old prefixes had filled it,
/// no prompt could resume in the middle of another.
const SPARE_PART: usize = 16;
/// This many spare snapshots may be in flight at once. The part is kept only if it can hold them.
const SNAPSHOTS_IN_FLIGHT: usize = 4;

/// How much a cached page is likely to save.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Worth {
    /// Spare pages are evicted before all others.
    Spare,
    #[default]
    Needed,
    /// Several sequences resume from the page, so none of them can make it spare.
    Shared,
}

#[derive(Default)]
struct Page {
    holders: usize,
    /// All the sequences that hold the page belong to this tenant.
    tenant: TenantId,
    /// The page's keys in the prefix cache: one if it is full, and one for each branch point inside it.
    digests: Vec<PageDigest>,
    /// The pool's clock when the page was last released.
    released_at: u64,
    worth: Worth,
    /// The number of cache hits that ended with this page.
    resumes: usize,
}

pub struct PagePool {
    capacity: usize,
    /// The number of pages that are kept for spare ones, once a needed page has been evicted.
    spare_part: usize,
    /// The list grows on demand, as the memory behind the pages does.
    pages: Vec<Page>,
    free: Vec<PageId>,
    cached: HashMap<PageDigest, PageId>,
    /// Cached pages that nobody holds, least recently used first. Those that are spare are apart from the others.
    needed: BTreeMap<u64, PageId>,
    spare: BTreeMap<u64, PageId>,
    /// This counts the releases of cached pages.
    clock: u64,
    has_evicted_needed: bool,
    held: HashMap<TenantId, usize>,
    pub event_log: Option<EventLog>,
}

impl PagePool {
    pub fn new(capacity: usize, snapshot_pages: usize) -> Self {
        let spare_part = capacity / SPARE_PART;
        Self {
            capacity,
            spare_part: if spare_part >= SNAPSHOTS_IN_FLIGHT * snapshot_pages { spare_part } else { 0 },
            pages: Vec::new(),
            free: Vec::new(),
            cached: HashMap::new(),
            needed: BTreeMap::new(),
            spare: BTreeMap::new(),
            clock: 0,
            has_evicted_needed: false,
            held: HashMap::new(),
            event_log: None,
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn in_use(&self) -> usize {
        self.pages.len() - self.free.len() - self.needed.len() - self.spare.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.in_use()
    }

    /// Returns true if a spare snapshot of `count` pages can be allocated without harm to needed ones.
    pub fn has_room_for_spare(&self, count: usize) -> bool {
        let has_kept_room = self.kept_for_spare() > 0 && self.available() >= count;
        // A needed allocation of the same size may follow before these pages are released.
        has_kept_room || self.available() - self.needed.len() >= 2 * count
    }

    fn kept_for_spare(&self) -> usize {
        if self.has_evicted_needed { self.spare_part } else { 0 }
    }

    pub fn clock(&self) -> u64 {
        self.clock
    }

    /// Returns true if `count` pages could be allocated without evicting a needed page that was used after `clock`.
    pub fn has_room_before(&self, clock: u64, count: usize) -> bool {
        let unused = self.available() - self.needed.len() - self.spare.len();
        unused + self.needed.range(..clock).take(count).count() >= count
    }

    pub fn held_by(&self, tenant: TenantId) -> usize {
        self.held.get(&tenant).copied().unwrap_or(0)
    }

    pub fn holders(&self, page: PageId) -> usize {
        self.pages[page as usize].holders
    }

    pub fn find(&self, digest: &PageDigest) -> Option<PageId> {
        self.cached.get(digest).copied()
    }

    /// Returns a page to write to, or `None` if all are held. A cached page is evicted only if no other is free.
    pub fn allocate(&mut self, tenant: TenantId) -> Option<PageId> {
        if self.free.is_empty() && self.pages.len() < self.capacity {
            self.free.push(self.pages.len() as PageId);
            self.pages.push(Page::default());
        }
        let id = self.free.pop().or_else(|| self.evict())?;
        self.pages[id as usize] = Page { holders: 1, tenant, ..Page::default() };
        *self.held.entry(tenant).or_default() += 1;
        Some(id)
    }

    fn evict(&mut self) -> Option<PageId> {
        let takes_spare = self.spare.len() > self.kept_for_spare() || self.needed.is_empty();
        let (_, id) = if takes_spare { self.spare.pop_first() } else { self.needed.pop_first() }?;
        self.has_evicted_needed |= !takes_spare;
        self.unpublish(id);
        Some(id)
    }

    fn queue_of(&mut self, id: PageId) -> &mut BTreeMap<u64, PageId> {
        if self.pages[id as usize].worth == Worth::Spare { &mut self.spare } else { &mut self.needed }
    }

    fn enqueue(&mut self, id: PageId) {
        self.clock += 1;
        let now = self.clock;
        self.pages[id as usize].released_at = now;
        self.queue_of(id).insert(now, id);
    }

    fn dequeue(&mut self, id: PageId) {
        let released_at = self.pages[id as usize].released_at;
        self.queue_of(id).remove(&released_at).expect("an unheld cached page is evictable");
    }

    /// Sets the worth of a page that is held or cached, unless it is shared. That counts as a use of the page.
    pub fn set_worth(&mut self, id: PageId, worth: Worth) {
        let Page { holders, worth: before, .. } = self.pages[id as usize];
        if worth == Worth::Spare && before != Worth::Needed {
            return;
        }
        if holders == 0 {
            self.dequeue(id);
        }
        self.pages[id as usize].worth = if before == Worth::Shared { before } else { worth };
        if holders == 0 {
            self.enqueue(id);
        }
    }

    /// Counts a cache hit that ends with the page, and returns how many there have been.
    pub fn count_resume(&mut self, id: PageId) -> usize {
        self.pages[id as usize].resumes += 1;
        self.pages[id as usize].resumes
    }

    /// Adds a holder to a cached page, which the holder may only read.
    pub fn share(&mut self, id: PageId) {
        let Page { holders, tenant, .. } = self.pages[id as usize];
        if holders == 0 {
            self.dequeue(id);
            *self.held.entry(tenant).or_default() += 1;
        }
        self.pages[id as usize].holders += 1;
    }

    /// Adds a page to the prefix cache, unless a page with the same digest is already there. The positions that the
    /// digest covers must never be written again.
    pub fn publish(&mut self, id: PageId, digest: PageDigest) {
        if let Entry::Vacant(entry) = self.cached.entry(digest) {
            entry.insert(id);
            self.pages[id as usize].digests.push(digest);
        }
    }

    /// Like [`Self::publish`], for a page that may have been computed again although it was cached. The older copy is
    /// freed, because it would be evicted long before the pages that follow it.
    pub fn republish(&mut self, id: PageId, digest: PageDigest, worth: Worth) {
        self.pages[id as usize].worth = worth;
        if let Some(old) = self.find(&digest)
            && let Page { holders: 0, digests, worth: old_worth, .. } = &self.pages[old as usize]
            && digests.len() == 1
        {
            if *old_worth != Worth::Spare {
                self.pages[id as usize].worth = *old_worth;
            }
            self.dequeue(old);
            self.unpublish(old);
            self.free.push(old);
        }
        self.publish(id, digest);
    }

    fn unpublish(&mut self, id: PageId) {
        for digest in self.pages[id as usize].digests.drain(..) {
            self.cached.remove(&digest);
            if let Some(log) = &mut self.event_log {
                log.removed(digest);
            }
        }
    }

    /// Removes every page from the prefix cache. A sequence that holds a page keeps it.
    pub fn unpublish_all(&mut self) {
        if let Some(log) = &mut self.event_log {
            log.cleared();
        }
        self.cached.drain().for_each(|(_, id)| self.pages[id as usize].digests.clear());
        for queue in [&mut self.spare, &mut self.needed] {
            self.free.extend(std::mem::take(queue).into_values());
        }
        self.has_evicted_needed = false;
    }

    /// Frees the cached pages of a tenant that holds none.
    pub fn forget_tenant(&mut self, tenant: TenantId) {
        let cached = self.spare.values().chain(self.needed.values()).copied();
        for id in Vec::from_iter(cached.filter(|&id| self.pages[id as usize].tenant == tenant)) {
            self.dequeue(id);
            self.unpublish(id);
            self.free.push(id);
        }
        self.held.remove(&tenant);
    }

    pub fn release(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        page.holders = page.holders.checked_sub(1).expect("a page is released once by each holder");
        if page.holders > 0 {
            return;
        }
        *self.held.entry(page.tenant).or_default() -= 1;
        if !page.digests.is_empty() {
            self.enqueue(id);
        } else {
            self.free.push(id);
        }
    }
}
