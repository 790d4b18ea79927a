//! What the pages hold, for the model and for a draft model. Every pass gets its memory from here.

use std::ops::Range;

use super::draft::{BorrowedPages, CachedSequence, DraftStates, MirroredPages, TappedPages};
use super::routes::RememberedRoutes;
use super::scores::{REMEMBERED_BYTES, RememberedScores};
use crate::backend::{self, Backend};
use crate::engine::ids::SequenceId;
use crate::model::{BlockLayout, ModelCache, ModelSpec, Routing};
use crate::sampling::{LogprobSpec, TokenLogprobs};
use crate::tensor::{Batch, KvDtype, PAGE_TOKENS, PageFormat, PageId, Placement};

const PROBE_TOKENS: [u32; 2] = [0, 0];
/// A draft model's cache is 16-bit, which halves its size. The rounding can only cost accepted drafts.
const DRAFT_DTYPE: KvDtype = KvDtype::F16;

/// Says where a draft model keeps its keys and values.
pub enum DraftContextSpec {
    /// The draft model has memory of its own, under the target's page numbers.
    Mirrored(PageFormat),
    /// The draft model is a copy of the target, and reads the target's pages.
    Borrowed,
    /// The drafter has memory as a mirrored one does, which the target's rows fill.
    Tapped(PageFormat),
}

impl DraftContextSpec {
    /// Its windowed layers keep all positions, since it has only the page numbers of the target's main table.
    pub fn mirrored(draft: &ModelSpec) -> Self {
        Self::Mirrored(PageFormat::new(&draft.cache_needs(), DRAFT_DTYPE, 0))
    }
}

pub struct StoreSpec {
    pub target: PageFormat,
    pub draft: Option<DraftContextSpec>,
    /// Unless it is `None`, each position's experts are kept.
    pub routing: Option<Routing>,
}

impl StoreSpec {
    /// Returns the pages of the health probe and those for drafting, which follow the `pages` for sequences.
    fn own_pages(&self, pages: usize) -> [Range<usize>; 2] {
        let groups = &self.target.groups;
        let probe = pages..pages + groups.tables() + groups.state_pages;
        let spare =
            if matches!(self.draft, Some(DraftContextSpec::Borrowed)) { BorrowedPages::spare_pages(groups) } else { 0 };
        [probe.clone(), probe.end..probe.end + spare]
    }

    /// Returns how many tokens a store could hold in `bytes` of the back end's memory.
    pub fn tokens_within(&self, bytes: usize) -> usize {
        let (fixed, per_page) = (self.bytes_for(0), self.bytes_for(1) - self.bytes_for(0));
        bytes.saturating_sub(fixed) / (per_page * self.target.groups.tables()) * PAGE_TOKENS
    }

    /// Returns the host memory of what `pages` remember.
    pub fn remembered_bytes(&self, pages: usize) -> usize {
        pages * PAGE_TOKENS * (REMEMBERED_BYTES + self.routing.as_ref().map_or(0, Routing::position_bytes))
    }

    pub fn bytes_for(&self, pages: usize) -> usize {
        let of_draft = match &self.draft {
            Some(DraftContextSpec::Mirrored(draft)) => (pages + DraftStates::pages(&draft.groups)) * draft.bytes(),
            Some(DraftContextSpec::Tapped(draft)) => (pages + TappedPages::SPARE_PAGES) * draft.bytes(),
            _ => 0,
        };
        self.own_pages(pages)[1].end * self.target.bytes() + of_draft
    }
}

enum DraftContext<B: Backend> {
    Mirrored(MirroredPages, ModelCache<B>),
    Borrowed(BorrowedPages),
    Tapped(TappedPages, ModelCache<B>),
}

/// Holds the KV cache's contents. In the target's memory, the pages for sequences come first, then the health probe's,
/// and then any spare pages for drafting.
pub struct CacheStore<B: Backend> {
    target: ModelCache<B>,
    scores: RememberedScores,
    pub routes: Option<RememberedRoutes>,
    draft: Option<DraftContext<B>>,
    probe: Placement,
}

