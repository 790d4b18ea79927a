//! Adds LoRA updates to rows. As in the matmul, each output is one chain of fused multiply-adds over its inputs.

use std::ops::Range;

use super::pool::{Disjoint, Pool};
use super::simd::{Isa, Kernel, MAX_PARTS, Simd, VIRTUAL_LANES};
use crate::tensor::{LOW_RANK_BLOCK as BLOCK, LowRank};

const _: () = assert!(BLOCK == VIRTUAL_LANES);
/// This many rows share each load of the weights.
const TILE_ROWS: usize = 4;
/// A task takes up to this many rows, and about this many weights.
const TASK_ROWS: usize = 32;
const TASK_WEIGHTS: usize = 16 << 10;

/// The rows that use one adapter, with that adapter's update.
pub struct UpdatedRows<'a> {
    pub rows: &'a [usize],
    pub update: &'a LowRank,
}

/// The input or output rows of a matmul, with their width.
type Rows<Values> = (Values, usize);

/// Adds the updates to the rows of `output`. `narrow` is scratch for the down projections' results.
pub fn add_low_rank(
    isa: Isa,
    pool: &mut Pool,
    narrow: &mut Vec<f32>,
    groups: &[UpdatedRows],
    input: &[f32],
    output: Rows<&mut [f32]>,
) {
    apply(isa, pool, narrow, groups, input, output, true);
}

/// Writes the updates to `output`. Outputs without an update get -0.0, because adding -0.0 changes no bit of a sum.
pub fn store_low_rank(
    isa: Isa,
    pool: &mut Pool,
    narrow: &mut Vec<f32>,
    groups: &[UpdatedRows],
    input: &[f32],
    (output, width): Rows<&mut [f32]>,
) {
    let mut has_gaps = vec![true; output.len() / width];
    for UpdatedRows { rows, update } in groups {
        let covered: usize = update.parts.iter().map(|part| part.outputs.len()).sum();
        rows.iter().for_each(|&row| has_gaps[row] = covered < width);
    }
    if has_gaps.contains(&true) {
        pool.for_chunks(output, width, |row, values| values[..if has_gaps[row] { width } else { 0 }].fill(-0.0));
    }
    apply(isa, pool, narrow, groups, input, (output, width), false);
}

fn apply(
    isa: Isa,
    pool: &mut Pool,
    narrow: &mut Vec<f32>,
    groups: &[UpdatedRows],
    input: &[f32],
    output: Rows<&mut [f32]>,
    accumulates: bool,
) {
    let Some(rank) = groups.iter().map(|group| group.update.padded_rank()).max() else { return };
    let inputs = groups[0].update.inputs;
    narrow.resize(narrow.len().max(input.len() / inputs * rank), 0.0);
    let downs = groups.iter().map(|&UpdatedRows { rows, update }| Task {
        rows,
        inputs: 0..inputs,
        outputs: 0..update.padded_rank(),
        weights: &update.down,
    });
    multiply(isa, pool, downs, (input, inputs), (narrow, rank), false);
    let ups = groups.iter().flat_map(|&UpdatedRows { rows, update }| {
        update.parts.iter().map(move |part| Task {
            rows,
            inputs: part.ranks.clone(),
            outputs: part.outputs.clone(),
            weights: &part.up,
        })
    });
    multiply(isa, pool, ups, (narrow, rank), output, accumulates);
}

/// Multiplies some columns of some rows by `weights`, for some columns of the output.
struct Task<'a> {
    rows: &'a [usize],
    inputs: Range<usize>,
    outputs: Range<usize>,
    weights: &'a [f32],
}

impl<'a> Task<'a> {
    fn split(self) -> impl Iterator<Item = Self> {
        let depth = self.inputs.len();
        let Self { rows, inputs, outputs, weights } = self;
        let step = TASK_WEIGHTS.div_ceil(depth).next_multiple_of(BLOCK);
        weights.chunks(step * depth).zip(outputs.clone().step_by(step)).flat_map(move |(weights, first)| {
            let inputs = inputs.clone();
            let outputs = first..outputs.end.min(first + step);
            rows.chunks(TASK_ROWS).map(move |rows| Self {
                rows,
                inputs: inputs.clone(),
                outputs: outputs.clone(),
                weights,
            })
        })
    }
}

fn multiply<'a>(
    isa: Isa,
    pool: &mut Pool,
    products: impl Iterator<Item = Task<'a>>,
    (input, input_width): Rows<&[f32]>,
    (output, output_width): Rows<&mut [f32]>,
    accumulates: bool,
) {
    let tasks = Vec::from_iter(products.flat_map(Task::split));
    let output = &Disjoint::new(output);
    pool.for_each(tasks.len(), |index| {
        isa.run(Multiply { task: &tasks[index], input, input_width, output, output_width, accumulates })
    });
}

struct Multiply<'a> {
    task: &'a Task<'a>,
    input: &'a [f32],
    input_width: usize,
    output: &'a Disjoint<'a, f32>,
    output_width: usize,
    accumulates: bool,
}

impl Kernel for Multiply<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        const AHEAD_BYTES: usize = 2048;
        let Task { rows, inputs, outputs, weights } = self.task;
        for tile in rows.chunks(TILE_ROWS) {
            // A short tile repeats its last row. That costs no time, because fewer chains would only wait on latency.
            let values: [&[f32]; TILE_ROWS] = std::array::from_fn(|index| {
                &self.input[tile[index.min(tile.len() - 1)] * self.input_width + inputs.start..][..inputs.len()]
            });
            let blocks = weights.as_chunks::<BLOCK>().0.chunks_exact(inputs.len());
            for (lines, first) in blocks.zip(outputs.clone().step_by(BLOCK)) {
                let mut chains = [[simd.splat(0.0); MAX_PARTS]; TILE_ROWS];
                for input in 0..inputs.len() {
                    simd.prefetch(lines[input].as_ptr().cast::<u8>().wrapping_add(AHEAD_BYTES));
                    for part in 0..S::PARTS {
                        let weights = simd.read(&lines[input][part * S::LANES..]);
                        for row in 0..TILE_ROWS {
                            chains[row][part] =
                                simd.mul_add(simd.splat(values[row][input]), weights, chains[row][part]);
                        }
                    }
                }
                let mut sums = [[0.0; BLOCK]; TILE_ROWS];
                for row in 0..TILE_ROWS {
                    for part in 0..S::PARTS {
                        simd.write(chains[row][part], &mut sums[row][part * S::LANES..]);
                    }
                }
                for (&row, sums) in tile.iter().zip(&sums) {
                    let start = row * self.output_width;
                    // SAFETY: no two tasks have both a row and an output in common.
                    let out = unsafe { self.output.slice(start + first..start + outputs.end.min(first + BLOCK)) };
                    match (out.first_chunk_mut::<BLOCK>(), self.accumulates) {
                        (Some(whole), true) => *whole = std::array::from_fn(|lane| whole[lane] + sums[lane]),
                        (Some(whole), false) => *whole = *sums,
                        (None, true) => out.iter_mut().zip(sums).for_each(|(out, sum)| *out += sum),
                        (None, false) => out.copy_from_slice(&sums[..out.len()]),
                    }
                }
            }
        }
    }
}
