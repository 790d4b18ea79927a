//! Rotary position embeddings (RoPE) for queries and keys.

use super::pool::Pool;
use crate::tensor::{Batch, RopeLayout};

const ROWS_PER_TASK: usize = 4;

/// The cosines and sines of a step's positions, shared by all layers that use the same RoPE.
#[derive(Default)]
pub struct Rotation {
    pairs: usize,
    /// Each run of twice this many dimensions is rotated by itself.
    pair_distance: usize,
    /// Each row of the table has `pairs` cosines and then `pairs` sines.
    table: Vec<f32>,
}

impl Rotation {
    /// Computes the table for a batch. Rows that use LongRoPE's long factors get the `long` frequencies.
    pub fn prepare(
        &mut self,
        pool: &mut Pool,
        batch: &Batch,
        [usual, long]: [&[f32]; 2],
        magnitude: f32,
        layout: &RopeLayout,
    ) {
        let positions = batch.positions();
        self.pairs = usual.len();
        self.pair_distance = if layout.pairs_within_halves { self.pairs / 2 } else { self.pairs };
        self.table.resize(positions.len() * 2 * self.pairs, 0.0);
        let pairs = self.pairs;
        pool.for_chunks(&mut self.table, 2 * pairs, |index, row| {
            let frequencies = if batch.uses_long_rope()[index] { long } else { usual };
            for (pair, frequency) in frequencies.iter().enumerate() {
                let position = layout.axes.get(pair).map_or(positions[index], |&axis| batch.coordinates()[index][axis]);
                // The angle is rounded to f32 to match the model's training.
                let (sin, cos) = libm::sincosf(position as f32 * frequency);
                (row[pair], row[pairs + pair]) = (cos * magnitude, sin * magnitude);
            }
        });
    }

    /// Rotates the first `heads` heads of each row. Within a head, dimension `i` is paired with dimension
    /// `i + pair_distance`, as in transformers' `rotate_half`.
    pub fn apply(&self, pool: &mut Pool, rows: &mut [f32], width: usize, heads: usize, head_dim: usize) {
        let distance = self.pair_distance;
        pool.for_chunks(rows, ROWS_PER_TASK * width, |task, rows| {
            let angles = self.table.chunks_exact(2 * self.pairs).skip(task * ROWS_PER_TASK);
            for (row, angles) in rows.chunks_exact_mut(width).zip(angles) {
                let (cosines, sines) = angles.split_at(self.pairs);
                for head in row.chunks_exact_mut(head_dim).take(heads) {
                    let runs = head.chunks_exact_mut(2 * distance);
                    for (run, (cosines, sines)) in runs.zip(cosines.chunks(distance).zip(sines.chunks(distance))) {
                        let (first, second) = run.split_at_mut(distance);
                        for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
                            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                        }
                    }
                }
            }
        });
    }
}
