//! gpt-oss has experts with biases and a clamped activation, attention sinks, and a window in every other layer.

use serde_json::{Value, json};

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::gguf_form::{EXPERT_NAMES, GgufForm, POST_NORM_NAMES, PRE_NORM_NAMES, PROJECTION_NAMES};
use crate::model::blocks::AttentionSpec;
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;
use crate::tensor::Activation;

pub const FAMILY: Family =
    Family { renames: &[("mlp.router", "mlp.gate")], ..Family::new("gpt_oss", "GptOssForCausalLM", describe) }
        .with_gguf(
            GgufForm::new(
                "gpt-oss",
                &[
                    &[("attn_sinks.weight", "self_attn.sinks")],
                    PROJECTION_NAMES,
                    PRE_NORM_NAMES,
                    POST_NORM_NAMES,
                    EXPERT_NAMES,
                ],
            )
            .with_settings(from_gguf),
        );

fn describe(config: Config) -> Result<ModelSpec> {
    let mut json = config.0.clone();
    if json["rope_parameters"].is_null() && json["rope_scaling"].is_null() {
        json["rope_parameters"] =
            json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
    }
    // The loader detects MXFP4 from the experts' tensors, so it doesn't need this setting.
    if json["quantization_config"]["quant_method"] == "mxfp4" {
        json["quantization_config"] = Value::Null;
    }
    let config = Config(&json);
    let biases = if config.flag("attention_bias", true)? { Biases::All } else { Biases::None };
    let window = config.sliding_window(Some(128))?;
    let activation = Activation::ClampedSilu {
        alpha: config.positive("swiglu_alpha", 1.702)?,
        limit: config.positive("swiglu_limit", 7.0)?,
    };
    let config_defaults = ConfigDefaults {
        head_dim: Some(64),
        norm_epsilon: 1e-5,
        rope_theta: 1.5e5,
        activation,
        ..ConfigDefaults::default()
    };
    decoder::describe(config, config_defaults, |layer| {
        let window = config.layer_window(layer.index, window, layer.index.is_multiple_of(2))?;
        let attention =
            AttentionSpec { sinks: Some(layer.module("self_attn.sinks")), ..layer.attention(biases, window) };
        let mut experts = layer.experts(config, [128, 4], layer.intermediate)?;
        experts.router.has_bias = true;
        experts.weights.is_interleaved = true;
        Ok(layer.pre_norm_blocks(attention.into(), experts.into()))
    })
}

/// Some GGUF files have no key for YaRN's `truncate`, which is false in gpt-oss.
fn from_gguf(config: &mut Value) {
    if let Some(truncate) = config["rope_scaling"].get_mut("truncate").filter(|truncate| truncate.is_null()) {
        *truncate = false.into();
    }
}
