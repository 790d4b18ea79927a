//! Lets a draft model that is a quantized copy of the target read the target's keys and values. Such a drafter has no
//! prompt to run and never falls behind, and its quantization error doesn't build up over the context.

use std::collections::HashMap;
use std::ops::Range;

use crate::engine::draft::drafter::CachedSequence;
use crate::engine::ids::SequenceId;
use crate::tensor::{Batch, PAGE_TOKENS, PageGroups, PageId, PageTable};

/// The drafter has this many spare pages for each page table, and this many spare recurrent states. That covers more
/// sequences than drafting can speed up.
const SPARE_PAGES: usize = 48;
const SPARE_STATES: usize = 8;

pub struct SelfDraftPages {
    spare: Range<PageId>,
    /// The spare pages that the current step hasn't used yet.
    unused: Range<PageId>,
    /// Each draft's page table, which lists the target's full pages and then spare ones. Its recurrent state starts
    /// from the target's.
    page_tables: HashMap<SequenceId, PageTable>,
}

impl SelfDraftPages {
    pub fn spare_pages(groups: &PageGroups) -> usize {
        SPARE_PAGES * groups.tables() + SPARE_STATES * groups.state_pages
    }

    pub fn new(spare: Range<PageId>) -> Self {
        Self { unused: spare.clone(), spare, page_tables: HashMap::new() }
    }

    /// Returns a backlog of one row, or `None` until the target has computed all but the last token.
    pub fn backlog(sequence: CachedSequence) -> Option<usize> {
        (sequence.computed + 1 == sequence.tokens.len()).then_some(1)
    }

    pub fn clear(&mut self) {
        self.unused = self.spare.clone();
        self.page_tables.clear();
    }

    /// Adds the draft's next row to `batch`, or returns false if the spare pages have run out. `copy_page` fills a
    /// spare page from one of the target's.
    pub fn push_row(
        &mut self,
        CachedSequence { id, tokens, computed, page_table, .. }: CachedSequence,
        drafted: &[u32],
        batch: &mut Batch,
        mut copy_page: impl FnMut(Option<usize>, PageId, PageId),
    ) -> bool {
        let position = computed + drafted.len();
        let own = self.page_tables.entry(id).or_insert_with(|| read_only_table(page_table, computed));
        let new_pages = if own.pages.len() == position / PAGE_TOKENS { 1 + own.windows.len() } else { 0 };
        let state_pages = page_table.state.pages.len() - own.state.pages.len();
        if self.unused.len() < new_pages + state_pages {
            return false;
        }
        let windows =
            own.windows.iter_mut().zip(&page_table.windows).enumerate().map(|(table, pages)| (Some(table), pages));
        let tables = [(None, (&mut own.pages, &page_table.pages))].into_iter().chain(windows).take(new_pages);
        for (table, (own, of_target)) in tables {
            own.extend(self.unused.next());
            if !position.is_multiple_of(PAGE_TOKENS) {
                copy_page(table, of_target[own.len() - 1], own[own.len() - 1]);
            }
        }
        own.state.pages.extend(self.unused.by_ref().take(state_pages));
        own.state.committed = position + 1;
        batch.push_paged([*drafted.last().unwrap_or(&tokens[computed])], position, own, 1);
        own.state.position = own.state.committed;
        own.state.source.clear();
        true
    }
}

/// Returns a page table that reads the target's full pages and recurrent state for its `computed` positions. It has no
/// pages to write to yet.
fn read_only_table(target: &PageTable, computed: usize) -> PageTable {
    let mut own = target.clone();
    own.windows.iter_mut().chain([&mut own.pages]).for_each(|pages| pages.truncate(computed / PAGE_TOKENS));
    let state = std::mem::take(&mut own.state.pages);
    if own.state.source.is_empty() {
        own.state.source = state;
    }
    own.state.snapshots.clear();
    own
}
