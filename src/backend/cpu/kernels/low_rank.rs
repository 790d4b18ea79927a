//! Computes LoRA updates. As in the matmul, each output is one chain of fused multiply-adds over its inputs.
//!
//! The down projections run before the matmul. The up projections run inside it, a panel at a time, so that reading
//! their weights overlaps its arithmetic.

use std::io;
use std::ops::Range;

use super::memory::{Arena, Block, Upcoming};
use super::pool::{Disjoint, Pool};
use super::simd::{Isa, Kernel, MAX_PARTS, Simd, VIRTUAL_LANES};
use crate::tensor::{LOW_RANK_BLOCK as BLOCK, LowRank};

const _: () = assert!(BLOCK == VIRTUAL_LANES);
/// This many rows share each load of the weights.
const TILE_ROWS: usize = 4;
/// A task of a down projection takes up to this many rows.
const TASK_ROWS: usize = 32;

/// One input's weights for a block of outputs.
type Line = [f32; BLOCK];

/// A [`LowRank`] whose lines are aligned to cache lines, in huge pages.
pub struct PackedUpdate {
    inputs: usize,
    down: Block,
    parts: Vec<Part>,
}

struct Part {
    ranks: Range<usize>,
    outputs: Range<usize>,
    up: Block,
}

impl PackedUpdate {
    /// Packs an adapter's updates, of which there may be one for each matmul.
    pub fn pack_all(updates: Vec<Option<LowRank>>) -> io::Result<Vec<Option<Self>>> {
        let mut arena = Arena::with_capacity(updates.iter().flatten().map(LowRank::bytes).sum())?;
        updates.into_iter().map(|update| update.map(|update| Self::pack(update, &mut arena)).transpose()).collect()
    }

    fn pack(update: LowRank, arena: &mut Arena) -> io::Result<Self> {
        let down = arena.copy(bytemuck::cast_slice(&update.down))?;
        let mut parts = Vec::new();
        for part in update.parts {
            let up = arena.copy(bytemuck::cast_slice(&part.up))?;
            parts.push(Part { ranks: part.ranks, outputs: part.outputs, up });
        }
        Ok(Self { inputs: update.inputs, down, parts })
    }

    fn down_blocks(&self) -> std::slice::ChunksExact<'_, Line> {
        bytemuck::cast_slice(&self.down).chunks_exact(self.inputs)
    }
}

/// The rows that use one adapter, with that adapter's update.
pub struct UpdatedRows<'a> {
    pub rows: &'a [usize],
    pub update: &'a PackedUpdate,
}

/// A matmul's updates, after their down projections.
pub struct Updates<'a> {
    tiles: Vec<UpTile<'a>>,
}

/// The operands of one part's up projection, for a tile of rows.
struct UpTile<'a> {
    outputs: Range<usize>,
    lines: &'a [Line],
    rows: [usize; TILE_ROWS],
    values: [&'a [f32]; TILE_ROWS],
    /// Only the first tile of a part prefetches its weights.
    is_first: bool,
}

/// Runs the down projections, with `narrow` as the memory for their results. Returns `None` if there are no groups.
pub fn project_down<'a>(
    isa: Isa,
    pool: &mut Pool,
    narrow: &'a mut Vec<f32>,
    groups: &'a [UpdatedRows],
    input: &[f32],
) -> Option<Updates<'a>> {
    let rank = BLOCK * groups.iter().map(|group| group.update.down_blocks().len()).max()?;
    let row_count = input.len() / groups[0].update.inputs;
    narrow.resize(narrow.len().max(row_count * rank), 0.0);
    let output = &Disjoint::new(narrow);
    let mut tasks = Vec::new();
    for group in groups {
        for (block, lines) in group.update.down_blocks().enumerate() {
            tasks.extend(group.rows.chunks(TASK_ROWS).map(|rows| Down { rows, block, lines, input, output, rank }));
        }
    }
    pool.for_each(tasks.len(), |task| isa.run(&tasks[task]));

    let mut tiles = Vec::new();
    for group in groups {
        for Part { ranks, outputs, up } in &group.update.parts {
            for (index, tile) in group.rows.chunks(TILE_ROWS).enumerate() {
                let rows = filled(tile);
                let values = tile_values(rows, narrow, rank, ranks.clone());
                let lines = bytemuck::cast_slice(up);
                tiles.push(UpTile { outputs: outputs.clone(), lines, rows, values, is_first: index == 0 });
            }
        }
    }
    Some(Updates { tiles })
}

/// Multiplies some rows by one block of a down projection.
struct Down<'a> {
    rows: &'a [usize],
    block: usize,
    lines: &'a [Line],
    input: &'a [f32],
    output: &'a Disjoint<'a, f32>,
    rank: usize,
}

