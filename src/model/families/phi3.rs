//! Phi-3 and Phi-4 are Llama with fused projections. Some use partial rotary embeddings, and some use LongRoPE.

use serde_json::json;

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::gguf_form::{GgufForm, PRE_NORM_NAMES, PROJECTION_NAMES};
use crate::model::blocks::{AttentionSpec, FeedForwardSpec, GateAndUp, GatedMlpSpec};
use crate::model::config::{Config, Result};
use crate::model::rope::PartialRotary;
use crate::model::spec::ModelSpec;

pub const FAMILY: Family =
    Family::new("phi3", "Phi3ForCausalLM", describe).with_default_pad_id(32_000).with_gguf(GgufForm::new(
        "phi3",
        &[&[("attn_qkv", "self_attn.qkv_proj"), ("ffn_up", "mlp.gate_up_proj")], PROJECTION_NAMES, PRE_NORM_NAMES],
    ));

fn describe(config: Config) -> Result<ModelSpec> {
    let mut json = config.with_defaults(json!({"original_max_position_embeddings": 4096}));
    // The first Phi-3 checkpoints have two other names for LongRoPE.
    for key in ["rope_scaling", "rope_parameters"] {
        let kind = json[key].get("rope_type").unwrap_or(&json[key]["type"]);
        if kind == "su" || kind == "yarn" {
            json[key]["rope_type"] = "longrope".into();
        }
    }
    let window = config.sliding_window(None)?;
    let config = Config(&json);
    decoder::describe(
        config,
        ConfigDefaults { norm_epsilon: 1e-5, partial_rotary: PartialRotary::Leading, ..ConfigDefaults::default() },
        |layer| {
            let qkv = layer.linear(&[("self_attn.qkv_proj", layer.heads.qkv_width())], false);
            let attention = AttentionSpec { qkv, ..layer.attention(Biases::None, window) };
            let gate_and_up = GateAndUp::Fused(layer.module("mlp.gate_up_proj"));
            let mlp = GatedMlpSpec { gate_and_up, ..layer.mlp("mlp", layer.intermediate) };
            Ok(layer.pre_norm_blocks(attention.into(), FeedForwardSpec::GatedMlp(mlp)))
        },
    )
}
