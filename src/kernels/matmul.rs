//! Rows times packed weights. Each output is one chain of fused multiply-adds over the inputs, in order: lanes, tiles
//! and threads split the outputs, never the sum.

use std::ops::Range;

use super::panels::{DEPTH_STEP, PackedMatrix};
use super::pool::{Disjoint, Pool};
use super::simd::{Kernel, Simd, VIRTUAL_LANES};
use crate::tensor::Dtype;

const MAX_TILE_ROWS: usize = 12;
/// With so few rows, one panel of narrow vectors has too few independent chains to keep up with memory.
const PAIRED_PANEL_ROWS: usize = 2;
/// How far ahead of a single pass over a panel its weights are requested.
const STREAM_AHEAD_BYTES: usize = 2048;

/// What becomes of each sum.
#[derive(Clone, Copy)]
pub enum Epilogue {
    Store,
    /// Added to what the output holds: a residual connection.
    Accumulate,
}

#[derive(Default)]
pub struct MatmulScratch {
    /// The input as tiles of rows, each laid out as `[depth / DEPTH_STEP][row][DEPTH_STEP]`.
    tiles: Vec<f32>,
}

/// Splits rows into tiles that fit the registers, as evenly as can be.
#[derive(Clone, Copy)]
struct Tiling {
    rows: usize,
    count: usize,
}

impl Tiling {
    fn rows_of(self, tile: usize) -> Range<usize> {
        self.rows * tile / self.count..self.rows * (tile + 1) / self.count
    }
}

/// Two accumulators for each row leave a quarter of the registers for weights and inputs.
const fn tile_rows(registers: usize) -> usize {
    registers * 3 / 8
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
    let (lanes, registers) = weights.isa.lanes_and_registers();
    let tiling = Tiling { rows, count: rows.div_ceil(tile_rows(registers)) };
    let tiles = pack_input(pool, scratch, input, weights, tiling);
    let output = Disjoint::new(output);
    let paired = rows <= PAIRED_PANEL_ROWS && lanes < VIRTUAL_LANES;
    let tasks = weights.panels.div_ceil(if paired { 2 } else { 1 });
    pool.for_each(tasks, |task| {
        // A pair's panels are half the matrix apart: long unbroken streams read faster than neighbours do.
        let pair = [task, task + tasks];
        let panels = &pair[..if pair[1] < weights.panels { 2 } else { 1 }];
        weights.isa.run(PanelPass { tiles, tiling, weights, panels, epilogue, output: &output });
    });
}

fn pack_input<'a>(
    pool: &mut Pool,
    scratch: &'a mut MatmulScratch,
    input: &[f32],
    weights: &PackedMatrix,
    tiling: Tiling,
) -> &'a [f32] {
    let (width, depth) = (weights.inputs(), weights.depth());
    if scratch.tiles.len() < tiling.rows * depth {
        scratch.tiles.resize(tiling.rows * depth, 0.0);
    }
    let tiles = Disjoint::new(&mut scratch.tiles);
    pool.for_each(tiling.count, |tile| {
        let rows = tiling.rows_of(tile);
        // SAFETY: tiles hold different rows.
        let blocks = unsafe { tiles.slice(rows.start * depth..rows.end * depth) }.as_chunks_mut::<DEPTH_STEP>().0;
        for (index, row) in input[rows.start * width..rows.end * width].chunks_exact(width).enumerate() {
            let (whole, tail) = row.as_chunks::<DEPTH_STEP>();
            for (step, block) in whole.iter().enumerate() {
                blocks[step * rows.len() + index] = *block;
            }
            if !tail.is_empty() {
                blocks[whole.len() * rows.len() + index] = super::simd::padded_block(tail, 0.0);
            }
        }
    });
    &scratch.tiles[..tiling.rows * depth]
}

/// A tile's sums, as `[row][panel][side][lane]` with no gaps.
type TileSums = [f32; MAX_TILE_ROWS * 2 * VIRTUAL_LANES];

/// Every row times one panel or two.
struct PanelPass<'a> {
    tiles: &'a [f32],
    tiling: Tiling,
    weights: &'a PackedMatrix,
    panels: &'a [usize],
    epilogue: Epilogue,
    output: &'a Disjoint<'a, f32>,
}

