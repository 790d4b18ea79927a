//! GPT-2 has LayerNorm, an ungated MLP, and learned positions in place of RoPE. It stores its matrices transposed.

use serde_json::{Value, json};

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use crate::model::blocks::{
    AttentionSpec, LayerSpec, LinearSpec, NormKind, NormPlacement, SublayerSpec, UngatedMlpSpec,
};
use crate::model::config::{Config, ConfigError, Result};
use crate::model::spec::ModelSpec;

/// The health probe needs this many.
const LEAST_POSITIONS: usize = 2;

pub const FAMILY: Family = Family {
    renames: &[("transformer.", "model."), ("wte.", "embed_tokens."), ("h.", "layers."), ("classifier.", "score.")],
    ..Family::new("gpt2", "GPT2LMHeadModel", describe)
};

fn describe(config: Config) -> Result<ModelSpec> {
    config.require("add_cross_attention", false)?;
    config.require("quantization_config", Value::Null)?;
    let activation = decoder::read_activation(config, "activation_function", "gelu_new")?;
    let scales_scores = config.flag("scale_attn_weights", true)?;
    let divides_by_depth = config.flag("scale_attn_by_inverse_layer_idx", false)?;
    let json = with_llama_keys(config)?;
    let defaults = ConfigDefaults { ties_head: true, norm_kind: NormKind::Layer, ..ConfigDefaults::default() };
    let spec = decoder::describe(Config(&json), defaults, |layer| {
        let conv_1d = |name, outputs| LinearSpec { is_transposed: true, ..layer.linear(&[(name, outputs)], true) };
        let head_scale = if scales_scores { (layer.heads.head_dim as f32).sqrt() } else { 1.0 };
        let depth_scale = if divides_by_depth { (layer.index + 1) as f32 } else { 1.0 };
        let attention = AttentionSpec {
            rope: None,
            qkv: conv_1d("attn.c_attn", layer.heads.qkv_width()),
            score_divisor: Some(head_scale * depth_scale),
            output: conv_1d("attn.c_proj", layer.hidden),
            ..layer.attention(Biases::All, None)
        };
        let up = conv_1d("mlp.c_fc", layer.intermediate);
        let mlp = UngatedMlpSpec { up, activation, down: conv_1d("mlp.c_proj", layer.hidden) };
        Ok(LayerSpec::new(
            SublayerSpec { norm: NormPlacement::Before(layer.norm("ln_1")), block: attention.into() },
            SublayerSpec { norm: NormPlacement::Before(layer.norm("ln_2")), block: mlp.into() },
        ))
    })?;
    if spec.max_positions < LEAST_POSITIONS {
        return Err(ConfigError::invalid("n_positions", format!("at least {LEAST_POSITIONS}"), spec.max_positions));
    }
    Ok(ModelSpec {
        ropes: Vec::new(),
        position_table: Some("model.wpe.weight".to_owned()),
        final_norm: spec.final_norm.named("model.ln_f"),
        ..spec
    })
}

fn with_llama_keys(config: Config) -> Result<Value> {
    let hidden = config.size("n_embd", Some(768))?;
    let mut json = config.with_defaults(json!({"vocab_size": 50_257}));
    let sizes = [
        ("hidden_size", hidden),
        ("num_attention_heads", config.size("n_head", Some(12))?),
        ("num_hidden_layers", config.size("n_layer", Some(12))?),
        ("max_position_embeddings", config.size("n_positions", Some(1024))?),
    ];
    for (key, size) in sizes {
        // transformers takes each of these as another name for GPT-2's own key, so the two must agree.
        config.require(key, size)?;
        json[key] = size.into();
    }
    json["intermediate_size"] = config.size("n_inner", Some(4 * hidden))?.into();
    json["rms_norm_eps"] = config.number("layer_norm_epsilon", 1e-5)?.into();
    decoder::require_plain_heads(Config(&json))?;
    Ok(json)
}
