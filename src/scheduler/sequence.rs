//! One sequence's tokens, pages and progress.

use std::ops::Range;
use std::sync::Arc;

use super::pages::{PageDigest, PagePool};
use super::share::{Rank, TenantId};
use super::{NewSequence, Work};
use crate::tensor::{PAGE_TOKENS, PageId};

/// Scoring a cached position takes at most the head, which is about this much cheaper than a whole row.
const CACHED_SCORES_PER_TOKEN: usize = 8;

/// `computed <= planned <= tokens.len()`, and between steps `computed < tokens.len()`.
pub struct Sequence {
    pub tenant: TenantId,
    pub rank: Rank,
    prompt: Arc<[u32]>,
    /// Empty until its turn comes, so that choices in the queue share one prompt.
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
    last_step: u64,
}

impl Sequence {
    pub fn new(new: NewSequence, prefix_cache: bool) -> Self {
        Self {
            max_len: new.prompt.len() + new.max_tokens,
            unscored: 0..if new.scores_prompt { new.prompt.len() - 1 } else { 0 },
            tenant: new.tenant,
            rank: Rank { priority: new.priority, id: new.id },
            prompt: new.prompt,
            tokens: Vec::new(),
            computed: 0,
            planned: 0,
            pages: Vec::new(),
            scope: prefix_cache.then_some(new.scope.root(new.tenant)),
            digests: Vec::new(),
            has_run: false,
            last_step: 0,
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

    pub fn known_tokens(&self) -> usize {
        self.tokens.len().max(self.prompt.len())
    }

    pub fn unshared_pages(&self, pool: &PagePool) -> usize {
        self.pages.iter().filter(|&&page| pool.holders(page) == 1).count()
    }

    /// Within a priority, decodes come first and take turns, so that no stream stands still; then prompts, by age.
    pub fn turn_order(&self) -> impl Ord + use<> {
        (self.rank.priority, if self.wanted_rows() == 1 { self.last_step } else { u64::MAX }, self.rank.id)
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

    pub fn uncomputed_digests(&self) -> &[PageDigest] {
        self.digests.get(self.computed / PAGE_TOKENS..).unwrap_or_default()
    }

    pub fn cached_prefix(&mut self, pool: &PagePool) -> Vec<PageId> {
        if self.tokens.is_empty() {
            self.tokens = self.prompt.to_vec();
        }
        self.digest_full_pages();
        self.reusable_digests().iter().map_while(|digest| pool.find(digest)).collect()
    }

    /// How many pages that nobody holds it would take.
    pub fn pages_to_start(&self, cached: &[PageId], pool: &PagePool) -> usize {
        self.tokens.len().div_ceil(PAGE_TOKENS) - cached.iter().filter(|&&page| pool.holders(page) > 0).count()
    }

    /// Takes `cached`, and pages for the rest of its known tokens.
    pub fn start(&mut self, cached: Vec<PageId>, pool: &mut PagePool) {
        cached.iter().for_each(|&page| pool.share(page));
        self.computed = cached.len() * PAGE_TOKENS;
        self.pages = cached;
        self.has_run = true;
        assert!(self.cover_known_tokens(pool), "the pages were counted");
    }

    pub fn cover_known_tokens(&mut self, pool: &mut PagePool) -> bool {
        self.cover(self.tokens.len(), pool)
    }

    fn cover(&mut self, positions: usize, pool: &mut PagePool) -> bool {
        while self.pages.len() * PAGE_TOKENS < positions {
            let Some(page) = pool.allocate(self.tenant) else { return false };
            self.pages.push(page);
        }
        true
    }

    /// Cached positions that are still to be scored.
    fn backlog(&self) -> usize {
        self.computed.min(self.unscored.end).saturating_sub(self.unscored.start)
    }

    /// The budget that would bring it to its next token.
    pub fn wanted_rows(&self) -> usize {
        self.backlog().div_ceil(CACHED_SCORES_PER_TOKEN) + self.tokens.len() - self.computed
    }

    pub fn computed(&self) -> usize {
        self.computed
    }

    /// Plans what `rows` pay for: the scores of cached positions first, then uncomputed positions.
    pub fn take_work(&mut self, rows: usize, step: u64) -> Work {
        let (id, backlog) = (self.rank.id, self.backlog());
        let caught_up = backlog.min(rows * CACHED_SCORES_PER_TOKEN);
        self.planned = self.computed + rows - caught_up.div_ceil(CACHED_SCORES_PER_TOKEN);
        self.last_step = step;

        let reach = if caught_up < backlog { self.unscored.start + caught_up } else { self.planned };
        let scoring = self.unscored.start..reach.clamp(self.unscored.start, self.unscored.end);
        self.unscored.start = scoring.end;
        let decides = self.planned == self.tokens.len();
        Work {
            id,
            positions: self.computed..self.planned,
            scoring,
            decides,
            draft_room: 0,
            allowance: 0,
            pages: Vec::new(),
        }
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
