//! Mistral is Llama with a sliding window, and never a bias.

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::gguf_form::{GgufForm, PRE_NORM_NAMES, PROJECTION_NAMES};
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

pub const FAMILY: Family = Family::new("mistral", "MistralForCausalLM", describe).with_gguf(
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
