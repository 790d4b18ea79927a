//! Batches of logits in host memory. Sampling reads them only through [`HostLogits::row`], which cuts a row to the
//! vocabulary and checks that its peak is finite.

use crate::backend::cpu::kernels::{self, Isa, Peaks, Ranked};
use crate::sampling::{RowError, RowLayout, Softmax};

/// Rows of logits that the CPU can address.
#[derive(Clone, Copy)]
pub struct HostLogits<'a> {
    isa: Isa,
    values: &'a [f32],
    rows: usize,
    layout: RowLayout,
}

impl<'a> HostLogits<'a> {
    pub fn new(isa: Isa, values: &'a [f32], rows: usize, layout: RowLayout) -> Result<Self, RowError> {
        if values.len() < rows * layout.stride() {
            return Err(RowError::ShortBatch { rows, stride: layout.stride(), values: values.len() });
        }
        Ok(Self { isa, values, rows, layout })
    }

    fn with_padding(&self, row: usize) -> Result<&'a [f32], RowError> {
        if row >= self.rows {
            return Err(RowError::NoSuchRow { row, rows: self.rows });
        }
        Ok(&self.values[row * self.layout.stride()..][..self.layout.stride()])
    }

    pub fn row(&self, row: usize) -> Result<Row<'a>, RowError> {
        let logits = &self.with_padding(row)?[..self.layout.vocabulary()];
        Row::new(self.isa, logits).ok_or(RowError::NotFinite)
    }

    /// Appends a row, padding included, as little-endian bytes. Bytes suit a file and can't be sampled from by mistake.
    pub fn export_row(&self, row: usize, out: &mut Vec<u8>) -> Result<(), RowError> {
        out.extend(self.with_padding(row)?.iter().flat_map(|value| value.to_le_bytes()));
        Ok(())
    }
}

/// One logit for each id of the vocabulary, with a finite peak and no NaN.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    isa: Isa,
    logits: &'a [f32],
    peaks: Peaks,
}

impl<'a> Row<'a> {
    fn new(isa: Isa, logits: &'a [f32]) -> Option<Self> {
        let peaks = kernels::peaks(isa, logits);
        peaks.overall.is_finite().then_some(Self { isa, logits, peaks })
    }

    pub(super) fn isa(&self) -> Isa {
        self.isa
    }

    pub(super) fn logits(&self) -> &'a [f32] {
        self.logits
    }

    pub(super) fn peak(&self) -> f32 {
        self.peaks.overall
    }

    /// Copies this row into `buffer`, and changes the copy with `edit`.
    pub(super) fn edited(&self, buffer: &'a mut Vec<f32>, edit: impl FnOnce(&mut [f32])) -> Result<Self, RowError> {
        buffer.clear();
        buffer.extend_from_slice(self.logits);
        edit(buffer);
        Row::new(self.isa, buffer).ok_or(RowError::NothingAllowed)
    }

    /// Returns the lowest id that has the largest logit.
    pub(super) fn argmax(&self, ids: &mut Vec<u32>) -> u32 {
        kernels::ids_at_least(self.isa, self.logits, self.peak(), ids);
        ids[0]
    }

    /// Sets `best` to the `k` tokens with the largest logits. It leaves out impossible tokens.
    pub(super) fn top_k(&self, k: usize, best: &mut Vec<Ranked>) {
        kernels::top_k(self.isa, self.logits, &self.peaks, k, best);
    }

    /// Sets `weights` to the softmax's numerators, and returns their sum.
    pub(super) fn weigh(&self, temperature: f32, weights: &mut Vec<f32>) -> f64 {
        kernels::exp_sum(self.isa, self.logits, self.peak(), temperature, weights)
    }

    /// Returns the row's own distribution, and leaves its numerators in `weights`.
    pub(super) fn softmax(&self, weights: &mut Vec<f32>) -> Softmax {
        Softmax::new(self.peak(), 1.0, self.weigh(1.0, weights))
    }
}
