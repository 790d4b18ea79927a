//! Qwen3 is Llama with a norm over each query head and key head, and with Qwen2's windows.

use super::decoder::{self, Biases, Defaults, PRE_NORM_NAMES, PROJECTION_NAMES, QK_NORM_NAMES};
use super::family::Family;
use super::qwen2;
use crate::checkpoint::{GgufArchitecture, GgufTensors};
use crate::model::blocks::{AttentionSpec, QkNorms};
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

pub const FAMILY: Family = Family {
    model_type: "qwen3",
    class: "Qwen3ForCausalLM",
    gguf_architecture: GgufArchitecture { name: "qwen3", has_sliding_window: false },
    gguf_tensors: GgufTensors {
        layer_names: &[PROJECTION_NAMES, PRE_NORM_NAMES, QK_NORM_NAMES],
        interleaves_heads: false,
    },
    describe,
};

fn describe(config: Config) -> Result<ModelSpec> {
    let biases = Biases::from_attention_bias(config)?;
    decoder::describe(config, Defaults { head_dim: Some(128), ..Defaults::default() }, |layer| {
        let attention = layer.attention(biases, qwen2::window(config, layer.index)?);
        Ok(layer.pre_norm_layer(AttentionSpec { qk_norms: QkNorms::EachHead(layer.qk_norms()), ..attention }))
    })
}
