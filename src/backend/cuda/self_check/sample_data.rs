//! Synthetic weights and activations.

use crate::tensor::{Dtype, Encoding, HeldTensor};

/// Yields values from -1 to 1 that are exact in 16 bits.
pub fn values(seed: u64, count: usize) -> impl Iterator<Item = f32> {
    hashes(seed, count).map(|hash| f32::from(hash as i8) / 128.0)
}

pub fn tensor(dtype: Dtype, seed: u64, rows: usize, columns: usize) -> HeldTensor<'static> {
    let narrow = |value: f32| match dtype {
        Dtype::Bf16 => half::bf16::from_f32(value / 2.0).to_le_bytes(),
        _ => half::f16::from_f32(value / 2.0).to_le_bytes(),
    };
    HeldTensor::Rewritten {
        encoding: Encoding::Float(dtype),
        columns,
        bytes: values(seed, rows * columns).flat_map(narrow).collect(),
    }
}

/// Yields values from -1 to 1 that use all 24 bits of an f32, so that their sums round differently in each order.
pub fn full_values(seed: u64, count: usize) -> impl Iterator<Item = f32> {
    hashes(seed, count).map(|hash| hash as i32 as f32 / 2_f32.powi(31))
}

fn hashes(seed: u64, count: usize) -> impl Iterator<Item = u64> {
    (0..count as u64).map(move |index| xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), seed))
}
