//! OLMo 2 normalizes each block's output where Llama normalizes its input. Its query and key norms span all heads.

use super::decoder::{self, Biases, PROJECTION_NAMES, QK_NORM_NAMES, Traits};
use super::family::Family;
use super::layer_parts::LayerParts;
use crate::checkpoint::{GgufArchitecture, GgufTensors};
use crate::model::blocks::{AttentionSpec, LayerSpec, NormPlacement, QkNorms, SublayerSpec};
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

const ATTENTION_NORM: &str = "post_attention_layernorm";
const MLP_NORM: &str = "post_feedforward_layernorm";

pub const FAMILY: Family = Family {
    gguf: Some((
        GgufArchitecture { name: "olmo2", has_sliding_window: false },
        GgufTensors {
            layer_names: &[
                PROJECTION_NAMES,
                QK_NORM_NAMES,
                &[("post_attention_norm", ATTENTION_NORM), ("post_ffw_norm", MLP_NORM)],
            ],
            interleaves_heads: false,
        },
    )),
    ..Family::new("olmo2", "Olmo2ForCausalLM", describe)
};

fn describe(config: Config) -> Result<ModelSpec> {
    let biases = Biases::from_attention_bias(config)?;
    decoder::describe(config, Traits { norm_epsilon: 1e-5, ..Traits::default() }, |layer| {
        Ok(post_norm_layer(layer, biases, None))
    })
}

pub fn post_norm_layer(layer: LayerParts, biases: Biases, window: Option<usize>) -> LayerSpec {
    let attention = AttentionSpec { qk_norms: QkNorms::AllHeads(layer.qk_norms()), ..layer.attention(biases, window) };
    let after = |name| NormPlacement::After(layer.norm(name));
    LayerSpec::new(
        SublayerSpec { norm: after(ATTENTION_NORM), block: attention.into() },
        SublayerSpec { norm: after(MLP_NORM), block: layer.gated_mlp() },
    )
}
