//! RMSNorm, and the centering that makes it a LayerNorm.

use super::simd::{Isa, Kernel, MAX_PARTS, Simd, VIRTUAL_LANES, padded_block, total};

/// Normalizes each run of `weight.len()` values in place, and scales it by `weight`.
pub fn rms_norm(isa: Isa, rows: &mut [f32], weight: &[f32], epsilon: f32) {
    isa.run(RmsNorm { rows, weight, epsilon });
}

struct RmsNorm<'a> {
    rows: &'a mut [f32],
    weight: &'a [f32],
    epsilon: f32,
}

impl Kernel for RmsNorm<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for row in self.rows.chunks_exact_mut(self.weight.len()) {
            let (blocks, tail) = row.as_chunks::<VIRTUAL_LANES>();
            let mut squares = [simd.zero_sums(); MAX_PARTS];
            for block in blocks.iter().chain([&padded_block(tail, 0.0)]) {
                for part in 0..S::PARTS {
                    let values = simd.read(&block[part * S::LANES..]);
                    squares[part] = simd.add_to_sums(squares[part], simd.mul(values, values));
                }
            }
            let mean = total(simd, squares) / row.len() as f64;
            let scale = (1.0 / (mean + f64::from(self.epsilon)).sqrt()) as f32;
            for (value, weight) in row.iter_mut().zip(self.weight) {
                let normalized = *value * scale;
                *value = normalized * weight;
            }
        }
    }
}

/// Subtracts the row's mean from each of its values.
pub fn center(isa: Isa, row: &mut [f32]) {
    isa.run(Center(row));
}

struct Center<'a>(&'a mut [f32]);

impl Kernel for Center<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(row) = self;
        let (blocks, tail) = row.as_chunks::<VIRTUAL_LANES>();
        let mut sums = [simd.zero_sums(); MAX_PARTS];
        for block in blocks.iter().chain([&padded_block(tail, 0.0)]) {
            for part in 0..S::PARTS {
                sums[part] = simd.add_to_sums(sums[part], simd.read(&block[part * S::LANES..]));
            }
        }
        let mean = (total(simd, sums) / row.len() as f64) as f32;
        row.iter_mut().for_each(|value| *value -= mean);
    }
}
