//! The lists and the launches of `recurrence.cu`.

use std::collections::HashMap;

use super::driver::Allocation;
use super::launch::{Arguments, Launch, NONE, WARP, push_padded};
use super::lists::Lists;
use super::pages::CudaPages;
use super::rows::CudaRows;
use super::stream::{Buffer, Stream};
use super::unbuilt::unbuilt;
use crate::backend::{Recurrence, Result};
use crate::tensor::{Batch, DeltaShape, LOGGED_ROWS, Segment};

/// A column's keys lie in the registers of this many lanes, and are at most so many.
const COLUMN_LANES: usize = 8;
const MAX_KEY_DIM: usize = 128;
const THREADS: usize = 128;

pub fn check_shape(DeltaShape { key_dim, .. }: DeltaShape) -> Result<()> {
    if key_dim.is_multiple_of(4) && key_dim <= MAX_KEY_DIM {
        return Ok(());
    }
    Err(unbuilt(&format!("a linear_key_head_dim of {key_dim}, only for multiples of 4 up to {MAX_KEY_DIM}")))
}

/// The work of a pass, for the layers with one count of matrices and of rows of history.
#[derive(Default)]
struct Plan {
    is_current: bool,
    lists: Lists,
    lines: usize,
    /// Each of these lists has its first word and its padded length.
    line_ups: [usize; 2],
    keeps: [usize; 2],
    first_lines: [usize; 2],
    runs: [usize; 2],
    first_table_word: usize,
}

impl Plan {
    fn write(&mut self, [first_history_spot, history]: [u32; 2], batch: &Batch) {
        let first_log_spot = first_history_spot + history;
        let (mut line_ups, mut keeps, mut first_lines, mut runs) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        // Page tables and snapshots come last, so that their lengths move no list.
        let mut tables = Lists::default();
        for Segment { rows, first_position, state, .. } in
            batch.segments().iter().filter(|segment| !segment.rows.is_empty())
        {
            let end = first_position + rows.len();
            assert!(state.settled == state.position || (*first_position..=end).contains(&state.settled));
            assert!((end - state.settled).max(first_position - state.position) <= LOGGED_ROWS);
            let [position, first_position, settled, end] =
                [state.position, *first_position, state.settled, end].map(|at| at as u32);
            let (pages, log) = (tables.push(&state.pages), tables.push(&state.log));
            let source = match state.source.is_empty() {
                _ if position == 0 => NONE,
                true => pages,
                false => tables.push(&state.source),
            };

            let start = line_ups.len() as u32;
            let of_history =
                (0..history).map(|row| [source, if source == NONE { NONE } else { first_history_spot + row }]);
            let logged = (0..first_position - position).map(|row| [log, first_log_spot + row]);
            let inputs = of_history.chain(logged).chain(rows.clone().map(|row| [NONE, row as u32]));
            line_ups.extend(inputs.zip(start..).map(|([pages, spot], line)| [line, pages, spot]));

            let snapshots =
                Vec::from_iter(state.snapshots.iter().map(|(mark, pages)| [*mark as u32, tables.push(pages)]));
            for &[mark, pages] in snapshots.iter().chain(&[[settled, pages]]) {
                keeps.extend((0..history).map(|row| [start + mark - position + row, pages, first_history_spot + row]));
            }
            keeps.extend(
                (0..end - settled).map(|row| [start + history + settled - position + row, log, first_log_spot + row]),
            );

            let (first_prepared, first_row, count) =
                (first_lines.len() as u32, rows.start as u32, snapshots.len() as u32);
            let snapshots = tables.push(snapshots.as_flattened());
            runs.push([
                first_prepared,
                first_row,
                position,
                first_position,
                settled,
                end,
                source,
                pages,
                snapshots,
                count,
            ]);
            first_lines.extend((start..start + end - position).map(|line| [line]));
        }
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
        self.plans.values_mut().for_each(|plan| plan.is_current = false);
    }

    pub fn recur(
        &mut self,
        stream: &mut Stream,
        Recurrence { layer, convolution, decay_rates, decay_biases }: &Recurrence<Allocation>,
        batch: &Batch,
        projected: &CudaRows,
        pages: &CudaPages,
        out: &mut CudaRows,
    ) -> Result<()> {
        let shape = pages.format.recurrent[*layer].shape;
        let DeltaShape { key_heads, value_heads, key_dim, value_dim, taps, heads_take_turns } = shape;
        let key = [value_heads as u32, taps as u32 - 1];
        let plan = self.plans.entry(key).or_default();
        if !plan.is_current {
            plan.write(key, batch);
            plan.is_current = plan.lists.send(stream).map(|_| true)?;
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
            let [tables, work] = [plan.first_table_word, first_word].map(|word| plan.lists.address.after_words(word));
            let arguments =
                Arguments::new(&[pages.address(), pages.spots(*layer), tables, work, projected.address()], &[])
                    .and(&[convolution.address, decay_rates.address, decay_biases.address], &[])
                    .and(&[lines, prepared, output], &[pages.format.words, projected.width, stride])
                    .and(&[], &[key_heads, value_heads, key_dim, value_dim, taps, heads_take_turns.into()]);
            stream.launch(Launch::new(kernel, [count, y, z], THREADS), arguments);
        }
        Ok(())
    }
}
