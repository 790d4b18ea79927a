//! Mistral is Llama with a sliding window, and never a bias.

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::gguf_form::{GgufForm, PRE_NORM_NAMES, PROJECTION_NAMES};
use super::towers;
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

/// This model's `text_config` describes either a Mistral or a Ministral 3.
pub const MULTIMODAL_NAMES: [&str; 2] = ["mistral3", "Mistral3ForConditionalGeneration"];

/// transformers has this name for a Mistral in which only some layers have the window.
pub const MINISTRAL: Family = Family::new("ministral", "MinistralForCausalLM", describe);

pub const FAMILY: Family = Family {
    multimodal_names: Some(MULTIMODAL_NAMES),
    multimodal_ties_head: true,
    has_processor_template: true,
    describe_vision: Some(towers::mistral3::describe),
    ..Family::new("mistral", "MistralForCausalLM", describe)
}
.with_gguf(
    GgufForm::new("llama", &[PROJECTION_NAMES, PRE_NORM_NAMES])
        .with_interleaved_heads()
        .only_for(|file| file.has_sliding_window && !file.has_experts),
);

fn describe(config: Config) -> Result<ModelSpec> {
    let window = config.sliding_window(Some(4096))?;
    decoder::describe(config, ConfigDefaults::default(), |layer| {
        let window = config.layer_window(layer.index, window, true)?;
        Ok(layer.pre_norm_layer(layer.attention(Biases::None, window)))
    })
}
