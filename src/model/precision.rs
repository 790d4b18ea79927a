//! The choices that trade accuracy for speed and memory.

use crate::tensor::{Arithmetic, KvDtype, Quantization};

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Precision {
    pub quantization: Option<Quantization>,
    pub kv_dtype: KvDtype,
    pub arithmetic: Arithmetic,
}

impl Precision {
    /// Returns a short name for these choices, such as `q8_0-kvf16`.
    pub fn label(self) -> String {
        let weights = self.quantization.map(|quantization| format!("{}-", quantization.name()));
        let arithmetic = if self.arithmetic == Arithmetic::Fast { "-fast" } else { "" };
        format!("{}kv{}{arithmetic}", weights.unwrap_or_default(), self.kv_dtype.name())
    }
}
