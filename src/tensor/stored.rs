//! Weights as a checkpoint stores them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

impl Dtype {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// The little-endian value at the start of `bytes`.
    #[inline]
    pub fn widen(self, bytes: &[u8]) -> f32 {
        match self {
            Self::Bf16 => half::bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::F16 => half::f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        }
    }
}

/// A row-major matrix; a vector has one row.
#[derive(Clone, Copy)]
pub struct StoredTensor<'a> {
    pub dtype: Dtype,
    pub rows: usize,
    pub columns: usize,
    pub bytes: &'a [u8],
}

impl<'a> StoredTensor<'a> {
    pub fn row(&self, index: usize) -> Self {
        let size = self.columns * self.dtype.bytes();
        Self { rows: 1, bytes: &self.bytes[index * size..][..size], ..*self }
    }

    pub fn values(&self) -> impl Iterator<Item = f32> + use<'a> {
        let dtype = self.dtype;
        self.bytes.chunks_exact(dtype.bytes()).map(move |bytes| dtype.widen(bytes))
    }
}
