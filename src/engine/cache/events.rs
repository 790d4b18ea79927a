//! A log of the full pages that enter and leave the prefix cache, for routers that send a request to its prefix.

use std::collections::HashSet;
use std::ops::Range;

use sha2::{Digest, Sha256};

use super::prefix::PageDigest;
use crate::tensor::PAGE_TOKENS;

#[derive(Debug, PartialEq)]
pub enum CacheEvent {
    /// Consecutive pages of one sequence. `parent` is the hash of the page before them, if there is one.
    Stored {
        hashes: Vec<u64>,
        parent: Option<u64>,
        tokens: Vec<u32>,
        adapter: Option<String>,
    },
    Removed {
        hashes: Vec<u64>,
    },
    Cleared,
}

/// Says that a sequence's pages are logged.
pub struct Announcement {
    /// The name of the sequence's adapter.
    pub adapter: Option<String>,
}

pub struct EventLog {
    /// A page's digest covers its tenant, so hashes are keyed. Otherwise a reader could test whose page it is.
    secret: [u8; 32],
    announced: HashSet<PageDigest>,
    events: Vec<CacheEvent>,
}

impl EventLog {
    pub fn new() -> Self {
        Self { secret: rand::random(), announced: HashSet::new(), events: Vec::new() }
    }

    fn hash(&self, digest: PageDigest) -> u64 {
        let keyed: [u8; 32] = Sha256::new_with_prefix(self.secret).chain_update(digest.bytes()).finalize().into();
        u64::from_le_bytes(keyed.as_chunks().0[0])
    }

    /// Logs those of a sequence's `pages` that the log doesn't have yet. `digests` and `tokens` begin at its first page.
    pub fn stored(&mut self, announcement: &Announcement, digests: &[PageDigest], tokens: &[u32], pages: Range<usize>) {
        let new_pages = Vec::from_iter(pages.filter(|&page| self.announced.insert(digests[page])));
        for run in new_pages.chunk_by(|page, next| page + 1 == *next) {
            let first = run[0];
            self.events.push(CacheEvent::Stored {
                hashes: run.iter().map(|&page| self.hash(digests[page])).collect(),
                parent: first.checked_sub(1).map(|page| self.hash(digests[page])),
                tokens: tokens[first * PAGE_TOKENS..][..run.len() * PAGE_TOKENS].to_vec(),
                adapter: announcement.adapter.clone(),
            });
        }
    }

    pub fn removed(&mut self, digest: PageDigest) {
        if !self.announced.remove(&digest) {
            return;
        }
        let hash = self.hash(digest);
        match self.events.last_mut() {
            Some(CacheEvent::Removed { hashes }) => hashes.push(hash),
            _ => self.events.push(CacheEvent::Removed { hashes: vec![hash] }),
        }
    }

    pub fn cleared(&mut self) {
        self.announced.clear();
        self.events.push(CacheEvent::Cleared);
    }

    pub fn take(&mut self) -> Vec<CacheEvent> {
        std::mem::take(&mut self.events)
    }
}
