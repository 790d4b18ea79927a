//! Gemma 3 has a norm on each side of each block, GELU, a scaled embedding, and five sliding layers in six.

use serde_json::{Value, json};

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::gguf_form::{GgufForm, Names, POST_NORM_NAMES, PROJECTION_NAMES, QK_NORM_NAMES};
use super::layer_parts::LayerParts;
use super::towers;
use crate::model::blocks::{AttentionSpec, LayerSpec, NormKind, NormPlacement, SublayerSpec};
use crate::model::config::{Config, Result};
use crate::model::rope::Rope;
use crate::model::spec::ModelSpec;
use crate::tensor::{Activation, Pointwise, Span};

pub const NORM_NAMES: Names = &[("attn_norm", "input_layernorm"), ("ffn_norm", "pre_feedforward_layernorm")];

pub const FAMILY: Family = Family {
    multimodal_names: Some(["gemma3", "Gemma3ForConditionalGeneration"]),
    describe_vision: Some(towers::gemma3::describe),
    default_pad_id: Some(0),
    ..Family::new("gemma3_text", "Gemma3ForCausalLM", describe)
}
.with_gguf(
    GgufForm::new("gemma3", &[PROJECTION_NAMES, QK_NORM_NAMES, POST_NORM_NAMES, NORM_NAMES]).with_settings(from_gguf),
);

fn describe(config: Config) -> Result<ModelSpec> {
    let json = config.with_defaults(defaults(262_208, 26, 4096));
    let config = Config(&json);
    config.require("use_bidirectional_attention", false)?;
    config.require("attn_logit_softcapping", Value::Null)?;
    let biases = Biases::from_attention_bias(config)?;
    let window = config.sliding_window(None)?;
    let full_interval = config.size("sliding_window_pattern", Some(6))?;
    let score_divisor = Some(config.positive("query_pre_attn_scalar", 256.0)?.sqrt());
    let thetas = [config.number("rope_theta", 1e6)?, config.number("rope_local_base_freq", 1e4)?];
    let ropes = Rope::read_by_layer_type(config, thetas, [config.size("head_dim", None)?; 2])?;
    let spec = decoder::describe(
        config,
        ConfigDefaults { norm_kind: NormKind::RmsPlusOne, ..config_defaults(ropes) },
        |layer| {
            let window = config.layer_window(layer.index, window, !(layer.index + 1).is_multiple_of(full_interval))?;
            let span = Span::CausalExceptImages;
            Ok(sandwich_layer(layer, AttentionSpec { score_divisor, span, ..layer.normed_attention(biases, window) }))
        },
    )?;
    with_scales(config, spec)
}

/// Returns the default sizes. They are needed because a multimodal checkpoint's `text_config` omits keys that have
/// their default value.
pub fn defaults(vocab_size: usize, layers: usize, window: usize) -> Value {
    json!({
        "vocab_size": vocab_size, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": layers,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072,
        "sliding_window": window,
    })
}

pub fn config_defaults(ropes: Vec<Rope>) -> ConfigDefaults {
    ConfigDefaults { ties_head: true, ropes: Some(ropes), activation: Activation::Gelu, ..ConfigDefaults::default() }
}

pub fn sandwich_layer(layer: LayerParts, attention: AttentionSpec) -> LayerSpec {
    let around = |names: [&str; 2]| NormPlacement::Around(names.map(|name| layer.norm(name)));
    LayerSpec::new(
        SublayerSpec { norm: around(["input_layernorm", "post_attention_layernorm"]), block: attention.into() },
        SublayerSpec {
            norm: around(["pre_feedforward_layernorm", "post_feedforward_layernorm"]),
            block: layer.gated_mlp(),
        },
    )
}

/// Adds the factor on the embedding, and any cap on the logits.
pub fn with_scales(config: Config, spec: ModelSpec) -> Result<ModelSpec> {
    const CAP: &str = "final_logit_softcapping";
    let cap = (!config.0[CAP].is_null()).then(|| config.positive(CAP, 1.0)).transpose()?;
    Ok(ModelSpec {
        embedding_scale: Some((spec.hidden as f32).sqrt()),
        logit_function: cap.map(Pointwise::SoftCap),
        ..spec
    })
}

/// GGUF has no key for `query_pre_attn_scalar`. It is `head_dim`, except in the largest model, where it is
/// `hidden_size / num_attention_heads`.
fn from_gguf(config: &mut Value) {
    const LARGEST_LAYERS: usize = 62;
    let share =
        config["hidden_size"].as_f64().zip(config["num_attention_heads"].as_f64()).map(|(width, heads)| width / heads);
    config["query_pre_attn_scalar"] =
        if config["num_hidden_layers"] == LARGEST_LAYERS { share.into() } else { config["head_dim"].clone() };
    config["rope_local_base_freq"] = config["gguf"]["rope.freq_base_swa"].clone();
}