impl Kernel for PanelPass<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (weights, depth, panel_bytes) = (self.weights, self.weights.depth(), self.weights.panel_bytes());
        let (first, last) = (self.panels[0], self.panels[self.panels.len() - 1]);
        let panels = &weights.data[first * panel_bytes..(last + 1) * panel_bytes];
        let mut sums: TileSums = [0.0; _];
        // Several passes over a panel each request their share of the next one, so that memory is busy throughout.
        let ahead_step = (panel_bytes / depth).div_ceil(self.tiling.count);
        let lead = if self.tiling.count == 1 { STREAM_AHEAD_BYTES } else { panel_bytes };
        for index in 0..self.tiling.count {
            let rows = self.tiling.rows_of(index);
            let ahead = panels.as_ptr().wrapping_add(lead + index * ahead_step * depth);
            let input = &self.tiles[rows.start * depth..rows.end * depth];
            let tile = Tile { input, panels, depth, ahead, ahead_step, sums: &mut sums };
            tile.multiply(simd, weights.dtype, rows.len(), self.panels.len());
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
        let columns = panel * width..outputs.min((panel + 1) * width);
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

/// As many rows as fit the registers, times one panel or two.
struct Tile<'a> {
    input: &'a [f32],
    /// From the start of the first panel to the end of the last.
    panels: &'a [u8],
    depth: usize,
    /// The address to prefetch at the first input, and its advance for each input.
    ahead: *const u8,
    ahead_step: usize,
    sums: &'a mut TileSums,
}

impl Tile<'_> {
    #[inline(always)]
    fn multiply<S: Simd>(self, simd: S, dtype: Dtype, rows: usize, panels: usize) {
        macro_rules! shapes {
            ($(($rows:literal, $panels:literal))*) => {
                match (rows, panels) {
                    $(($rows, $panels) if const { $rows <= tile_rows(S::REGISTERS) } => match dtype {
                        Dtype::Bf16 => simd.run(Shaped::<$rows, $panels, { Dtype::Bf16 as u8 }>(self)),
                        Dtype::F16 => simd.run(Shaped::<$rows, $panels, { Dtype::F16 as u8 }>(self)),
                        Dtype::F32 => simd.run(Shaped::<$rows, $panels, { Dtype::F32 as u8 }>(self)),
                    },)*
                    _ => unreachable!("no tile of {rows} rows and {panels} panels"),
                }
            };
        }
        shapes!((1, 2)(2, 2)(1, 1)(2, 1)(3, 1)(4, 1)(5, 1)(6, 1)(7, 1)(8, 1)(9, 1)(10, 1)(11, 1)(12, 1));
    }
}

struct Shaped<'a, const ROWS: usize, const PANELS: usize, const DTYPE: u8>(Tile<'a>);

impl<const ROWS: usize, const PANELS: usize, const DTYPE: u8> Kernel for Shaped<'_, ROWS, PANELS, DTYPE> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Tile { input, panels, depth, mut ahead, ahead_step, sums } = self.0;
        let line_bytes = 2 * S::LANES * if DTYPE == Dtype::F32 as u8 { 4 } else { 2 };
        let panel_bytes = depth * line_bytes;
        assert!(input.len() == ROWS * depth && panels.len() >= PANELS * panel_bytes);
        const { assert!(PANELS <= 2) };
        let gap = panels.len() - panel_bytes;
        let mut chains = [[[simd.splat(0.0); 2]; PANELS]; ROWS];
        let mut line = panels.as_ptr();
        for block in input.as_chunks::<DEPTH_STEP>().0.as_chunks::<ROWS>().0 {
            for step in 0..DEPTH_STEP {
                for panel in 0..PANELS {
                    simd.prefetch(ahead.wrapping_add(panel * gap));
                    // SAFETY: `line` has advanced fewer than `depth` times, so by the assertion it is in the first
                    // panel, and the second ends where `panels` does.
                    let weights = unsafe { load_line::<S, DTYPE>(simd, line.add(panel * gap)) };
                    for row in 0..ROWS {
                        let value = simd.splat(block[row][step]);
                        for side in 0..2 {
                            chains[row][panel][side] = simd.mul_add(value, weights[side], chains[row][panel][side]);
                        }
                    }
                }
                line = line.wrapping_add(line_bytes);
                ahead = ahead.wrapping_add(ahead_step);
            }
        }
        for row in 0..ROWS {
            for panel in 0..PANELS {
                for side in 0..2 {
                    simd.write(chains[row][panel][side], &mut sums[((row * PANELS + panel) * 2 + side) * S::LANES..]);
                }
            }
        }
    }
}

/// # Safety
/// A whole line of a panel of this type must be readable at `line`.
#[inline(always)]
unsafe fn load_line<S: Simd, const DTYPE: u8>(simd: S, line: *const u8) -> [S::Vector; 2] {
    // SAFETY: each arm reads `2 * LANES` values of its type, which is one line.
    unsafe {
        if DTYPE == Dtype::Bf16 as u8 {
            simd.load_bf16_pairs(line.cast())
        } else if DTYPE == Dtype::F16 as u8 {
            [simd.load_f16(line.cast()), simd.load_f16(line.cast::<u16>().add(S::LANES))]
        } else {
            [simd.load(line.cast()), simd.load(line.cast::<f32>().add(S::LANES))]
        }
    }
}
