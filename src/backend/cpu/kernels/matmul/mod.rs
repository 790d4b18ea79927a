//! Multiplies rows by packed weights. Work is divided among lanes, tiles and threads only by output, so every sum keeps
//! one order.

mod activations;
mod fast_panel;
mod fast_tile;
mod float_panel;
mod float_tile;
mod integer_tile;
mod panels;
mod quant_panel;
mod stripes;
mod tile;
mod weight_only_panel;
mod weight_only_tile;
mod widening_tile;

use std::ops::Range;

use activations::QuantizeRows;
use fast_tile::RoundRows;
use float_panel::DEPTH_STEP;
use panels::{Form, Section};
pub use panels::{PackedMatrix, Packer};
use stripes::Pieces;
use tile::{AlignedSums, Tile, Tiling};
use weight_only_tile::Codes;

use super::memory::aligned;
use super::pointwise::gated;
use super::pool::{Disjoint, Pool};
use super::simd::{Kernel, Simd, padded_block};
use crate::tensor::Dtype;

/// When several tasks share a panel, each gets at least this many tiles, to amortize reading the panel.
const LEAST_TILES_IN_TASK: usize = 3;

/// Says how each sum is written to the output.
#[derive(Clone, Copy)]
pub enum Epilogue<'a> {
    Store,
    /// The sum is added to what the output holds, as a residual connection needs.
    Accumulate,
    /// A gated matrix adds these values to its sums before the activation. Each row has the gate's addends and then the
    /// up projection's.
    StoreAdding(&'a [f32]),
}

/// Holds the input after it is packed into tiles of rows.
#[derive(Default)]
pub struct MatmulScratch {
    floats: Vec<f32>,
    words: Vec<u32>,
    tiles: Vec<Range<usize>>,
    /// Each thread has room for a panel of weight-only codes, widened to f32.
    widened: Vec<Vec<f32>>,
}

/// Neighbouring rows that are multiplied by one matrix.
pub struct RowGroup<'a> {
    pub rows: Range<usize>,
    pub weights: &'a PackedMatrix,
}

pub fn matmul(
    pool: &mut Pool,
    scratch: &mut MatmulScratch,
    input: &[f32],
    weights: &PackedMatrix,
    epilogue: Epilogue,
    output: &mut [f32],
) {
    let rows = input.len() / weights.inputs();
    assert!(input.len() == rows * weights.inputs() && output.len() == rows * weights.outputs());
    if rows > 0 {
        matmul_groups(pool, scratch, input, &[RowGroup { rows: 0..rows, weights }], epilogue, output);
    }
}

/// Multiplies each group of rows by its own matrix. All the matrices must have the same shape. The groups run as one
/// job, because a single expert may have too little work to occupy every thread.
pub fn matmul_groups(
    pool: &mut Pool,
    scratch: &mut MatmulScratch,
    input: &[f32],
    groups: &[RowGroup],
    epilogue: Epilogue,
    output: &mut [f32],
) {
    assert!(groups.windows(2).all(|pair| pair[0].rows.end <= pair[1].rows.start));
    let output = Disjoint::new(output);
    for alike in groups.chunk_by(|a, b| a.weights.is_packed_like(b.weights)) {
        for section in 0..alike[0].weights.sections.len() {
            multiply_section(pool, scratch, input, alike, section, epilogue, &output);
        }
    }
}