impl Kernel for &Down<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        const AHEAD_LINES: usize = 64;
        let lines = self.lines;
        for tile in self.rows.chunks(TILE_ROWS) {
            let rows = filled(tile);
            let values = tile_values(rows, self.input, lines.len(), 0..lines.len());
            let mut chains = [[simd.splat(0.0); TILE_ROWS]; MAX_PARTS];
            for input in 0..lines.len() {
                simd.prefetch(lines.as_ptr().wrapping_add(input + AHEAD_LINES).cast());
                for part in 0..S::PARTS {
                    add_products(simd, &values, input, &lines[input][part * S::LANES..], &mut chains[part]);
                }
            }
            for index in 0..TILE_ROWS {
                let start = rows[index] * self.rank + self.block * BLOCK;
                // SAFETY: no two tasks have both a row and a block in common.
                let out = unsafe { self.output.slice(start..start + BLOCK) };
                for part in 0..S::PARTS {
                    simd.write(chains[part][index], &mut out[part * S::LANES..]);
                }
            }
        }
    }
}

/// A short tile repeats its last row. That costs no time, because fewer chains would only wait on latency.
#[inline(always)]
fn filled(tile: &[usize]) -> [usize; TILE_ROWS] {
    std::array::from_fn(|index| tile[index.min(tile.len() - 1)])
}

#[inline(always)]
fn tile_values(rows: [usize; TILE_ROWS], matrix: &[f32], width: usize, columns: Range<usize>) -> [&[f32]; TILE_ROWS] {
    rows.map(|row| &matrix[row * width + columns.start..][..columns.len()])
}

#[inline(always)]
fn add_products<S: Simd>(
    simd: S,
    values: &[&[f32]; TILE_ROWS],
    input: usize,
    weights: &[f32],
    chains: &mut [S::Vector; TILE_ROWS],
) {
    let weights = simd.read(weights);
    for row in 0..TILE_ROWS {
        chains[row] = simd.mul_add(simd.splat(values[row][input]), weights, chains[row]);
    }
}

/// Runs the up projections for some rows and for the outputs of one panel.
pub(super) struct Up<'a> {
    pub updates: &'a Updates<'a>,
    pub rows: Range<usize>,
    /// The outputs of each side of the panel.
    pub sides: [Range<usize>; 2],
    /// The next panel's outputs are this much higher.
    pub panel_outputs: usize,
    /// Receives the updates as `[row][side][lane]`. An output without one gets -0.0, which changes no bit of a sum.
    pub addends: &'a mut [f32],
    /// Receives the weights that the next panel will read.
    pub upcoming: &'a mut Upcoming,
}

impl Kernel for Up<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        self.addends.fill(-0.0);
        for tile in &self.updates.tiles {
            for side in 0..2 {
                let mut output = self.sides[side].start.max(tile.outputs.start);
                let end = self.sides[side].end.min(tile.outputs.end);
                // If the part doesn't begin at a vector's first lane, the side takes lanes from each of two vectors.
                while output < end {
                    output += self.project(simd, tile, side, output..end);
                }
            }
        }
    }
}

impl Up<'_> {
    /// Computes as many of `outputs` as lie in one vector of the part's weights, and returns their number.
    #[inline(always)]
    fn project<S: Simd>(&mut self, simd: S, tile: &UpTile, side: usize, outputs: Range<usize>) -> usize {
        let rank = tile.values[0].len();
        let in_part = outputs.start - tile.outputs.start;
        let first_lane = in_part % S::LANES;
        let count = outputs.len().min(S::LANES - first_lane);
        // A block is prefetched once, for the panel that takes its first vector.
        let in_next_panel = in_part + self.panel_outputs;
        if tile.is_first && in_next_panel % BLOCK < S::LANES {
            let first_line = in_next_panel / BLOCK * rank;
            self.upcoming.add(tile.lines.get(first_line..first_line + rank).unwrap_or_default());
        }
        if tile.rows.iter().all(|row| !self.rows.contains(row)) {
            return count;
        }

        let lines = &tile.lines[in_part / BLOCK * rank..][..rank];
        let vector = in_part % BLOCK / S::LANES * S::LANES;
        let mut values = tile.values;
        for row in 0..TILE_ROWS {
            // With equal lengths, the loop below needs no bounds checks.
            values[row] = &values[row][..rank];
        }
        let mut chains = [simd.splat(0.0); TILE_ROWS];
        for input in 0..rank {
            add_products(simd, &values, input, &lines[input][vector..], &mut chains);
        }
        let in_row = side * S::LANES + outputs.start - self.sides[side].start;
        for index in 0..TILE_ROWS {
            if !self.rows.contains(&tile.rows[index]) {
                continue;
            }
            let out = &mut self.addends[(tile.rows[index] - self.rows.start) * 2 * S::LANES + in_row..];
            if count == S::LANES {
                simd.write(chains[index], out);
            } else {
                let mut sums = [0.0; VIRTUAL_LANES];
                simd.write(chains[index], &mut sums);
                out[..count].copy_from_slice(&sums[first_lane..][..count]);
            }
        }
        count
    }
}
