//! SmolLM3 is Llama with some layers that have no RoPE. By default, only those layers may use a sliding window.

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::gguf_form::{GgufForm, PRE_NORM_NAMES, PROJECTION_NAMES, is_plain};
use crate::model::blocks::AttentionSpec;
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

pub const FAMILY: Family =
    Family::new("smollm3", "SmolLM3ForCausalLM", describe).with_default_pad_id(128_004).with_gguf(
        GgufForm::new("smollm3", &[PROJECTION_NAMES, PRE_NORM_NAMES]).with_interleaved_heads().only_for(is_plain),
    );

fn describe(config: Config) -> Result<ModelSpec> {
    let biases = Biases::from_attention_bias(config)?;
    let window = if config.flag("use_sliding_window", false)? { config.sliding_window(None)? } else { None };
    let unrotated_interval = config.size("no_rope_layer_interval", Some(4))?;
    decoder::describe(
        config,
        ConfigDefaults { rope_theta: 2e6, ties_head: true, ..ConfigDefaults::default() },
        |layer| {
            // Despite its name, the list has a one for each layer that rotates.
            let rotates = match config.layer_entry("no_rope_layers", layer.index)? {
                Some(flag) => *flag != 0 && *flag != false,
                None => !(layer.index + 1).is_multiple_of(unrotated_interval),
            };
            let attention = layer.attention(biases, config.layer_window(layer.index, window, !rotates)?);
            Ok(layer.pre_norm_layer(AttentionSpec { rope: rotates.then_some(0), ..attention }))
        },
    )
}
