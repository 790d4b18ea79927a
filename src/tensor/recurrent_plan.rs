//! Plans a recurrent layer's pass over a batch, for every back end.
//!
//! The layer's convolution reads the inputs of the positions before each row. Those may be in the state's history, in
//! the log of draft tokens, or in this pass. A back end first gathers each sequence's inputs into a contiguous range of
//! a buffer. It then stores the inputs that later passes need, and computes the rows.

use super::batch::{Batch, PageId, Segment};
use super::page_format::LOGGED_ROWS;

/// Names one of the lists of pages in a sequence's [`StateSlots`](super::StateSlots).
#[derive(Clone, Copy, PartialEq)]
pub enum StatePages {
    Own,
    /// The state that the pass starts from, which may be a snapshot.
    Source,
    Snapshot(usize),
    Log,
}

/// The location of one position's input in the cache.
#[derive(Clone, Copy)]
pub struct CachedInput {
    /// The index in [`RecurrentPlan::sequences`].
    pub sequence: usize,
    pub pages: StatePages,
    /// The row in the log if `pages` is `Log`, and otherwise the row in the state's history.
    pub row: usize,
}

#[derive(Clone, Copy)]
pub enum InputSource {
    /// The position lies before the sequence's start.
    Zeros,
    Cache(CachedInput),
    /// A row of this pass.
    Row(usize),
}

#[derive(Clone, Copy)]
pub struct PlannedState {
    /// The index of the sequence's segment in the batch.
    pub segment: usize,
    /// The index of the sequence's first position in [`RecurrentPlan::first_inputs`].
    pub first_computed: usize,
}

#[derive(Default)]
pub struct RecurrentPlan {
    /// The sequences that have rows.
    pub sequences: Vec<PlannedState>,
    /// The source of each input in the buffer.
    pub inputs: Vec<InputSource>,
    /// The inputs to copy into the cache, each as its index in the buffer and its destination.
    pub stores: Vec<(usize, CachedInput)>,
    /// For each position to compute, the index of the first input that its convolution reads. A sequence's positions
    /// are the accepted drafts in its log, and then its rows.
    pub first_inputs: Vec<usize>,
}

impl RecurrentPlan {
    /// Plans `batch` for a layer whose convolution reads `history` positions before each row.
    pub fn write(&mut self, batch: &Batch, history: usize) {
        self.sequences.clear();
        self.inputs.clear();
        self.stores.clear();
        self.first_inputs.clear();
        for (index, segment) in batch.segments().iter().enumerate() {
            if !segment.rows.is_empty() {
                self.add_sequence(index, segment, history);
            }
        }
    }

    fn add_sequence(&mut self, index: usize, Segment { rows, first_position, state, .. }: &Segment, history: usize) {
        let end = first_position + rows.len();
        assert!(state.committed == state.position || (*first_position..=end).contains(&state.committed));
        let accepted_drafts = first_position - state.position;
        let new_drafts = end - state.committed;
        assert!(accepted_drafts.max(new_drafts) <= LOGGED_ROWS);
        let sequence = self.sequences.len();
        let cached = |pages, row| CachedInput { sequence, pages, row };
        let start = self.inputs.len();
        self.sequences.push(PlannedState { segment: index, first_computed: self.first_inputs.len() });
        self.first_inputs.extend(start..start + end - state.position);

        let is_new = state.position == 0;
        for row in 0..history {
            let source = if is_new { InputSource::Zeros } else { InputSource::Cache(cached(StatePages::Source, row)) };
            self.inputs.push(source);
        }
        self.inputs.extend((0..accepted_drafts).map(|row| InputSource::Cache(cached(StatePages::Log, row))));
        self.inputs.extend(rows.clone().map(InputSource::Row));

        // The history of a state at some position is the inputs just before that position.
        let history_start = |position: usize| start + position - state.position;
        let mut store = |pages, first_input: usize, count| {
            self.stores.extend((0..count).map(|row| (first_input + row, cached(pages, row))));
        };
        for (snapshot, (position, _)) in state.snapshots.iter().enumerate() {
            store(StatePages::Snapshot(snapshot), history_start(*position), history);
        }
        store(StatePages::Own, history_start(state.committed), history);
        store(StatePages::Log, history_start(state.committed) + history, new_drafts);
    }

    /// Returns the list of pages that `input` is in.
    pub fn pages_of<'a>(&self, batch: &'a Batch, input: CachedInput) -> &'a [PageId] {
        let state = &batch.segments()[self.sequences[input.sequence].segment].state;
        match input.pages {
            StatePages::Source if !state.source.is_empty() => &state.source,
            StatePages::Own | StatePages::Source => &state.pages,
            StatePages::Snapshot(snapshot) => &state.snapshots[snapshot].1,
            StatePages::Log => &state.log,
        }
    }
}
