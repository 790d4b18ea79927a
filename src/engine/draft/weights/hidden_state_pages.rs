//! The KV cache pages of a drafter that reads the target's hidden states. They have the target's page numbers, and are
//! written for every row that the target runs. So they are shared, evicted and recomputed with the target's pages, and
//! the drafter never has to catch up.

use std::ops::Range;

use crate::engine::draft::drafter::CachedSequence;
use crate::model::BlockLayout;
use crate::tensor::{Batch, PAGE_TOKENS, PageId};

pub struct HiddenStatePages {
    /// A block uses these pages where it extends beyond its sequence's pages.
    spare: Range<PageId>,
    unused: Range<PageId>,
}

impl HiddenStatePages {
    pub const SPARE_PAGES: usize = 64;

    pub fn new(first_spare: PageId) -> Self {
        let spare = first_spare..first_spare + Self::SPARE_PAGES as PageId;
        Self { unused: spare.clone(), spare }
    }

    /// Returns a backlog of one row, or `None` until the target has hidden states for all but the last token.
    pub fn backlog(sequence: CachedSequence) -> Option<usize> {
        (sequence.computed > 0 && sequence.computed + 1 == sequence.tokens.len()).then_some(1)
    }

    pub fn clear(&mut self) {
        self.unused = self.spare.clone();
    }

    pub fn push_row(
        CachedSequence { tokens, computed, page_table, .. }: CachedSequence,
        drafted: &[u32],
        batch: &mut Batch,
    ) {
        batch.push_draft(*drafted.last().unwrap_or(&tokens[computed]), computed, drafted.len(), &page_table.pages);
    }

    /// Returns false if the spare pages have run out.
    pub fn push_block(&mut self, sequence: CachedSequence, block: BlockLayout, batch: &mut Batch) -> bool {
        let CachedSequence { tokens, computed, page_table, .. } = sequence;
        let rows = block.rows;
        let wanted = (computed + rows).div_ceil(PAGE_TOKENS);
        let pages = Vec::from_iter(page_table.pages.iter().copied().chain(&mut self.unused).take(wanted));
        if pages.len() < wanted {
            return false;
        }
        let block_tokens = [tokens[computed]].into_iter().chain(std::iter::repeat_n(block.mask, rows - 1));
        batch.push(block_tokens, computed, &pages, 0);
        true
    }
}
