//! One sequence's tokens, pages and progress.

use std::ops::Range;

use super::pages::{PageDigest, PagePool};
use super::{NewSequence, SequenceId, Work};
use crate::tensor::{PAGE_TOKENS, PageId};

/// Scoring a cached position takes at most the head, which is about this much cheaper than a whole row.
const CACHED_SCORES_PER_TOKEN: usize = 8;

/// `computed <= planned <= tokens.len()`, and between steps `computed < tokens.len()`.
pub struct Sequence {
    tokens: Vec<u32>,
    max_len: usize,
    /// Positions whose keys and values are in `pages`.
    computed: usize,
    /// What `computed` will be after the step in progress, drafts aside.
    planned: usize,
    /// The prompt positions that are still to be scored. Preemption doesn't undo scoring.
    unscored: Range<usize>,
    /// Empty while it waits.
    pages: Vec<PageId>,
    /// None without a prefix cache.
    scope: Option<PageDigest>,
    /// One for each full page of `tokens`, if there is a scope.
    digests: Vec<PageDigest>,
    has_run: bool,
}

impl Sequence {
    pub fn new(new: NewSequence, prefix_cache: bool) -> Self {
        Self {
            max_len: new.prompt.len() + new.max_tokens,
            unscored: 0..if new.scores_prompt { new.prompt.len() - 1 } else { 0 },
            tokens: new.prompt,
            computed: 0,
            planned: 0,
            pages: Vec::new(),
            scope: prefix_cache.then_some(new.scope.0),
            digests: Vec::new(),
            has_run: false,
        }
    }

    pub fn is_running(&self) -> bool {
        !self.pages.is_empty()
    }

    pub fn has_run(&self) -> bool {
        self.has_run
    }

    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }

    fn digest_full_pages(&mut self) {
        let Some(scope) = self.scope else { return };
        for tokens in self.tokens[self.digests.len() * PAGE_TOKENS..].chunks_exact(PAGE_TOKENS) {
            self.digests.push(self.digests.last().unwrap_or(&scope).followed_by(tokens));
        }
    }

    /// The pages that could come from the cache: not the last token's, whose row is needed.
    pub fn reusable_digests(&self) -> &[PageDigest] {
        &self.digests[..self.digests.len().min((self.tokens.len() - 1) / PAGE_TOKENS)]
    }

    pub fn digests_completed_by(&self, positions: &Range<usize>) -> &[PageDigest] {
        self.digests.get(positions.start / PAGE_TOKENS..positions.end / PAGE_TOKENS).unwrap_or_default()
    }

    pub fn cached_prefix(&mut self, pool: &PagePool) -> Vec<PageId> {
        self.digest_full_pages();
        self.reusable_digests().iter().map_while(|digest| pool.find(digest)).collect()
    }

    /// Takes `cached` and pages for the rest of its known tokens, or returns false and takes nothing.
    pub fn start(&mut self, cached: Vec<PageId>, pool: &mut PagePool) -> bool {
        let already_held = cached.iter().filter(|&&page| pool.holders(page) > 0).count();
        if self.tokens.len().div_ceil(PAGE_TOKENS) - already_held > pool.available() {
            return false;
        }
        cached.iter().for_each(|&page| pool.share(page));
        self.computed = cached.len() * PAGE_TOKENS;
        self.pages = cached;
        self.has_run = true;
        assert!(self.cover_known_tokens(pool), "the pages were counted");
        true
    }

    pub fn cover_known_tokens(&mut self, pool: &mut PagePool) -> bool {
        self.cover(self.tokens.len(), pool)
    }

    fn cover(&mut self, positions: usize, pool: &mut PagePool) -> bool {
        while self.pages.len() * PAGE_TOKENS < positions {
            let Some(page) = pool.allocate() else { return false };
            self.pages.push(page);
        }
        true
    }

    /// Plans what `budget` pays for: the scores of cached positions first, then uncomputed positions.
    pub fn take_work(&mut self, id: SequenceId, budget: &mut usize) -> Work {
        let backlog = self.computed.min(self.unscored.end).saturating_sub(self.unscored.start);
        let caught_up = backlog.min(*budget * CACHED_SCORES_PER_TOKEN);
        *budget -= caught_up.div_ceil(CACHED_SCORES_PER_TOKEN);
        self.planned = self.tokens.len().min(self.computed + *budget);
        *budget -= self.planned - self.computed;

        let reach = if caught_up < backlog { self.unscored.start + caught_up } else { self.planned };
        let scoring = self.unscored.start..reach.clamp(self.unscored.start, self.unscored.end);
        self.unscored.start = scoring.end;
        let decides = self.planned == self.tokens.len();
        Work { id, positions: self.computed..self.planned, scoring, decides, draft_room: 0, pages: Vec::new() }
    }

    /// Makes room for up to `wanted` drafts out of pages that nobody holds.
    pub fn reserve_drafts(&mut self, wanted: usize, pool: &mut PagePool) -> usize {
        let wanted = wanted.min(self.max_len.saturating_sub(self.tokens.len() + 1));
        self.cover(self.tokens.len() + wanted, pool);
        wanted.min(self.pages.len() * PAGE_TOKENS - self.tokens.len())
    }

    pub fn advance(&mut self, emitted: &[u32], pool: &mut PagePool) {
        let published = self.computed / PAGE_TOKENS;
        // The rows of refused drafts lie past `computed`: nothing reads them, and no published page holds them.
        self.computed = self.planned + emitted.len().saturating_sub(1);
        self.tokens.extend(emitted);
        assert!(self.computed <= self.pages.len() * PAGE_TOKENS && self.tokens.len() <= self.max_len);
        self.digest_full_pages();
        let full = self.pages.iter().zip(&self.digests).take(self.computed / PAGE_TOKENS);
        full.skip(published).for_each(|(&page, &digest)| pool.publish(page, digest));
        self.release_from(self.tokens.len().div_ceil(PAGE_TOKENS), pool);
    }

    pub fn release(&mut self, pool: &mut PagePool) {
        self.release_from(0, pool);
        self.computed = 0;
    }

    /// Last page first, so that a prefix is evicted from its end.
    fn release_from(&mut self, first: usize, pool: &mut PagePool) {
        self.pages.drain(first.min(self.pages.len())..).rev().for_each(|page| pool.release(page));
    }
}
