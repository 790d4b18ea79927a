//! Qwen3 is Llama with a norm over each query head and key head, and with Qwen2's windows.

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::gguf_form::{GgufForm, PRE_NORM_NAMES, PROJECTION_NAMES, QK_NORM_NAMES, is_plain};
use super::qwen2;
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

pub const FAMILY: Family = Family::new("qwen3", "Qwen3ForCausalLM", describe)
    .with_gguf(GgufForm::new("qwen3", &[PROJECTION_NAMES, PRE_NORM_NAMES, QK_NORM_NAMES]).only_for(is_plain));

fn describe(config: Config) -> Result<ModelSpec> {
    let biases = Biases::from_attention_bias(config)?;
    decoder::describe(config, ConfigDefaults { head_dim: Some(128), ..ConfigDefaults::default() }, |layer| {
        Ok(layer.pre_norm_layer(layer.normed_attention(biases, qwen2::window(config, layer.index)?)))
    })
}
