//! Translates GGUF's tensor names into those of transformers.

const WHOLE_MODEL: [(&str, &str); 6] = [
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
];

/// Says how a family's tensors are stored in a GGUF file.
pub struct GgufTensors {
    /// Tables that map a layer's tensor names in GGUF to those in transformers. An entry omits the `.weight` or `.bias`
    /// suffix if it is the same in both names.
    pub layer_names: &'static [&'static [(&'static str, &'static str)]],
    /// This is true if the GGUF converter interleaves the two halves of each query head and each key head.
    pub interleaves_heads: bool,
}

impl GgufTensors {
    /// Returns a tensor's name in transformers, or `None` if the family has no such tensor.
    pub(super) fn translate(&self, name: &str) -> Option<String> {
        let find = |table: &[(&str, &'static str)], stem: &str| Some(table.iter().find(|(known, _)| *known == stem)?.1);
        let Some((layer, name)) = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) else {
            let (stem, kind) = name.split_once('.')?;
            return Some(format!("{}.{kind}", find(&WHOLE_MODEL, stem)?));
        };
        let in_layer = |stem| {
            Some(format!("model.layers.{layer}.{}", self.layer_names.iter().find_map(|table| find(table, stem))?))
        };
        if let Some(translated) = in_layer(name) {
            return Some(translated);
        }
        let (stem, kind) = name.split_once('.')?;
        Some(format!("{}.{kind}", in_layer(stem)?))
    }
}
