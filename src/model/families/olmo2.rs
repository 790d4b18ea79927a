//! OLMo 2 normalizes each block's output where Llama normalizes its input. Its query and key norms span all heads.

use super::decoder::{self, Biases, Defaults, PROJECTION_NAMES, QK_NORM_NAMES};
use super::family::Family;
use crate::checkpoint::{GgufArchitecture, GgufTensors};
use crate::model::blocks::{AttentionSpec, LayerSpec, MixerSpec, NormPlacement, QkNorms, SublayerSpec};
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

const ATTENTION_NORM: &str = "post_attention_layernorm";
const MLP_NORM: &str = "post_feedforward_layernorm";

pub const FAMILY: Family = Family {
    model_type: "olmo2",
    class: "Olmo2ForCausalLM",
    gguf_architecture: GgufArchitecture { name: "olmo2", has_sliding_window: false },
    gguf_tensors: GgufTensors {
        layer_names: &[
            PROJECTION_NAMES,
            QK_NORM_NAMES,
            &[("post_attention_norm", ATTENTION_NORM), ("post_ffw_norm", MLP_NORM)],
        ],
        interleaves_heads: false,
    },
    describe,
};

fn describe(config: Config) -> Result<ModelSpec> {
    let biases = Biases::from_attention_bias(config)?;
    decoder::describe(config, Defaults { norm_epsilon: 1e-5, ..Defaults::default() }, |layer| {
        let attention =
            AttentionSpec { qk_norms: QkNorms::AllHeads(layer.qk_norms()), ..layer.attention(biases, None) };
        let after = |name| NormPlacement::After(layer.norm(name));
        Ok(LayerSpec {
            mixer: SublayerSpec { norm: after(ATTENTION_NORM), block: MixerSpec::Attention(attention) },
            feed_forward: SublayerSpec { norm: after(MLP_NORM), block: layer.gated_mlp() },
        })
    })
}
