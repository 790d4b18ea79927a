//! Tracks who holds each page of the KV cache, and which prefixes are still cached in pages that nobody holds.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};

use super::events::EventLog;
use super::prefix::PageDigest;
use crate::engine::ids::TenantId;
use crate::tensor::PageId;

#[derive(Default)]
struct Page {
    holders: usize,
    /// All the sequences that hold the page belong to this tenant.
    tenant: TenantId,
    /// The page's keys in the prefix cache: one if it is full, and one for each branch point inside it.
    digests: Vec<PageDigest>,
    /// The page's key in `PagePool::evictable`, while nobody holds it.
    released_at: u64,
}

pub struct PagePool {
    capacity: usize,
    /// The list grows on demand, as the memory behind the pages does.
    pages: Vec<Page>,
    free: Vec<PageId>,
    cached: HashMap<PageDigest, PageId>,
    /// Cached pages that nobody holds, least recently used first.
    evictable: BTreeMap<u64, PageId>,
    releases: u64,
    held: HashMap<TenantId, usize>,
    pub event_log: Option<EventLog>,
}

impl PagePool {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            pages: Vec::new(),
            free: Vec::new(),
            cached: HashMap::new(),
            evictable: BTreeMap::new(),
            releases: 0,
            held: HashMap::new(),
            event_log: None,
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn in_use(&self) -> usize {
        self.pages.len() - self.free.len() - self.evictable.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.in_use()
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
        let id = self.free.pop().or_else(|| Some(self.evictable.pop_first()?.1))?;
        self.unpublish(id);
        let page = &mut self.pages[id as usize];
        page.holders = 1;
        page.tenant = tenant;
        *self.held.entry(tenant).or_default() += 1;
        Some(id)
    }

    /// Adds a holder to a cached page, which the holder may only read.
    pub fn share(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        if page.holders == 0 {
            self.evictable.remove(&page.released_at).expect("an unheld cached page is evictable");
            *self.held.entry(page.tenant).or_default() += 1;
        }
        page.holders += 1;
    }

    /// Adds a page to the prefix cache, unless a page with the same digest is already there. The positions that the
    /// digest covers must never be written again.
    pub fn publish(&mut self, id: PageId, digest: PageDigest) {
        if let Entry::Vacant(entry) = self.cached.entry(digest) {
            entry.insert(id);
            self.pages[id as usize].digests.push(digest);
        }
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
        self.free.extend(std::mem::take(&mut self.evictable).into_values());
    }

    /// Frees the cached pages of a tenant that holds none.
    pub fn forget_tenant(&mut self, tenant: TenantId) {
        let owned: Vec<_> = self.evictable.extract_if(.., |_, id| self.pages[*id as usize].tenant == tenant).collect();
        for (_, id) in owned {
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
            self.releases += 1;
            page.released_at = self.releases;
            self.evictable.insert(self.releases, id);
        } else {
            self.free.push(id);
        }
    }
}
