//! Translates GGUF's tensor names into those of transformers.

const WHOLE_MODEL: [(&str, &str); 3] =
    [("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];

/// Says how a family's tensors are stored in a GGUF file.
pub struct GgufTensors {
    /// Lists that pair a layer's names in GGUF with those in transformers, without `.weight` or `.bias`.
    pub layer_names: &'static [&'static [(&'static str, &'static str)]],
    /// This is true if the GGUF converter interleaves the two halves of each query head and each key head.
    pub interleaves_heads: bool,
}

impl GgufTensors {
    /// Returns a tensor's name in transformers, or `None` if the family has no such tensor.
    pub(super) fn translate(&self, name: &str) -> Option<String> {
        let find = |table: &[(&str, &'static str)], stem| Some(table.iter().find(|(known, _)| *known == stem)?.1);
        match name.split('.').collect::<Vec<_>>()[..] {
            [stem, kind] => Some(format!("{}.{kind}", find(&WHOLE_MODEL, stem)?)),
            ["blk", layer, stem, kind] => {
                let module = self.layer_names.iter().find_map(|table| find(table, stem))?;
                Some(format!("model.layers.{layer}.{module}.{kind}"))
            }
            _ => None,
        }
    }
}
