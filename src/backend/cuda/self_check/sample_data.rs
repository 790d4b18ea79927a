//! Synthetic weights, and the comparison helpers that the checks share.

use crate::backend::{Backend, BackendError, Result};
use crate::sampling::RowLayout;
use crate::tensor::{Dtype, Encoding, HeldTensor};

pub const NAME: &str = "the start-up check";

/// Yields values from -1 to 1 that are exact in 16 bits.
pub fn values(seed: u64, count: usize) -> impl Iterator<Item = f32> {
    (0..count as u64)
        .map(move |index| f32::from(xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), seed) as i8) / 128.0)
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

/// Returns the values of the first `rows` rows.
pub fn on_host<B: Backend>(backend: &mut B, logits: &B::Logits, layout: RowLayout, rows: usize) -> Result<Vec<f32>> {
    let staged = backend.stage(logits, layout)?;
    let mut bytes = Vec::new();
    for row in 0..rows {
        staged.export_row(row, &mut bytes)?;
    }
    Ok(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect())
}

pub fn require(holds: bool, what: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(BackendError::Device(format!("{NAME} failed, so nothing is served: {what}"))) }
}

pub fn require_near(found: &[f32], wanted: &[f32], tolerance: f32, what: &str) -> Result<()> {
    let worst = found.iter().zip(wanted).map(|(found, wanted)| (found - wanted).abs()).max_by(f32::total_cmp);
    let worst = worst.unwrap_or(f32::NAN);
    tracing::debug!("{NAME}: {what} by {worst:e}");
    require(worst < tolerance && found.len() == wanted.len(), &format!("{what} by {worst}"))
}
