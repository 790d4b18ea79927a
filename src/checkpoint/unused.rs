//! Reports weights that are in a checkpoint but that the model wouldn't use. They usually mean that we would compute
//! something other than what the model's author intended.

use super::{Checkpoint, LoadError};

/// Tensors in these modules don't affect the text model's output: RoPE tables (which we recompute), multi-token
/// prediction (MTP) heads, and audio encoders.
const SKIPPED_MODULES: [&str; 4] = ["rotary_emb", "mtp", "audio_tower", "embed_audio"];
/// These modules make a vision tower and its connector, which are loaded apart from the text model.
const VISION_MODULES: [&str; 8] = [
    "vision_tower",
    "vision_model",
    "vision_embedder",
    "visual",
    "embed_vision",
    "connector",
    "multi_modal_projector",
    "mm_projector",
];
/// Older checkpoints of GPT-2 and GPT-NeoX store their causal mask, which transformers ignores too.
const MASK_ENDINGS: [&str; 4] = [".attn.bias", ".attn.masked_bias", ".attention.bias", ".attention.masked_bias"];
const ADAPTER_FILES: [&str; 3] = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"];

#[derive(Clone, Copy, Default, PartialEq)]
pub enum UnusedWeights {
    #[default]
    Refuse,
    Warn,
}

pub fn is_skipped_tensor(name: &str) -> bool {
    let is_mask = MASK_ENDINGS.iter().any(|ending| name.ends_with(ending));
    is_mask || name.split('.').any(|module| SKIPPED_MODULES.contains(&module))
}

pub fn is_vision_tensor(name: &str) -> bool {
    name.split('.').any(|module| VISION_MODULES.contains(&module))
}

/// Returns whether a file holds weights that should be loaded. Mistral's `consolidated` files don't count, because they
/// are a second copy in Mistral's own layout. Pickled model weights are also taken to be copies.
pub fn is_weights_file(name: &str) -> bool {
    let is_copy = name.starts_with("consolidated") || name.starts_with('.');
    ADAPTER_FILES.contains(&name) || (name.ends_with(".safetensors") && !is_copy)
}

impl UnusedWeights {
    /// Fails or logs a warning if `names` isn't empty. `problem` describes the first name.
    pub(super) fn report(self, checkpoint: &Checkpoint, names: &[String], problem: &str) -> Result<(), LoadError> {
        let Some(first) = names.first() else { return Ok(()) };
        let others = if names.len() > 1 {
            format!(" (and {} more, up to {})", names.len() - 1, names[names.len() - 1])
        } else {
            String::new()
        };
        if self == Self::Warn {
            tracing::warn!("{}", checkpoint.error(first, format!("{problem}{others}")));
            return Ok(());
        }
        let advice = match checkpoint.is_update() {
            true => "it may be stale, so write each update into a new folder",
            false => "--allow-unused-weights serves the model without it",
        };
        Err(checkpoint.error(first, format!("{problem}{others}; {advice}")))
    }
}
