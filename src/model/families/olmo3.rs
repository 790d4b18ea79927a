//! OLMo 3 is OLMo 2 with a sliding window in three of every four layers. RoPE scaling applies only to the full
//! attention layers.

use serde_json::{Value, json};

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::gguf_form::{GgufForm, POST_NORM_NAMES, PROJECTION_NAMES, QK_NORM_NAMES};
use super::olmo2;
use crate::model::config::{Config, Result};
use crate::model::rope::Rope;
use crate::model::spec::ModelSpec;

const THETA: f64 = 5e5;

pub const FAMILY: Family = Family::new("olmo3", "Olmo3ForCausalLM", describe).with_default_pad_id(1).with_gguf(
    GgufForm::new("olmo2", &[PROJECTION_NAMES, QK_NORM_NAMES, POST_NORM_NAMES])
        .only_for(|file| file.has_sliding_window)
        .with_settings(from_gguf),
);

fn describe(config: Config) -> Result<ModelSpec> {
    let biases = Biases::from_attention_bias(config)?;
    let window = config.sliding_window(Some(4096))?;
    // In transformers, `rope_theta` doesn't apply to the sliding layers.
    let thetas = [config.number("rope_theta", THETA)?, THETA];
    let ropes = Rope::read_by_layer_type(config, thetas, [decoder::read_heads(config, None)?.head_dim; 2])?;
    decoder::describe(
        config,
        ConfigDefaults { norm_epsilon: 1e-5, ropes: Some(ropes), ..ConfigDefaults::default() },
        |layer| {
            let window = config.layer_window(layer.index, window, !(layer.index + 1).is_multiple_of(4))?;
            Ok(olmo2::post_norm_layer(layer, biases, window))
        },
    )
}

fn from_gguf(config: &mut Value) {
    let theta = config["gguf"].get("rope.freq_base_swa").unwrap_or(&config["rope_theta"]);
    config["rope_parameters"] = json!({"sliding_attention": {"rope_theta": theta}});
}
