//! One task of the matmul: it multiplies tiles of rows by a panel, and writes the sums to the output.

use std::ops::Range;

use super::super::low_rank::{Up, Updates};
use super::super::memory::{Upcoming, aligned};
use super::super::pointwise::gated;
use super::super::pool::Disjoint;
use super::super::simd::{Kernel, Simd, VIRTUAL_LANES, padded_block};
use super::fast_panel::Integers;
use super::float_panel::DEPTH_STEP;
use super::panels::{Form, PackedMatrix, Section};
use super::stripes::Pieces;
use super::tile::{AlignedSums, Tile, Tiling};
use super::weight_only_tile::{self, Codes};
use crate::tensor::Dtype;

/// Says how each sum is written to the output.
#[derive(Clone, Copy)]
pub enum Epilogue {
    Store,
    /// The sum is added to what the output holds, as a residual connection needs.
    Accumulate,
}

/// Holds one thread's buffers. It is aligned to prevent false sharing.
#[derive(Default)]
#[repr(align(128))]
pub struct PassScratch {
    /// A panel of weight-only codes, widened to f32.
    widened: Vec<f32>,
    /// The outputs of [`Up`].
    addends: Vec<f32>,
    upcoming: Upcoming,
}

/// Where the sums go, and what is added to them on the way.
pub struct Output<'a> {
    pub values: Disjoint<'a, f32>,
    pub epilogue: Epilogue,
    pub updates: Option<&'a Updates<'a>>,
}

pub(super) struct PanelPass<'a> {
    pub floats: &'a [f32],
    pub words: &'a [u32],
    /// The number of elements of `floats` or `words` that each row takes.
    pub row_size: usize,
    pub tiling: Tiling,
    pub tiles: Range<usize>,
    pub weights: &'a PackedMatrix,
    pub section: &'a Section,
    pub panel: usize,
    /// If this is true, the task has one row, and multiplies it by the next panel too.
    pub has_next_panel: bool,
    pub output: &'a Output<'a>,
}

impl Kernel for (&PanelPass<'_>, &mut PassScratch) {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (pass, scratch) = self;
        pass.multiply(simd, scratch);
    }
}

