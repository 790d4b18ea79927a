//! Lets a draft model that is a quantized copy of the target read the target's keys and values. Such a drafter has no
//! prompt to run and never falls behind, and its quantization error doesn't build up over the context.

use std::collections::HashMap;
use std::ops::Range;

use super::CachedSequence;
use crate::engine::ids::SequenceId;
use crate::tensor::{Batch, PAGE_TOKENS, PageId};

pub struct BorrowedPages {
    spare: Range<PageId>,
    /// The spare pages that the current step hasn't used yet.
    unused: Range<PageId>,
    /// A sequence's page table lists the target's full pages, and then spare pages for its draft.
    tables: HashMap<SequenceId, Vec<PageId>>,
}

impl BorrowedPages {
    pub fn new(spare: Range<PageId>) -> Self {
        Self { unused: spare.clone(), spare, tables: HashMap::new() }
    }

    /// Returns a backlog of one row, or `None` until the target has computed all but the last token.
    pub fn backlog(sequence: CachedSequence) -> Option<usize> {
        (sequence.computed + 1 == sequence.tokens.len()).then_some(1)
    }

    pub fn clear(&mut self) {
        self.unused = self.spare.clone();
        self.tables.clear();
    }

    /// Adds the draft's next row to `batch`, or returns false if the spare pages have run out. `copy_page` fills a
    /// spare page from one of the target's.
    pub fn push_row(
        &mut self,
        CachedSequence { id, tokens, computed, placement, .. }: CachedSequence,
        drafted: &[u32],
        batch: &mut Batch,
        copy_page: impl FnOnce(PageId, PageId),
    ) -> bool {
        let position = computed + drafted.len();
        let table = self.tables.entry(id).or_insert_with(|| placement.pages[..computed / PAGE_TOKENS].to_vec());
        if table.len() == position / PAGE_TOKENS {
            let Some(page) = self.unused.next() else { return false };
            if !position.is_multiple_of(PAGE_TOKENS) {
                copy_page(placement.pages[table.len()], page);
            }
            table.push(page);
        }
        batch.push([*drafted.last().unwrap_or(&tokens[computed])], position, table, 1);
        true
    }
}
