//! Qwen2 is Llama with biases on its queries, keys and values. Its later layers may use a sliding window.

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::gguf_form::{GgufForm, PRE_NORM_NAMES, PROJECTION_NAMES, is_plain};
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

pub const FAMILY: Family = Family::new("qwen2", "Qwen2ForCausalLM", describe)
    .with_gguf(GgufForm::new("qwen2", &[PROJECTION_NAMES, PRE_NORM_NAMES]).only_for(is_plain));

fn describe(config: Config) -> Result<ModelSpec> {
    decoder::describe(config, ConfigDefaults::default(), |layer| {
        Ok(layer.pre_norm_layer(layer.attention(Biases::Qkv, window(config, layer.index)?)))
    })
}

pub fn window(config: Config, layer: usize) -> Result<Option<usize>> {
    let window = if config.flag("use_sliding_window", false)? { config.sliding_window(Some(4096))? } else { None };
    config.layer_window(layer, window, layer as u64 >= config.count("max_window_layers", 28)?)
}
