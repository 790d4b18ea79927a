//! The choices that trade accuracy for speed and memory.

use super::network::Storage;
use crate::tensor::{KvDtype, Quantization};

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Precision {
    pub quantization: Option<Quantization>,
    pub kv_dtype: KvDtype,
}

impl Precision {
    pub(super) fn storage(self) -> Storage {
        // The error of the embedding and the head goes straight into every logprob.
        Storage { layers: self.quantization, tables: self.quantization.and(Some(Quantization::Q8_0)) }
    }

    /// Such as `q8_0-kvf16`.
    pub fn label(self) -> String {
        let weights = self.quantization.map(|quantization| format!("{}-", quantization.name()));
        format!("{}kvf{}", weights.unwrap_or_default(), self.kv_dtype.bits())
    }
}
