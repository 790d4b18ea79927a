//! The states of a draft model with recurrent layers. Each sequence that it drafts for has one state, which is advanced
//! only by known tokens and never by drafts.

use std::collections::HashMap;

use crate::engine::ids::SequenceId;
use crate::tensor::{PageGroups, PageId, StateSlots};

/// The number of states. A draft model seldom gives a speed-up for more sequences than this.
const STATES: usize = 8;

#[derive(Default)]
pub struct DraftStates {
    free: Vec<StateSlots>,
    taken: HashMap<SequenceId, StateSlots>,
}

impl DraftStates {
    pub fn pages(groups: &PageGroups) -> usize {
        STATES * (groups.state_pages + groups.log_pages)
    }

    /// Builds the states in [`Self::pages`] consecutive pages from `first` on. Returns `None` for a model without
    /// recurrent layers.
    pub fn new(groups: &PageGroups, first: PageId) -> Option<Self> {
        let mut pages = first..;
        let mut take = |count| Vec::from_iter(pages.by_ref().take(count));
        let state =
            |_| StateSlots { pages: take(groups.state_pages), log: take(groups.log_pages), ..StateSlots::default() };
        (groups.state_pages > 0).then(|| Self { free: (0..STATES).map(state).collect(), taken: HashMap::new() })
    }

    /// Returns the position from which the model must run, if it has keys and values up to `cached`. Returns `None` if
    /// there is no state for the sequence.
    pub fn start(&self, id: SequenceId, cached: usize) -> Option<usize> {
        match self.taken.get(&id) {
            Some(state) if state.committed <= cached => Some(state.committed),
            Some(_) => Some(0),
            None => self.free.first().map(|_| 0),
        }
    }

    /// Returns the state for a pass over the known tokens from `start`, which [`Self::start`] gave, to `end`.
    pub fn for_known(&mut self, id: SequenceId, start: usize, end: usize) -> StateSlots {
        let state = self.taken.entry(id).or_insert_with(|| self.free.pop().expect("a state is free"));
        state.position = start;
        state.committed = end;
        state.clone()
    }

    /// Returns the state for a pass over a draft token. The pass writes the token to the log, and leaves the state
    /// unchanged.
    pub fn for_draft(&self, id: SequenceId) -> StateSlots {
        StateSlots { position: self.taken[&id].committed, ..self.taken[&id].clone() }
    }

    pub fn forget(&mut self, id: SequenceId) {
        self.free.extend(self.taken.remove(&id));
    }
}