fn multiply_section(
    pool: &mut Pool,
    scratch: &mut MatmulScratch,
    input: &[f32],
    groups: &[RowGroup],
    section: usize,
    epilogue: Epilogue,
    output: &Disjoint<f32>,
) {
    let isa = groups[0].weights.isa;
    let width = groups[0].weights.inputs();
    let first = &groups[0].weights.sections[section];
    let registers = isa.lanes_and_registers().1;
    let (tile_rows, row_size) = match first.form {
        Form::Float(_) | Form::WeightOnly(_) => (float_tile::tile_rows(registers), width.next_multiple_of(DEPTH_STEP)),
        Form::WidenedMxfp4 => (widening_tile::tile_rows(registers), width),
        Form::Blocks(quant) => {
            (integer_tile::tile_rows(registers, quant.shape()), activations::words_per_row(quant.shape(), width))
        }
        Form::Fast(integers) => {
            (fast_tile::tile_rows(registers, integers), width.div_ceil(integers.group()) * integers.row_words())
        }
    };
    let tiling_of = |group: &RowGroup| Tiling::new(group.rows.clone(), tile_rows);
    let MatmulScratch { floats, words, tiles, widened } = scratch;
    tiles.clear();
    tiles.extend(groups.iter().flat_map(|group| tiling_of(group).tiles()));
    match first.form {
        Form::Float(_) | Form::WidenedMxfp4 | Form::WeightOnly(_) => {
            pack_tiles(pool, input, width, tiles, row_size, floats, |rows, tile| {
                let Some(order) = &first.input_order else { return float_tile::pack_rows(rows, width, tile) };
                let reordered = rows.chunks_exact(width).flat_map(|row| order.iter().map(|&input| row[input as usize]));
                float_tile::pack_rows(&Vec::from_iter(reordered), width, tile)
            });
        }
        Form::Blocks(quant) => pack_tiles(pool, input, width, tiles, row_size, words, |rows, tile| {
            isa.run(QuantizeRows { rows, width, shape: quant.shape(), tile })
        }),
        Form::Fast(integers) => pack_tiles(pool, input, width, tiles, row_size, words, |rows, tile| {
            isa.run(RoundRows { rows, width, integers, tile })
        }),
    }

    // A narrow matrix has too few panels to occupy many cores, so the tasks also divide the rows.
    let takes_pairs = matches!(first.form, Form::WeightOnly(_)) && groups.iter().all(|group| group.rows.len() == 1);
    let panels_in_task = if takes_pairs { 2 } else { 1 };
    let panels = first.stripes.panels.div_ceil(panels_in_task);
    let most_parts = (tiles.len() / groups.len() / LEAST_TILES_IN_TASK).max(1);
    let parts = pool.enough_tasks().div_ceil(groups.len() * panels).min(most_parts);
    widened.resize_with(pool.threads(), Vec::new);
    pool.for_each_with(widened, groups.len() * panels * parts, |widened, task| {
        let group = &groups[task / parts / panels];
        let panel = task / parts % panels * panels_in_task;
        let part = task % parts;
        let weights = group.weights;
        let section = &group.weights.sections[section];
        let tiling = tiling_of(group);
        let tiles = tiling.count * part / parts..tiling.count * (part + 1) / parts;
        isa.run(PanelPass {
            floats,
            words,
            widened,
            row_size,
            tiling,
            tiles,
            weights,
            section,
            panel,
            has_next_panel: takes_pairs && panel + 1 < section.stripes.panels,
            epilogue,
            output,
        });
    });
}

fn pack_tiles<T: Copy + Default + Send>(
    pool: &mut Pool,
    input: &[f32],
    width: usize,
    tiles: &[Range<usize>],
    row_size: usize,
    packed: &mut Vec<T>,
    pack: impl Fn(&[f32], &mut [T]) + Sync,
) {
    packed.resize(packed.len().max(input.len() / width * row_size), T::default());
    let packed = Disjoint::new(packed);
    pool.for_each(tiles.len(), |tile| {
        let rows = &tiles[tile];
        // SAFETY: tiles hold different rows.
        let tile = unsafe { packed.slice(rows.start * row_size..rows.end * row_size) };
        pack(&input[rows.start * width..rows.end * width], tile);
    });
}

