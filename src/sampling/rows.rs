//! Batches of logits in host memory, and the only way to get a row out of one.

use crate::kernels::{self, Isa};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RowError {
    #[error("the head of {model} has {stride} rows, fewer than the {vocabulary} ids of its tokenizer")]
    NarrowStride { model: String, stride: usize, vocabulary: usize },
    #[error("a batch of {rows} rows of {stride} logits holds only {values} values")]
    ShortBatch { rows: usize, stride: usize, values: usize },
    #[error("row {row} was asked of a batch of {rows} rows")]
    NoSuchRow { row: usize, rows: usize },
    #[error("the model produced logits that are not finite")]
    NotFinite,
    #[error("the grammar, `allowed_token_ids` and `min_tokens` together leave no token to choose")]
    NothingAllowed,
    #[error("the grammar can't go on: {0}")]
    Grammar(String),
}

/// A head may be wider than its tokenizer. Batches step by the stride; tokens come from the vocabulary only.
#[derive(Clone, Copy, Debug)]
pub struct RowLayout {
    vocabulary: usize,
    stride: usize,
}

impl RowLayout {
    pub fn new(model: &str, vocabulary: usize, stride: usize) -> Result<Self, RowError> {
        if stride < vocabulary {
            return Err(RowError::NarrowStride { model: model.to_owned(), stride, vocabulary });
        }
        Ok(Self { vocabulary, stride })
    }

    pub fn vocabulary(self) -> usize {
        self.vocabulary
    }

    pub fn stride(self) -> usize {
        self.stride
    }
}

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
        if values.len() < rows * layout.stride {
            return Err(RowError::ShortBatch { rows, stride: layout.stride, values: values.len() });
        }
        Ok(Self { isa, values, rows, layout })
    }

    fn with_padding(&self, row: usize) -> Result<&'a [f32], RowError> {
        if row >= self.rows {
            return Err(RowError::NoSuchRow { row, rows: self.rows });
        }
        Ok(&self.values[row * self.layout.stride..][..self.layout.stride])
    }

    pub fn row(&self, row: usize) -> Result<Row<'a>, RowError> {
        let logits = &self.with_padding(row)?[..self.layout.vocabulary];
        let peak = kernels::peak(self.isa, logits);
        if peak.is_finite() { Ok(Row { isa: self.isa, logits, peak }) } else { Err(RowError::NotFinite) }
    }

    /// Appends a row at full width as little-endian bytes: fit for a file, and for nothing here.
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
    peak: f32,
}

impl<'a> Row<'a> {
    pub(super) fn isa(&self) -> Isa {
        self.isa
    }

    pub(super) fn logits(&self) -> &'a [f32] {
        self.logits
    }

    pub(super) fn peak(&self) -> f32 {
        self.peak
    }

    /// A copy of this row in `buffer`, changed by `edit`.
    pub(super) fn edited(&self, buffer: &'a mut Vec<f32>, edit: impl FnOnce(&mut [f32])) -> Result<Self, RowError> {
        buffer.clear();
        buffer.extend_from_slice(self.logits);
        edit(buffer);
        let peak = kernels::peak(self.isa, buffer);
        if peak.is_finite() { Ok(Row { isa: self.isa, logits: buffer, peak }) } else { Err(RowError::NothingAllowed) }
    }

    /// The lowest id that has the peak.
    pub(super) fn argmax(&self, ids: &mut Vec<u32>) -> u32 {
        kernels::ids_at_least(self.isa, self.logits, self.peak, ids);
        ids[0]
    }

    /// Sets `weights` to the softmax's numerators, and returns their sum.
    pub(super) fn weigh(&self, temperature: f32, weights: &mut Vec<f32>) -> f64 {
        kernels::exp_sum(self.isa, self.logits, self.peak, temperature, weights)
    }
}
