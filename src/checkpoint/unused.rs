//! Weights that a checkpoint has and the model wouldn't use. They usually mean that it would compute something else
//! than its author meant.

use super::{Checkpoint, LoadError};

/// These parts of a tensor's name show that it has no bearing on text: rope's tables, which are computed anew, a head
/// that only drafts, and the encoders of images and sound.
const SKIPPED_MODULES: [&str; 11] = [
    "rotary_emb",
    "mtp",
    "vision_tower",
    "vision_model",
    "vision_embedder",
    "visual",
    "audio_tower",
    "embed_vision",
    "embed_audio",
    "multi_modal_projector",
    "mm_projector",
];
const ADAPTER_FILES: [&str; 3] = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"];

#[derive(Clone, Copy, Default, PartialEq)]
pub enum UnusedWeights {
    #[default]
    Refuse,
    Warn,
}

pub fn is_skipped_tensor(name: &str) -> bool {
    name.split('.').any(|module| SKIPPED_MODULES.contains(&module))
}

/// Mistral publishes a second copy of its weights, in its own layout, as `consolidated`. Pickles are copies too.
pub fn is_weights_file(name: &str) -> bool {
    let is_copy = name.starts_with("consolidated") || name.starts_with('.');
    ADAPTER_FILES.contains(&name) || (name.ends_with(".safetensors") && !is_copy)
}

impl UnusedWeights {
    /// Refuses or warns of `names`, if there are any. `problem` is about the first.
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
