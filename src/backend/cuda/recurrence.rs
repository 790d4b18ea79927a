//! Builds the work lists for the kernels of `recurrence.cu`, and launches them.

use std::collections::HashMap;

use super::driver::Allocation;
use super::launch::{Arguments, Launch, NONE, WARP, push_padded};
use super::lists::Lists;
use super::pages::CudaPages;
use super::rows::CudaRows;
use super::stream::{Buffer, Stream};
use super::unbuilt::unbuilt;
use crate::backend::{Recurrence, Result};
use crate::tensor::{Batch, CachedInput, DeltaShape, InputSource, RecurrentPlan, Segment, StatePages};

/// One column of a state matrix is held in the registers of this many lanes, which limits it to `MAX_KEY_DIM` values.
const COLUMN_LANES: usize = 8;
const MAX_KEY_DIM: usize = 128;
const THREADS: usize = 128;

pub fn check_shape(DeltaShape { key_dim, .. }: DeltaShape) -> Result<()> {
    if key_dim.is_multiple_of(4) && key_dim <= MAX_KEY_DIM {
        return Ok(());
    }
    Err(unbuilt(&format!("a linear_key_head_dim of {key_dim}, only for multiples of 4 up to {MAX_KEY_DIM}")))
}

/// The work lists of one pass. Layers with the same number of value heads and of history rows share a plan.
#[derive(Default)]
struct Plan {
    is_current: bool,
    shared: RecurrentPlan,
    lists: Lists,
    lines: usize,
    /// For each of these four lists, the index of its first word and its padded length.
    line_ups: [usize; 2],
    keeps: [usize; 2],
    first_lines: [usize; 2],
    runs: [usize; 2],
    first_table_word: usize,
}

/// Where a sequence's lists of pages begin among the tables that the kernels read.
struct TableOffsets {
    own: u32,
    source: u32,
    log: u32,
    /// Each snapshot's position, and where its pages are listed.
    snapshots: Vec<[u32; 2]>,
}

impl Plan {
    /// Encodes the shared [`RecurrentPlan`] as the kernels' lists. A layer's page offsets are numbered with the heads'
    /// state matrices first, then the rows of history, and then the rows of the log.
    fn write(&mut self, [first_history_offset, history]: [u32; 2], batch: &Batch) {
        let plan = &mut self.shared;
        plan.write(batch, history as usize);
        // Page tables and snapshots come last, so that their varying lengths don't shift the other lists.
        let mut tables = Lists::default();
        let mut offsets = Vec::new();
        let mut runs = Vec::new();
        for sequence in &plan.sequences {
            let Segment { rows, first_position, state, .. } = &batch.segments()[sequence.segment];
            let own = tables.push(&state.pages);
            let log = tables.push(&state.log);
            let source = if state.position == 0 {
                NONE
            } else if state.source.is_empty() {
                own
            } else {
                tables.push(&state.source)
            };
            let snapshots: Vec<_> =
                state.snapshots.iter().map(|(position, pages)| [*position as u32, tables.push(pages)]).collect();
            runs.push([
                sequence.first_computed as u32,
                rows.start as u32,
                state.position as u32,
                *first_position as u32,
                state.committed as u32,
                (first_position + rows.len()) as u32,
                source,
                own,
                tables.push(snapshots.as_flattened()),
                snapshots.len() as u32,
            ]);
            offsets.push(TableOffsets { own, source, log, snapshots });
        }
        let cache_move = |index: usize, CachedInput { sequence, pages, row }| {
            let offsets: &TableOffsets = &offsets[sequence];
            let history_offset = first_history_offset + row as u32;
            match pages {
                StatePages::Own => [index as u32, offsets.own, history_offset],
                StatePages::Source => [index as u32, offsets.source, history_offset],
                StatePages::Snapshot(snapshot) => [index as u32, offsets.snapshots[snapshot][1], history_offset],
                StatePages::Log => [index as u32, offsets.log, history_offset + history],
            }
        };
        let gather_move = |(index, source): (usize, &InputSource)| match *source {
            InputSource::Zeros => [index as u32, NONE, NONE],
            InputSource::Cache(input) => cache_move(index, input),
            InputSource::Row(row) => [index as u32, NONE, row as u32],
        };
        let line_ups: Vec<_> = plan.inputs.iter().enumerate().map(gather_move).collect();
        let keeps: Vec<_> = plan.stores.iter().map(|&(index, input)| cache_move(index, input)).collect();
        let first_lines: Vec<_> = plan.first_inputs.iter().map(|&index| [index as u32]).collect();
        let words = &mut self.lists.words;
        words.clear();
        self.lines = line_ups.len();
        self.line_ups = push_padded(words, &line_ups, [NONE; _]);
        self.keeps = push_padded(words, &keeps, [NONE; _]);
        self.first_lines = push_padded(words, &first_lines, [NONE]);
        self.runs = push_padded(words, &runs, [0; _]);
        self.first_table_word = self.lists.push(&tables.words) as usize;
    }
}

/// What the recurrent layers of a pass share.
#[derive(Default)]
pub struct RecurrencePass {
    plans: HashMap<[u32; 2], Plan>,
    lines: Buffer,
    prepared: Buffer,
}

impl RecurrencePass {
    pub fn begin(&mut self) {
        for plan in self.plans.values_mut() {
            plan.is_current = false;
        }
    }

    pub fn gated_delta_rule(
        &mut self,
        stream: &mut Stream,
        Recurrence { layer, convolution, decay_rates, decay_biases }: &Recurrence<Allocation>,
        batch: &Batch,
        projected: &CudaRows,
        pages: &CudaPages,
        out: &mut CudaRows,
    ) -> Result<()> {
        let shape = pages.format.recurrent[*layer].shape;
        let DeltaShape { key_heads, value_heads, key_dim, value_dim, taps, has_tiled_heads } = shape;
        let key = [value_heads as u32, taps as u32 - 1];
        let plan = self.plans.entry(key).or_default();
        if !plan.is_current {
            plan.write(key, batch);
            plan.lists.send(stream)?;
            plan.is_current = true;
        }
        let stride = shape.input_width().next_multiple_of(4);
        let lines = stream.reserve(&mut self.lines, plan.lines * stride)?;
        let prepared = stream.reserve(&mut self.prepared, plan.lines * stride)?;
        let output = out.reshape(stream, projected.rows, shape.value_width())?;

        let inputs = [shape.input_width().div_ceil(THREADS), 1];
        let kernels = [
            ("line_up_inputs", plan.line_ups, inputs),
            ("keep_inputs", plan.keeps, inputs),
            ("prepare_inputs", plan.first_lines, [(2 * key_heads + value_heads).div_ceil(THREADS / WARP), 1]),
            ("delta_rule", plan.runs, [value_heads, value_dim.div_ceil(THREADS / COLUMN_LANES)]),
        ];
        for (kernel, [first_word, count], [y, z]) in kernels {
            let tables = plan.lists.address.after_words(plan.first_table_word);
            let work = plan.lists.address.after_words(first_word);
            let arguments =
                Arguments::new(&[pages.address(), pages.page_offsets(*layer), tables, work, projected.address()], &[])
                    .and(&[convolution.address, decay_rates.address, decay_biases.address], &[])
                    .and(&[lines, prepared, output], &[pages.format.words, projected.width, stride])
                    .and(&[], &[key_heads, value_heads, key_dim, value_dim, taps, has_tiled_heads.into()]);
            stream.launch(Launch::new(kernel, [count, y, z], THREADS), arguments);
        }
        Ok(())
    }
}
