//! Qwen3-MoE is Qwen3 with experts in some or all of its layers.

use serde::Deserialize;

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::gguf_form::{EXPERT_NAMES, GgufForm, PRE_NORM_NAMES, PROJECTION_NAMES, QK_NORM_NAMES};
use crate::model::blocks::ExpertsSpec;
use crate::model::config::{Config, ConfigError, Result};
use crate::model::spec::ModelSpec;

const DENSE_LAYERS: &str = "mlp_only_layers";

pub const FAMILY: Family = Family::new("qwen3_moe", "Qwen3MoeForCausalLM", describe).with_gguf(
    GgufForm::new("qwen3moe", &[PROJECTION_NAMES, PRE_NORM_NAMES, QK_NORM_NAMES, EXPERT_NAMES])
        // GGUF has no key for this, and llama.cpp always renormalizes.
        .with_settings(|config| config["norm_topk_prob"] = true.into()),
);

fn describe(config: Config) -> Result<ModelSpec> {
    let biases = Biases::from_attention_bias(config)?;
    let window = if config.flag("use_sliding_window", false)? { config.sliding_window(Some(4096))? } else { None };
    let sparse_step = config.size("decoder_sparse_step", Some(1))?;
    let renormalizes = config.flag("norm_topk_prob", false)?;
    let dense_layers = Option::<Vec<usize>>::deserialize(&config.0[DENSE_LAYERS])
        .map_err(|_| ConfigError::invalid(DENSE_LAYERS, "a list of layers", config.0[DENSE_LAYERS].clone()))?
        .unwrap_or_default();
    decoder::describe(config, ConfigDefaults::default(), |layer| {
        let attention = layer.normed_attention(biases, window);
        if dense_layers.contains(&layer.index) || !(layer.index + 1).is_multiple_of(sparse_step) {
            return Ok(layer.pre_norm_layer(attention));
        }
        let experts = layer.experts(config, [128, 8], config.size("moe_intermediate_size", Some(768))?)?;
        Ok(layer.pre_norm_blocks(attention.into(), ExpertsSpec { renormalizes, ..experts }.into()))
    })
}
