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

/// The rows that use one adapter, in ascending order, with that adapter's update.
pub struct UpdatedRows<'a> {
    pub rows: &'a [usize],
    pub update: &'a PackedUpdate,
}

/// A matmul's updates, after their down projections.
pub struct Updates<'a> {
    groups: &'a [UpdatedRows<'a>],
    /// Each row of the matmul has `rank` values here.
    narrow: &'a [f32],
    rank: usize,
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
        assert!(group.rows.is_sorted());
        for (block, lines) in group.update.down_blocks().enumerate() {
            tasks.extend(group.rows.chunks(TASK_ROWS).map(|rows| Down { rows, block, lines, input, output, rank }));
        }
    }
    pool.for_each(tasks.len(), |task| isa.run(&tasks[task]));
    Some(Updates { groups, narrow, rank })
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
            let values = tile_values(tile, self.input, lines.len(), 0..lines.len());
            let mut chains = [[simd.splat(0.0); TILE_ROWS]; MAX_PARTS];
            for input in 0..lines.len() {
                simd.prefetch(lines.as_ptr().wrapping_add(input + AHEAD_LINES).cast());
                for part in 0..S::PARTS {
                    add_products(simd, &values, input, &lines[input][part * S::LANES..], &mut chains[part]);
                }
            }
            for index in 0..TILE_ROWS {
                let start = row_at(tile, index) * self.rank + self.block * BLOCK;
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
fn row_at(tile: &[usize], index: usize) -> usize {
    tile[index.min(tile.len() - 1)]
}

#[inline(always)]
fn tile_values<'a>(tile: &[usize], matrix: &'a [f32], width: usize, columns: Range<usize>) -> [&'a [f32]; TILE_ROWS] {
    let mut values = [matrix; TILE_ROWS];
    for index in 0..TILE_ROWS {
        values[index] = &matrix[row_at(tile, index) * width + columns.start..][..columns.len()];
    }
    values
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
        for UpdatedRows { rows, update } in self.updates.groups {
            let first = rows.partition_point(|&row| row < self.rows.start);
            let end = rows.partition_point(|&row| row < self.rows.end);
            for part in &update.parts {
                for side in 0..2 {
                    if self.sides[side].start < part.outputs.end && part.outputs.start < self.sides[side].end {
                        self.project(simd, &rows[first..end], part, side);
                    }
                }
            }
        }
    }
}

impl Up<'_> {
    #[inline(always)]
    fn project<S: Simd>(&mut self, simd: S, rows: &[usize], part: &Part, side: usize) {
        let of_side = self.sides[side].clone();
        let end = of_side.end.min(part.outputs.end);
        let mut output = of_side.start.max(part.outputs.start);
        // If the part doesn't begin at a vector's first lane, the side takes some lanes from each of two vectors.
        while output < end && !rows.is_empty() {
            let rank = part.ranks.len();
            let all_lines: &[Line] = bytemuck::cast_slice(&part.up);
            let in_part = output - part.outputs.start;
            let lines = &all_lines[in_part / BLOCK * rank..][..rank];
            let vector = in_part % BLOCK / S::LANES * S::LANES;
            let first_lane = in_part % S::LANES;
            let count = (S::LANES - first_lane).min(end - output);
            // A block is prefetched once, for the panel that takes its first vector.
            let in_next_panel = in_part + self.panel_outputs;
            if in_next_panel % BLOCK < S::LANES {
                let next_lines = all_lines.get(in_next_panel / BLOCK * rank..).unwrap_or_default();
                self.upcoming.add(bytemuck::cast_slice(&next_lines[..rank.min(next_lines.len())]));
            }
            for tile in rows.chunks(TILE_ROWS) {
                let values = tile_values(tile, self.updates.narrow, self.updates.rank, part.ranks.clone());
                let mut chains = [simd.splat(0.0); TILE_ROWS];
                for input in 0..rank {
                    add_products(simd, &values, input, &lines[input][vector..], &mut chains);
                }
                for index in 0..TILE_ROWS {
                    let row = row_at(tile, index) - self.rows.start;
                    let out = &mut self.addends[(2 * row + side) * S::LANES + output - of_side.start..];
                    if count == S::LANES {
                        simd.write(chains[index], out);
                    } else {
                        let mut sums = [0.0; VIRTUAL_LANES];
                        simd.write(chains[index], &mut sums);
                        out[..count].copy_from_slice(&sums[first_lane..][..count]);
                    }
                }
            }
            output += count;
        }
    }
}
