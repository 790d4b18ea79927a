//! The gated delta rule on one head's matrix, a row at a time. A chunked scan would be faster for prompts, and would
//! round differently.

use super::simd::{Kernel, Simd};
use crate::tensor::DeltaShape;

/// The state matrix is laid out as `[block of columns][key][column]`, and a block is this many vectors wide. Columns
/// are independent, so each block processes all the rows while it is in the L1 cache.
const VECTORS: usize = 4;

pub(super) struct DeltaRule<'a> {
    pub shape: DeltaShape,
    pub head: usize,
    pub matrix: &'a mut [f32],
    /// Each row holds its queries, keys and values, and then each head's decay and update strength (beta). The
    /// convolution, norms and activations have already been applied.
    pub rows: &'a [f32],
    /// Receives `value_dim` values for each row.
    pub outputs: &'a mut [f32],
}

impl Kernel for DeltaRule<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { shape, head, matrix, rows, outputs } = self;
        if rows.is_empty() {
            return;
        }
        let DeltaShape { key_dim, value_dim, .. } = shape;
        let width = VECTORS * S::LANES;
        let query_at = shape.key_head_of(head) * key_dim;
        for (first, block) in (0..value_dim).step_by(width).zip(matrix.chunks_exact_mut(key_dim * width)) {
            let count = width.min(value_dim - first);
            let key_of = |row: usize| &rows[row * shape.input_width() + shape.key_width() + query_at..][..key_dim];
            let row_count = rows.len() / shape.input_width();
            // The state's product with a row's key is summed while the row before it updates the state.
            let mut recalled = [simd.splat(0.0); VECTORS];
            for (line, &key) in block.chunks_exact(width).zip(key_of(0)) {
                for part in 0..VECTORS {
                    recalled[part] = simd.mul_add(simd.read(&line[part * S::LANES..]), simd.splat(key), recalled[part]);
                }
            }
            for (index, row) in rows.chunks_exact(shape.input_width()).enumerate() {
                let query = &row[query_at..][..key_dim];
                let keys = key_of(index).iter().zip(key_of((index + 1).min(row_count - 1)));
                let decay = simd.splat(row[shape.channels() + head]);
                let strength = simd.splat(row[shape.channels() + shape.value_heads + head]);
                let mut columns = [0.0; DeltaShape::COLUMN_STEP];
                columns[..count].copy_from_slice(&row[2 * shape.key_width() + head * value_dim + first..][..count]);

                let mut changes = recalled;
                for part in 0..VECTORS {
                    let error = simd.sub(simd.read(&columns[part * S::LANES..]), simd.mul(decay, recalled[part]));
                    changes[part] = simd.mul(error, strength);
                }
                let mut sums = [simd.splat(0.0); VECTORS];
                recalled = sums;
                for ((line, (&key, &next_key)), &query) in block.chunks_exact_mut(width).zip(keys).zip(query) {
                    for part in 0..VECTORS {
                        let cells = &mut line[part * S::LANES..];
                        let new = simd.mul_add(simd.splat(key), changes[part], simd.mul(decay, simd.read(cells)));
                        simd.write(new, cells);
                        sums[part] = simd.mul_add(new, simd.splat(query), sums[part]);
                        recalled[part] = simd.mul_add(new, simd.splat(next_key), recalled[part]);
                    }
                }
                for part in 0..VECTORS {
                    simd.write(sums[part], &mut columns[part * S::LANES..]);
                }
                outputs[index * value_dim + first..][..count].copy_from_slice(&columns[..count]);
            }
        }
    }
}
