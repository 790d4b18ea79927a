//! OLMo 2 normalizes each block's output where Llama normalizes its input. Its query and key norms span all heads.

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::gguf_form::{GgufForm, POST_NORM_NAMES, PROJECTION_NAMES, QK_NORM_NAMES, is_plain};
use super::layer_parts::LayerParts;
use crate::model::blocks::{AttentionSpec, LayerSpec, NormPlacement, QkNorms, SublayerSpec};
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

pub const FAMILY: Family = Family::new("olmo2", "Olmo2ForCausalLM", describe)
    .with_default_pad_id(1)
    .with_gguf(GgufForm::new("olmo2", &[PROJECTION_NAMES, QK_NORM_NAMES, POST_NORM_NAMES]).only_for(is_plain));

fn describe(config: Config) -> Result<ModelSpec> {
    let biases = Biases::from_attention_bias(config)?;
    decoder::describe(config, ConfigDefaults { norm_epsilon: 1e-5, ..ConfigDefaults::default() }, |layer| {
        Ok(post_norm_layer(layer, biases, None))
    })
}

pub fn post_norm_layer(layer: LayerParts, biases: Biases, window: Option<usize>) -> LayerSpec {
    let attention = AttentionSpec { qk_norms: QkNorms::AllHeads(layer.qk_norms()), ..layer.attention(biases, window) };
    let after = |name| NormPlacement::After(layer.norm(name));
    LayerSpec::new(
        SublayerSpec { norm: after("post_attention_layernorm"), block: attention.into() },
        SublayerSpec { norm: after("post_feedforward_layernorm"), block: layer.gated_mlp() },
    )
}
