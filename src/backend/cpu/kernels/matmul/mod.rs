//! Multiplies rows by packed weights. Lanes, tiles and threads split the outputs, never a sum.

mod activations;
mod fast_panel;
mod fast_tile;
mod float_panel;
mod float_tile;
mod integer_tile;
mod panels;
mod quant_panel;
mod tile;

use std::ops::Range;

use activations::QuantizeRows;
use fast_tile::RoundRows;
use float_panel::DEPTH_STEP;
use panels::{Form, Section};
pub use panels::{PackedMatrix, Packer};
use tile::{Tile, TileSums, Tiling};

use super::pointwise::gated;
use super::pool::{Disjoint, Pool};
use super::simd::{Kernel, Simd, VIRTUAL_LANES, padded_block};

/// Panels are read in pairs for up to this many rows, because one panel of narrow vectors then has too few independent
/// accumulators to keep up with memory.
const PAIRED_PANEL_ROWS: usize = 2;
/// A task that shares its panel with others has at least this many tiles, to pay for reading it.
const LEAST_TILES_IN_TASK: usize = 3;
/// The prefetch distance when a panel is read only once.
const STREAM_AHEAD_BYTES: usize = 2048;

/// Says how each sum is written to the output.
#[derive(Clone, Copy)]
pub enum Epilogue<'a> {
    Store,
    /// The sum is added to what the output holds, as a residual connection needs.
    Accumulate,
    /// A gated matrix adds these to its sums, before the activation. A row has its gate's, and then its up projection's.
    StoreAdding(&'a [f32]),
}

/// Holds the input after it is packed into tiles of rows.
#[derive(Default)]
pub struct MatmulScratch {
    floats: Vec<f32>,
    words: Vec<u32>,
    tiles: Vec<Range<usize>>,
    /// The index of each group's first task.
    first_tasks: Vec<usize>,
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

/// The groups' matrices have one shape. They share the threads, since one expert may have too little work for them.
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
    let (isa, width, first) = (groups[0].weights.isa, groups[0].weights.inputs(), &groups[0].weights.sections[section]);
    let (lanes, registers) = isa.lanes_and_registers();
    let (tile_rows, row_size, may_pair) = match first.form {
        Form::Float(_) => (float_tile::tile_rows(registers), width.next_multiple_of(DEPTH_STEP), lanes < VIRTUAL_LANES),
        Form::Blocks(quant) => {
            (integer_tile::tile_rows(registers, quant.shape()), activations::words_per_row(quant.shape(), width), false)
        }
        Form::Fast(integers) => {
            (fast_tile::tile_rows(registers, integers), width.div_ceil(integers.group()) * integers.row_words(), false)
        }
    };
    let tiling_of = |group: &RowGroup| Tiling::new(group.rows.clone(), tile_rows);
    let MatmulScratch { floats, words, tiles, first_tasks } = scratch;
    tiles.clear();
    tiles.extend(groups.iter().flat_map(|group| tiling_of(group).tiles()));
    match first.form {
        Form::Float(_) => {
            pack_tiles(pool, input, width, tiles, row_size, floats, |rows, tile| {
                float_tile::pack_rows(rows, width, tile)
            });
        }
        Form::Blocks(quant) => pack_tiles(pool, input, width, tiles, row_size, words, |rows, tile| {
            isa.run(QuantizeRows { rows, width, shape: quant.shape(), tile })
        }),
        Form::Fast(integers) => pack_tiles(pool, input, width, tiles, row_size, words, |rows, tile| {
            isa.run(RoundRows { rows, width, integers, tile })
        }),
    }

    let tasks_of =
        |group: &RowGroup| first.panels.div_ceil(if may_pair && group.rows.len() <= PAIRED_PANEL_ROWS { 2 } else { 1 });
    first_tasks.clear();
    let tasks = groups.iter().fold(0, |tasks, group| {
        first_tasks.push(tasks);
        tasks + tasks_of(group)
    });
    // A narrow matrix has fewer panels than many cores need, so the tasks divide its rows too.
    let (scratch, most_parts) = (&*scratch, (scratch.tiles.len() / groups.len() / LEAST_TILES_IN_TASK).max(1));
    let parts = pool.enough_tasks().div_ceil(tasks).min(most_parts);
    pool.for_each(tasks * parts, |task| {
        let (task, part) = (task / parts, task % parts);
        let index = scratch.first_tasks.partition_point(|&first| first <= task) - 1;
        let (group, task) = (&groups[index], task - scratch.first_tasks[index]);
        let (weights, section, tiling) = (group.weights, &group.weights.sections[section], tiling_of(group));
        // A pair's panels are half the matrix apart: long unbroken streams read faster than neighbours do.
        let pair = [task, task + tasks_of(group)];
        let panels = &pair[..if pair[1] < section.panels { 2 } else { 1 }];
        let tiles = tiling.count * part / parts..tiling.count * (part + 1) / parts;
        isa.run(PanelPass { scratch, row_size, tiling, tiles, weights, section, panels, epilogue, output });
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

/// A task that multiplies some tiles of rows by one or two panels.
struct PanelPass<'a> {
    scratch: &'a MatmulScratch,
    /// The number of scratch elements that each row takes.
    row_size: usize,
    tiling: Tiling,
    tiles: Range<usize>,
    weights: &'a PackedMatrix,
    section: &'a Section,
    panels: &'a [usize],
    epilogue: Epilogue<'a>,
    output: &'a Disjoint<'a, f32>,
}

impl Kernel for PanelPass<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let panel_bytes = self.section.panel_bytes();
        let (first, last) = (self.panels[0], self.panels[self.panels.len() - 1]);
        let panels = &self.section.data[first * panel_bytes..(last + 1) * panel_bytes];
        let sums: &mut TileSums = &mut [0.0; _];
        // When a panel is read several times, each pass prefetches its share of the next one, so memory stays busy.
        let ahead_bytes = panel_bytes.div_ceil(self.tiles.len().max(1));
        let lead = if self.tiling.count == 1 { STREAM_AHEAD_BYTES } else { panel_bytes };
        for (index, tile) in self.tiles.clone().enumerate() {
            let rows = self.tiling.rows_of(tile);
            let ahead = panels.as_ptr().wrapping_add(lead + index * ahead_bytes);
            let input = rows.start * self.row_size..rows.end * self.row_size;
            match self.section.form {
                Form::Float(dtype) => {
                    let tile =
                        Tile { input: &self.scratch.floats[input], panels, panel_bytes, ahead, ahead_bytes, sums };
                    tile.multiply(simd, dtype, rows.len(), self.panels.len());
                }
                Form::Blocks(quant) => {
                    let tile =
                        Tile { input: &self.scratch.words[input], panels, panel_bytes, ahead, ahead_bytes, sums };
                    tile.multiply(simd, quant, rows.len());
                }
                Form::Fast(integers) => {
                    let tile =
                        Tile { input: &self.scratch.words[input], panels, panel_bytes, ahead, ahead_bytes, sums };
                    tile.multiply_fast(simd, integers, rows.len());
                }
            }
            let mut sums = sums.chunks_exact_mut(2 * S::LANES);
            for row in rows {
                for &panel in self.panels {
                    self.finish(simd, row, panel, sums.next().expect("the sums hold a whole tile"));
                }
            }
        }
    }
}

impl PanelPass<'_> {
    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, row: usize, panel: usize, sums: &mut [f32]) {
        let outputs = self.weights.outputs();
        let mut width = 2 * S::LANES;
        if let Some(gating) = &self.weights.gating {
            let (mut gate, mut up) = (simd.read(sums), simd.read(&sums[S::LANES..]));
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
