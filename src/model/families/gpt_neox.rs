//! GPT-NeoX, the architecture of Pythia, has LayerNorm, an ungated MLP and partial rotary embeddings. Its attention and
//! its MLP usually run side by side.

use serde_json::{Value, json};

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use crate::model::blocks::{AttentionSpec, LayerSpec, NormKind, QkvOrder, UngatedMlpSpec};
use crate::model::config::{Config, Result};
use crate::model::rope::PartialRotary;
use crate::model::spec::ModelSpec;

pub const FAMILY: Family = Family {
    renames: &[
        ("gpt_neox.", "model."),
        ("embed_in.", "embed_tokens."),
        ("embed_out.", "lm_head."),
        ("classifier.", "score."),
    ],
    ..Family::new("gpt_neox", "GPTNeoXForCausalLM", describe)
};

fn describe(config: Config) -> Result<ModelSpec> {
    let activation = decoder::read_activation(config, "hidden_act", "gelu")?;
    let has_attention_bias = config.flag("attention_bias", true)?;
    let is_parallel = config.flag("use_parallel_residual", true)?;
    let json = with_llama_keys(config)?;
    let defaults =
        ConfigDefaults { partial_rotary: PartialRotary::Leading, norm_kind: NormKind::Layer, ..Default::default() };
    let spec = decoder::describe(Config(&json), defaults, |layer| {
        let attention = AttentionSpec {
            qkv: layer.linear(&[("attention.query_key_value", layer.heads.qkv_width())], has_attention_bias),
            qkv_order: QkvOrder::ByHead,
            output: layer.linear(&[("attention.dense", layer.hidden)], has_attention_bias),
            ..layer.attention(Biases::None, None)
        };
        let up = layer.linear(&[("mlp.dense_h_to_4h", layer.intermediate)], true);
        let mlp = UngatedMlpSpec { up, activation, down: layer.linear(&[("mlp.dense_4h_to_h", layer.hidden)], true) };
        Ok(LayerSpec { is_parallel, ..layer.pre_norm_blocks(attention.into(), mlp.into()) })
    })?;
    Ok(ModelSpec { final_norm: spec.final_norm.named("model.final_layer_norm"), ..spec })
}

fn with_llama_keys(config: Config) -> Result<Value> {
    let mut json = config.with_defaults(json!({"max_position_embeddings": 2048, "vocab_size": 50_432}));
    let rope_keys = [
        ("rope_theta", config.number("rotary_emb_base", 1e4)?),
        ("partial_rotary_factor", config.number("rotary_pct", 0.25)?),
    ];
    for (key, own) in rope_keys {
        let value = config.0["rope_parameters"][key].as_f64().unwrap_or(own);
        // Versions of transformers disagree on which of the two keys counts, so they must be equal.
        config.require(key, value)?;
        json[key] = own.into();
    }
    json["rms_norm_eps"] = config.number("layer_norm_eps", 1e-5)?.into();
    json["hidden_act"] = Value::Null;
    decoder::require_plain_heads(Config(&json))?;
    Ok(json)
}