/// A task that multiplies some tiles of rows by one panel.
struct PanelPass<'a> {
    floats: &'a [f32],
    words: &'a [u32],
    widened: &'a mut Vec<f32>,
    /// The number of scratch elements that each row takes.
    row_size: usize,
    tiling: Tiling,
    tiles: Range<usize>,
    weights: &'a PackedMatrix,
    section: &'a Section,
    panel: usize,
    /// If this is true, the task has one row, and multiplies it by the next panel too.
    has_next_panel: bool,
    epilogue: Epilogue<'a>,
    output: &'a Disjoint<'a, f32>,
}

impl Kernel for PanelPass<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { floats, words, .. } = self;
        let mut widened = std::mem::take(self.widened);
        let lines = self.widen(simd, &mut widened);
        let AlignedSums(sums) = &mut AlignedSums([0.0; _]);
        for (pass, tile) in self.tiles.clone().enumerate() {
            let rows = self.tiling.rows_of(tile);
            let pieces = self.section.stripes.read(self.panel, pass, self.tiles.len());
            let input = rows.start * self.row_size..rows.end * self.row_size;
            match self.section.form {
                Form::WeightOnly(_) if self.has_next_panel => {
                    let [first, second] = self.section.stripes.read_pair(self.panel);
                    let pair = [self.codes::<S>(self.panel, first), self.codes::<S>(self.panel + 1, second)];
                    weight_only_tile::multiply_pair(simd, pair, &floats[input], sums);
                    self.finish(simd, rows.start, self.panel + 1, &mut sums[2 * S::LANES..]);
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
            for (row, sums) in rows.zip(sums.chunks_exact_mut(2 * S::LANES)) {
                self.finish(simd, row, self.panel, sums);
            }
        }
        *self.widened = widened;
    }
}

impl<'a> PanelPass<'a> {
    #[inline(always)]
    fn codes<S: Simd>(&self, index: usize, pieces: Pieces<'a>) -> Codes<'a> {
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

    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, row: usize, panel: usize, sums: &mut [f32]) {
        let outputs = self.weights.outputs();
        let mut width = 2 * S::LANES;
        if let Some(gating) = &self.weights.gating {
            let mut gate = simd.read(sums);
            let mut up = simd.read(&sums[S::LANES..]);
            if let Some([of_gate, of_up]) = &gating.biases {
                gate = simd.add(gate, simd.read(&of_gate[panel * S::LANES..]));
                up = simd.add(up, simd.read(&of_up[panel * S::LANES..]));
            }
            if let Epilogue::StoreAdding(addends) = self.epilogue {
                let (of_gate, of_up) = addends[2 * row * outputs..][..2 * outputs].split_at(outputs);
                gate = simd.add(gate, read_padded(simd, &of_gate[panel * S::LANES..]));
                up = simd.add(up, read_padded(simd, &of_up[panel * S::LANES..]));
            }
            simd.write(gated(simd, gating.activation, gate, up), sums);
            width = S::LANES;
        }
        let first = self.section.outputs.start + panel * width;
        let columns = first..self.section.outputs.end.min(first + width);
        // SAFETY: each tile meets each panel in one task, which owns these columns of the tile's rows.
        let out = unsafe { self.output.slice(row * outputs + columns.start..row * outputs + columns.end) };
        let mut vectors = out.chunks_exact_mut(S::LANES);
        let mut done = 0;
        for out in &mut vectors {
            let sum = simd.read(&sums[done..]);
            match self.epilogue {
                Epilogue::Store | Epilogue::StoreAdding(_) => simd.write(sum, out),
                Epilogue::Accumulate => simd.write(simd.add(simd.read(out), sum), out),
            }
            done += S::LANES;
        }
        for (out, sum) in vectors.into_remainder().iter_mut().zip(&sums[done..]) {
            match self.epilogue {
                Epilogue::Store | Epilogue::StoreAdding(_) => *out = *sum,
                Epilogue::Accumulate => *out += *sum,
            }
        }
    }
}

#[inline(always)]
fn read_padded<S: Simd>(simd: S, values: &[f32]) -> S::Vector {
    if values.len() >= S::LANES { simd.read(values) } else { simd.read(&padded_block(values, 0.0)) }
}
