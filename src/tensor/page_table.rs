//! The cache pages that belong to one sequence.

use super::batch::{PAGE_TOKENS, PageId};
use super::page_format::PageGroups;

#[derive(Clone, Debug, Default)]
pub struct PageTable {
    /// The main table has a page for each [`PAGE_TOKENS`] positions, from the sequence's start.
    pub pages: Vec<PageId>,
    /// The page tables of the sliding-window layers, indexed like the main table. Entries that have fallen out of the
    /// window are invalid.
    pub windows: Vec<Vec<PageId>>,
    pub state: StateSlots,
    /// If set, all keys in these pages were rotated with LongRoPE's long factors, and new rows must use them too.
    pub uses_long_rope: bool,
    /// With M-RoPE, the coordinates of the text after the sequence's images are this much lower than its positions.
    pub rope_shift: usize,
}

/// The pages of the recurrent layers' state, and how a forward pass must update them.
///
/// A draft token may be rejected, so it is not applied to the state. Its inputs go to the log instead. The next pass
/// first applies the logged tokens that were accepted, which are those before its own rows.
#[derive(Clone, Debug, Default)]
pub struct StateSlots {
    pub pages: Vec<PageId>,
    pub log: Vec<PageId>,
    /// If this is not empty, the pass reads its initial state from these pages, and does not modify them.
    pub source: Vec<PageId>,
    /// The number of positions that have been applied to the state. At zero, no page is read.
    pub position: usize,
    /// The pass advances the state to this position. It either equals `position`, or lies between the start and the end
    /// of the pass's rows, inclusive.
    pub committed: usize,
    /// At each of these positions, the pass also copies the state to the given pages. The positions are in ascending
    /// order, and none exceeds `committed`.
    pub snapshots: Vec<(usize, Vec<PageId>)>,
}

impl PageTable {
    /// Adjusts the state for a pass whose non-draft tokens end at `end`, which is earlier than planned.
    pub fn end_at(&mut self, end: usize) {
        self.state.committed = self.state.committed.min(end);
        self.state.snapshots.retain(|(position, _)| *position <= end);
    }

    /// Builds the page table of a new sequence of `positions` tokens, on consecutive pages starting at `first`. It uses
    /// at most [`PageGroups::pages_for`] pages. The tokens must fit in one step.
    pub fn consecutive(groups: &PageGroups, first: PageId, positions: usize) -> Self {
        let mut free = first..;
        let mut take = |count| Vec::from_iter(free.by_ref().take(count));
        let per_table = positions.div_ceil(PAGE_TOKENS);
        Self {
            pages: take(per_table),
            windows: groups.windows.iter().map(|_| take(per_table)).collect(),
            state: StateSlots { pages: take(groups.state_pages), committed: positions, ..StateSlots::default() },
            uses_long_rope: false,
            rope_shift: 0,
        }
    }
}
