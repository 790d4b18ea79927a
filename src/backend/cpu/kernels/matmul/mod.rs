//! Multiplies rows by packed weights. Lanes, tiles and threads split the outputs, never a sum.

mod activations;
mod float_panel;
mod float_tile;
mod integer_tile;
mod panels;
mod quant_panel;
mod tile;

use activations::QuantizeRows;
use float_panel::DEPTH_STEP;
use panels::Section;
pub use panels::{PackedMatrix, Packer};
use tile::{Tile, TileSums, Tiling};

use super::pool::{Disjoint, Pool};
use super::simd::{Kernel, Simd, VIRTUAL_LANES};
use crate::tensor::Encoding;

/// Panels are read in pairs for up to this many rows, because one panel of narrow vectors then has too few independent
/// accumulators to keep up with memory.
const PAIRED_PANEL_ROWS: usize = 2;
/// The prefetch distance when a panel is read only once.
const STREAM_AHEAD_BYTES: usize = 2048;

/// Says how each sum is written to the output.
#[derive(Clone, Copy)]
pub enum Epilogue {
    Store,
    /// The sum is added to what the output holds, as a residual connection needs.
    Accumulate,
}

/// Holds the input after it is packed into tiles of rows.
#[derive(Default)]
pub struct MatmulScratch {
    floats: Vec<f32>,
    words: Vec<u32>,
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
    if rows == 0 {
        return;
    }
    let (isa, width, output) = (weights.isa, weights.inputs(), Disjoint::new(output));
    let (lanes, registers) = isa.lanes_and_registers();
    for section in &weights.sections {
        let (tiling, row_size, paired);
        match section.encoding {
            Encoding::Float(_) => {
                tiling = Tiling { rows, count: rows.div_ceil(float_tile::tile_rows(registers)) };
                (row_size, paired) =
                    (width.next_multiple_of(DEPTH_STEP), rows <= PAIRED_PANEL_ROWS && lanes < VIRTUAL_LANES);
                pack_tiles(pool, input, tiling, row_size, &mut scratch.floats, |rows, tile| {
                    float_tile::pack_rows(rows, width, tile)
                });
            }
            Encoding::Blocks(quant) => {
                let bits = quant.shape().bits;
                tiling = Tiling { rows, count: rows.div_ceil(integer_tile::tile_rows(registers, bits)) };
                (row_size, paired) = (activations::words_per_row(quant.shape(), width), false);
                pack_tiles(pool, input, tiling, row_size, &mut scratch.words, |rows, tile| {
                    isa.run(QuantizeRows { rows, width, bits, tile })
                });
            }
        }
        let (scratch, tasks) = (&*scratch, section.panels.div_ceil(if paired { 2 } else { 1 }));
        pool.for_each(tasks, |task| {
            // A pair's panels are half the matrix apart: long unbroken streams read faster than neighbours do.
            let pair = [task, task + tasks];
            let panels = &pair[..if pair[1] < section.panels { 2 } else { 1 }];
            isa.run(PanelPass { scratch, row_size, tiling, weights, section, panels, epilogue, output: &output });
        });
    }
}

fn pack_tiles<T: Copy + Default + Send>(
    pool: &mut Pool,
    input: &[f32],
    tiling: Tiling,
    row_size: usize,
    tiles: &mut Vec<T>,
    pack: impl Fn(&[f32], &mut [T]) + Sync,
) {
    if tiles.len() < tiling.rows * row_size {
        tiles.resize(tiling.rows * row_size, T::default());
    }
    let (width, tiles) = (input.len() / tiling.rows, Disjoint::new(tiles));
    pool.for_each(tiling.count, |tile| {
        let rows = tiling.rows_of(tile);
        // SAFETY: tiles hold different rows.
        let tile = unsafe { tiles.slice(rows.start * row_size..rows.end * row_size) };
        pack(&input[rows.start * width..rows.end * width], tile);
    });
}

/// A task that multiplies every row by one or two panels.
struct PanelPass<'a> {
    scratch: &'a MatmulScratch,
    /// The number of scratch elements that each row takes.
    row_size: usize,
    tiling: Tiling,
    weights: &'a PackedMatrix,
    section: &'a Section,
    panels: &'a [usize],
    epilogue: Epilogue,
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
        let ahead_bytes = panel_bytes.div_ceil(self.tiling.count);
        let lead = if self.tiling.count == 1 { STREAM_AHEAD_BYTES } else { panel_bytes };
        for index in 0..self.tiling.count {
            let rows = self.tiling.rows_of(index);
            let ahead = panels.as_ptr().wrapping_add(lead + index * ahead_bytes);
            let input = rows.start * self.row_size..rows.end * self.row_size;
            match self.section.encoding {
                Encoding::Float(dtype) => {
                    let tile =
                        Tile { input: &self.scratch.floats[input], panels, panel_bytes, ahead, ahead_bytes, sums };
                    tile.multiply(simd, dtype, rows.len(), self.panels.len());
                }
                Encoding::Blocks(quant) => {
                    let tile =
                        Tile { input: &self.scratch.words[input], panels, panel_bytes, ahead, ahead_bytes, sums };
                    tile.multiply(simd, quant, rows.len());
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
        if self.weights.gated {
            let (gate, up) = (simd.read(sums), simd.read(&sums[S::LANES..]));
            let silu = simd.div(gate, simd.add(simd.splat(1.0), simd.exp(simd.sub(simd.splat(0.0), gate))));
            simd.write(simd.mul(silu, up), sums);
            width = S::LANES;
        }
        let first = self.section.outputs.start + panel * width;
        let columns = first..self.section.outputs.end.min(first + width);
        // SAFETY: each panel belongs to one task, and owns these columns of every row.
        let out = unsafe { self.output.slice(row * outputs + columns.start..row * outputs + columns.end) };
        let mut vectors = out.chunks_exact_mut(S::LANES);
        let mut done = 0;
        for out in &mut vectors {
            let sum = simd.read(&sums[done..]);
            match self.epilogue {
                Epilogue::Store => simd.write(sum, out),
                Epilogue::Accumulate => simd.write(simd.add(simd.read(out), sum), out),
            }
            done += S::LANES;
        }
        for (out, sum) in vectors.into_remainder().iter_mut().zip(&sums[done..]) {
            match self.epilogue {
                Epilogue::Store => *out = *sum,
                Epilogue::Accumulate => *out += *sum,
            }
        }
    }
}