impl<B: Backend> CacheStore<B> {
    pub fn new(backend: &mut B, spec: &StoreSpec, pages: usize) -> backend::Result<Self> {
        let ([probe, spare], groups) = (spec.own_pages(pages), &spec.target.groups);
        let draft = match &spec.draft {
            None => None,
            Some(DraftContextSpec::Mirrored(draft)) => Some(DraftContext::Mirrored(
                MirroredPages::new(DraftStates::new(&draft.groups, pages as PageId)),
                ModelCache::new(backend, draft, pages + DraftStates::pages(&draft.groups))?,
            )),
            Some(DraftContextSpec::Borrowed) => {
                Some(DraftContext::Borrowed(BorrowedPages::new(spare.start as PageId..spare.end as PageId)))
            }
            Some(DraftContextSpec::Tapped(draft)) => Some(DraftContext::Tapped(
                TappedPages::new(pages as PageId),
                ModelCache::new(backend, draft, pages + TappedPages::SPARE_PAGES)?,
            )),
        };
        let (target, scores) =
            (ModelCache::new(backend, &spec.target, spare.end)?, RememberedScores::new(pages * PAGE_TOKENS));
        Ok(Self {
            target,
            scores,
            routes: spec.routing.clone().map(|routing| RememberedRoutes::new(routing, pages * PAGE_TOKENS)),
            draft,
            probe: Placement::consecutive(groups, probe.start as PageId, PROBE_TOKENS.len()),
        })
    }

    /// Returns the health probe's rows. No sequence is ever given its pages.
    pub fn probe_batch(&self) -> Batch {
        let mut batch = Batch::default();
        batch.push_placed(PROBE_TOKENS, 0, &self.probe, 1);
        batch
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
            DraftContext::Mirrored(pages, _) => pages.backlog(sequence),
            DraftContext::Borrowed(_) => BorrowedPages::backlog(sequence),
            DraftContext::Tapped(..) => TappedPages::backlog(sequence),
        }
    }

    /// Frees the spare pages of the last step's drafts. Call it before a step's first pass of the draft model.
    pub fn begin_drafts(&mut self) {
        match &mut self.draft {
            Some(DraftContext::Borrowed(pages)) => pages.clear(),
            Some(DraftContext::Tapped(pages, _)) => pages.clear(),
            Some(DraftContext::Mirrored(..)) | None => {}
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
            Some(DraftContext::Borrowed(pages)) => pages
                .push_row(sequence, drafted, batch, |table, from, to| self.target.copy_page(backend, table, from, to)),
            Some(DraftContext::Tapped(..)) => {
                TappedPages::push_row(sequence, drafted, batch);
                true
            }
        }
    }

    /// Adds a block's rows to `batch`, or returns false if there is no room for them.
    pub fn push_draft_block(&mut self, sequence: CachedSequence, block: BlockLayout, batch: &mut Batch) -> bool {
        let Some(DraftContext::Tapped(pages, _)) = &mut self.draft else { return false };
        pages.push_block(sequence, block, batch)
    }

    /// Lends the memory for a draft model's pass over `batch`.
    pub fn draft_for_writing(&mut self, batch: &Batch) -> &mut ModelCache<B> {
        if let Some(DraftContext::Mirrored(_, own) | DraftContext::Tapped(_, own)) = &mut self.draft {
            return own;
        }
        let is_spare = |slot: &usize| slot / PAGE_TOKENS > self.probe.pages[0] as usize;
        assert!(batch.cache_slots().iter().all(is_spare), "a drafter's keys and values never enter the target's pages");
        &mut self.target
    }

    pub fn forget(&mut self, id: SequenceId) {
        if let Some(DraftContext::Mirrored(pages, _)) = &mut self.draft {
            pages.forget(id);
        }
    }
}