impl PanelPass<'_> {
    #[inline(always)]
    fn multiply<S: Simd>(&self, simd: S, scratch: &mut PassScratch) {
        let &Self { floats, words, .. } = self;
        let lines = self.widen(simd, &mut scratch.widened);
        scratch.upcoming.0.clear();
        let addends = self.project_up(simd, &mut scratch.addends, &mut scratch.upcoming);
        let mut addends = addends.chunks_exact(2 * S::LANES);
        let Upcoming(runs) = &scratch.upcoming;
        let runs_in_pass = runs.len().div_ceil(self.tiles.len().max(1));
        let mut shares = runs.chunks(runs_in_pass.max(1));
        let AlignedSums(sums) = &mut AlignedSums([0.0; _]);
        for (pass, tile) in self.tiles.clone().enumerate() {
            let rows = self.tiling.rows_of(tile);
            let mut pieces = self.section.stripes.read(self.panel, pass, self.tiles.len());
            pieces.others = shares.next().unwrap_or_default().iter();
            if simd.has_fast_prefetcher() && self.outruns_prefetching::<S>(rows.len()) {
                pieces.stop_prefetching();
            }
            let input = rows.start * self.row_size..rows.end * self.row_size;
            match self.section.form {
                Form::WeightOnly(_) if self.has_next_panel => {
                    let [first, second] = self.section.stripes.read_pair(self.panel);
                    let pair = [self.codes::<S>(self.panel, first), self.codes::<S>(self.panel + 1, second)];
                    weight_only_tile::multiply_pair(simd, pair, &floats[input], sums);
                    self.finish(simd, rows.start, self.panel + 1, &sums[2 * S::LANES..], addends.next_back());
                }
                Form::Float(dtype) => Tile { input: &floats[input], pieces, sums }.multiply(simd, dtype, rows.len()),
                Form::WeightOnly(_) if lines.is_empty() => {
                    self.codes::<S>(self.panel, pieces).multiply(simd, &floats[input], rows.len(), sums)
                }
                Form::WeightOnly(_) => {
                    let pieces =
                        Pieces::consecutive(bytemuck::cast_slice(lines), DEPTH_STEP * 2 * S::LANES * size_of::<f32>());
                    Tile { input: &floats[input], pieces, sums }.multiply(simd, Dtype::F32, rows.len())
                }
                Form::WidenedMxfp4 => Tile { input: &floats[input], pieces, sums }.multiply_mxfp4(simd, rows.len()),
                Form::Blocks(quant) => Tile { input: &words[input], pieces, sums }.multiply(simd, quant, rows.len()),
                Form::Fast(integers) => {
                    Tile { input: &words[input], pieces, sums }.multiply_fast(simd, integers, rows.len())
                }
            }
            for (row, sums) in rows.zip(sums.chunks_exact(2 * S::LANES)) {
                self.finish(simd, row, self.panel, sums, addends.next());
            }
        }
    }

    #[inline(always)]
    fn codes<'b, S: Simd>(&'b self, index: usize, pieces: Pieces<'b>) -> Codes<'b> {
        let Form::WeightOnly(panel) = self.section.form else { unreachable!("only such a panel has codes") };
        let divisors = self.section.divisors.get(index * 2 * S::LANES..).unwrap_or_default();
        Codes { panel, pieces, steps: self.row_size / DEPTH_STEP, divisors }
    }

    /// Returns the panel as f32 in `buffer`, if it has weight-only codes and there are too many rows to widen those in
    /// registers. Otherwise it returns nothing.
    #[inline(always)]
    fn widen<'b, S: Simd>(&self, simd: S, buffer: &'b mut Vec<f32>) -> &'b [f32] {
        let has_few_rows =
            self.tiling.count == 1 && self.tiling.rows_of(0).len() <= weight_only_tile::tile_rows(S::REGISTERS);
        if has_few_rows || !matches!(self.section.form, Form::WeightOnly(_)) {
            return &[];
        }
        let lines = aligned(buffer, self.row_size * 2 * S::LANES);
        self.codes::<S>(self.panel, self.section.stripes.read(self.panel, 0, 1)).widen(simd, lines);
        lines
    }

    /// Returns whether a tile does so little with each line that prefetch instructions would only take the load queue
    /// from a fast hardware prefetcher.
    #[inline(always)]
    fn outruns_prefetching<S: Simd>(&self, rows: usize) -> bool {
        let most_rows = match self.section.form {
            Form::Fast(Integers::Halves) => S::LANES / 4,
            Form::Float(_) if S::LANES == VIRTUAL_LANES => 2,
            _ => 0,
        };
        self.tiling.count == 1 && rows <= most_rows
    }

    /// Returns the columns of the output that a panel writes.
    #[inline(always)]
    fn columns<S: Simd>(&self, panel: usize) -> Range<usize> {
        let width = if self.weights.is_gated() { S::LANES } else { 2 * S::LANES };
        let first = self.section.outputs.start + panel * width;
        first..self.section.outputs.end.min(first + width)
    }

    /// Returns the LoRA updates of the task as `[panel][row][side][lane]`, in `buffer`, or nothing if there are none.
    #[inline(always)]
    fn project_up<'b, S: Simd>(&self, simd: S, buffer: &'b mut Vec<f32>, upcoming: &mut Upcoming) -> &'b [f32] {
        let Some(updates) = self.output.updates else { return &[] };
        let rows = self.tiling.rows_of(self.tiles.start).start..self.tiling.rows_of(self.tiles.end - 1).end;
        let panel_size = rows.len() * 2 * S::LANES;
        let all_addends = aligned(buffer, panel_size * (1 + usize::from(self.has_next_panel)));
        for (panel, addends) in (self.panel..).zip(all_addends.chunks_exact_mut(panel_size)) {
            let Range { start, end } = self.columns::<S>(panel);
            let outputs = self.weights.outputs();
            let middle = end.min(start + S::LANES);
            let sides =
                [start..middle, if self.weights.is_gated() { outputs + start..outputs + end } else { middle..end }];
            simd.run(Up { updates, rows: rows.clone(), sides, panel_outputs: end - start, addends, upcoming });
        }
        all_addends
    }

    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, row: usize, panel: usize, sums: &[f32], mut addends: Option<&[f32]>) {
        let mut sides = [simd.read(sums), simd.read(&sums[S::LANES..])];
        if let Some(gating) = &self.weights.gating {
            for side in 0..2 {
                if let Some(biases) = &gating.biases {
                    sides[side] = simd.add(sides[side], simd.read(&biases[side][panel * S::LANES..]));
                }
                if let Some(addends) = addends {
                    sides[side] = simd.add(sides[side], simd.read(&addends[side * S::LANES..]));
                }
            }
            sides[0] = gated(simd, gating.activation, sides[0], sides[1]);
            addends = None;
        }
        let columns = self.columns::<S>(panel);
        let first = row * self.weights.outputs() + columns.start;
        // SAFETY: each tile meets each panel in one task, which owns these columns of the tile's rows.
        let out = unsafe { self.output.values.slice(first..first + columns.len()) };
        for (side, out) in out.chunks_mut(S::LANES).enumerate().take(2) {
            let mut sum = sides[side];
            let is_whole = out.len() == S::LANES;
            if let Epilogue::Accumulate = self.output.epilogue {
                let before = if is_whole { simd.read(out) } else { simd.read(&padded_block(out, 0.0)) };
                sum = simd.add(before, sum);
            }
            if let Some(addends) = addends {
                sum = simd.add(sum, simd.read(&addends[side * S::LANES..]));
            }
            if is_whole {
                simd.write(sum, out);
            } else {
                let mut lanes = [0.0; VIRTUAL_LANES];
                simd.write(sum, &mut lanes);
                out.copy_from_slice(&lanes[..out.len()]);
            }
        }
    }
}
