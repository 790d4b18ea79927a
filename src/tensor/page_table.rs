//! Where one sequence's memory is in the cache.

use super::batch::{PAGE_TOKENS, PageId};
use super::page_format::PageGroups;

#[derive(Clone, Debug, Default)]
pub struct PageTable {
    /// The main table has a page for each [`PAGE_TOKENS`] positions, from the sequence's start.
    pub pages: Vec<PageId>,
    /// The windows' tables are indexed alike. Their entries behind the window mean nothing.
    pub windows: Vec<Vec<PageId>>,
    pub state: StateSlots,
    /// All the keys in these pages are rotated with LongRoPE's long factors, and so must new rows be.
    pub uses_long_rope: bool,
}

/// The recurrent layers' state, and what a pass is to do with it.
///
/// The state never takes in a row that may be refused. Such rows' inputs go to the log, and the next pass first takes
/// in those of them that lie before its own rows.
#[derive(Clone, Debug, Default)]
pub struct StateSlots {
    pub pages: Vec<PageId>,
    pub log: Vec<PageId>,
    /// Unless this is empty, the pass starts from the state that is here, and leaves it as it is.
    pub source: Vec<PageId>,
    /// The state has taken in this many positions. At zero, no page is read.
    pub position: usize,
    /// The pass brings the state to this position. It is `position`, or else lies within or after the pass's rows.
    pub committed: usize,
    /// The pass also copies the state to these pages, as it is at these positions. They rise, up to `committed`.
    pub snapshots: Vec<(usize, Vec<PageId>)>,
}

impl PageTable {
    /// Adapts the placement to a pass whose known tokens end sooner than was planned.
    pub fn end_at(&mut self, end: usize) {
        self.state.committed = self.state.committed.min(end);
        self.state.snapshots.retain(|(position, _)| *position <= end);
    }

    /// Lays out a new sequence of `positions` on the pages from `first` on, of which it takes at most
    /// [`PageGroups::pages_for`]. They must fit one step.
    pub fn consecutive(groups: &PageGroups, first: PageId, positions: usize) -> Self {
        let mut free = first..;
        let mut take = |count| Vec::from_iter(free.by_ref().take(count));
        let per_table = positions.div_ceil(PAGE_TOKENS);
        Self {
            pages: take(per_table),
            windows: groups.windows.iter().map(|_| take(per_table)).collect(),
            state: StateSlots { pages: take(groups.state_pages), committed: positions, ..StateSlots::default() },
            uses_long_rope: false,
        }
    }
}
