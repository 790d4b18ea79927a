//! What the pages hold, for the model and for a draft model. Every pass gets its memory from here.

use super::draft::{BorrowedPages, CachedSequence, MirroredPages};
use super::scores::RememberedScores;
use crate::backend::{self, Backend};
use crate::engine::ids::SequenceId;
use crate::model::{ModelCache, ModelSpec};
use crate::sampling::{LogprobSpec, TokenLogprobs};
use crate::tensor::{Batch, KvDtype, PAGE_TOKENS, PageId};

/// A drafting copy of the target has this many pages for a step's drafts, which is enough for more sequences than it
/// pays to draft for.
const SPARE_PAGES: usize = 48;
/// A draft model's cache is 16-bit, which halves its size. The rounding can only cost accepted drafts.
const DRAFT_DTYPE: KvDtype = KvDtype::F16;

/// Says where a draft model keeps its keys and values.
#[derive(Clone, Copy)]
pub enum DraftContextSpec<'a> {
    /// The draft model has memory of its own, under the target's page numbers.
    Mirrored(&'a ModelSpec),
    /// The draft model is a copy of the target, and reads the target's pages.
    Borrowed,
}

pub struct StoreSpec<'a> {
    pub target: &'a ModelSpec,
    pub dtype: KvDtype,
    pub draft: Option<DraftContextSpec<'a>>,
}

impl StoreSpec<'_> {
    fn spare_pages(&self) -> usize {
        if matches!(self.draft, Some(DraftContextSpec::Borrowed)) { SPARE_PAGES } else { 0 }
    }

    fn token_bytes<B: Backend>(&self) -> usize {
        let of_draft = match self.draft {
            Some(DraftContextSpec::Mirrored(draft)) => ModelCache::<B>::bytes_per_token(draft, DRAFT_DTYPE),
            _ => 0,
        };
        ModelCache::<B>::bytes_per_token(self.target, self.dtype) + of_draft
    }

    /// Returns how many tokens a store could hold in `bytes` of the back end's memory.
    pub fn tokens_within<B: Backend>(&self, bytes: usize) -> usize {
        (bytes / self.token_bytes::<B>()).saturating_sub(self.spare_pages() * PAGE_TOKENS)
    }

    pub fn bytes_for<B: Backend>(&self, pages: usize) -> usize {
        (pages + self.spare_pages()) * PAGE_TOKENS * self.token_bytes::<B>()
    }
}

enum DraftContext<B: Backend> {
    Mirrored(MirroredPages, ModelCache<B>),
    Borrowed(BorrowedPages),
}

/// Holds the KV cache's contents. In the target's memory, the pages for sequences come first, then the health probe's
/// page, and then any spare pages for drafting.
pub struct CacheStore<B: Backend> {
    target: ModelCache<B>,
    scores: RememberedScores,
    draft: Option<DraftContext<B>>,
    probe_page: PageId,
}

impl<B: Backend> CacheStore<B> {
    pub fn new(backend: &mut B, spec: &StoreSpec, pages: usize) -> backend::Result<Self> {
        let spare = pages + 1..pages + 1 + spec.spare_pages();
        let draft = match spec.draft {
            None => None,
            Some(DraftContextSpec::Mirrored(draft)) => Some(DraftContext::Mirrored(
                MirroredPages::default(),
                ModelCache::new(backend, draft, DRAFT_DTYPE, pages)?,
            )),
            Some(DraftContextSpec::Borrowed) => {
                Some(DraftContext::Borrowed(BorrowedPages::new(spare.start as PageId..spare.end as PageId)))
            }
        };
        let target = ModelCache::new(backend, spec.target, spec.dtype, spare.end)?;
        Ok(Self { target, scores: RememberedScores::new(pages * PAGE_TOKENS), draft, probe_page: pages as PageId })
    }

    /// Returns the page that is reserved for the health probe. No sequence is ever given it.
    pub fn probe_page(&self) -> PageId {
        self.probe_page
    }

    pub fn target(&self) -> &ModelCache<B> {
        &self.target
    }

    /// Lends the target's memory for a pass over `batch`, whose slots lose the scores that they remembered.
    pub fn target_for_writing(&mut self, batch: &Batch) -> &mut ModelCache<B> {
        self.scores.forget(batch.cache_slots());
        &mut self.target
    }

    pub fn recall_score(&self, slot: usize, token: u32, spec: &LogprobSpec) -> Option<TokenLogprobs> {
        self.scores.recall(slot, token, spec)
    }

    pub fn remember_score(&mut self, slot: usize, record: &TokenLogprobs) {
        self.scores.remember(slot, record);
    }

    /// Counts the rows that the draft model must run to draft a first token, or returns `None` if it can't draft now.
    pub fn draft_backlog(&mut self, sequence: CachedSequence) -> Option<usize> {
        match self.draft.as_mut()? {
            DraftContext::Mirrored(pages, _) => Some(pages.backlog(sequence)),
            DraftContext::Borrowed(_) => BorrowedPages::backlog(sequence),
        }
    }

    /// Frees the spare pages of the last step's drafts. Call it before a step's first pass of the draft model.
    pub fn begin_drafts(&mut self) {
        if let Some(DraftContext::Borrowed(pages)) = &mut self.draft {
            pages.clear();
        }
    }

    /// Adds the draft model's next rows to `batch`: the last of `drafted`, or else up to `max_rows` of its backlog.
    ///
    /// Returns true if the last of those rows has logits, which decide the draft's next token.
    pub fn push_draft_rows(
        &mut self,
        backend: &mut B,
        sequence: CachedSequence,
        drafted: &[u32],
        max_rows: usize,
        batch: &mut Batch,
    ) -> bool {
        match &mut self.draft {
            None => false,
            Some(DraftContext::Mirrored(pages, _)) => pages.push_rows(sequence, drafted, max_rows, batch),
            Some(DraftContext::Borrowed(pages)) => {
                pages.push_row(sequence, drafted, batch, |from, to| self.target.copy_page(backend, from, to))
            }
        }
    }

    /// Lends the memory for a draft model's pass over `batch`.
    pub fn draft_for_writing(&mut self, batch: &Batch) -> &mut ModelCache<B> {
        if let Some(DraftContext::Mirrored(_, own)) = &mut self.draft {
            return own;
        }
        let is_spare = |slot: &usize| slot / PAGE_TOKENS > self.probe_page as usize;
        assert!(batch.cache_slots().iter().all(is_spare), "a drafter's keys and values never enter the target's pages");
        &mut self.target
    }

    pub fn forget(&mut self, id: SequenceId) {
        if let Some(DraftContext::Mirrored(pages, _)) = &mut self.draft {
            pages.forget(id);
        }
    }
}
