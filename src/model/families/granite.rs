//! Granite is Llama with four factors: on the embedding, the scores, what each block adds, and the logits. Granite MoE
//! has experts in place of the MLP.

use serde_json::Value;

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::gguf_form::{EXPERT_NAMES, GgufForm, PRE_NORM_NAMES, PROJECTION_NAMES, copy_keys};
use super::layer_parts::LayerParts;
use crate::model::blocks::{AttentionSpec, FeedForwardSpec, LayerSpec};
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;
use crate::tensor::Pointwise;

pub const FAMILY: Family =
    Family::new("granite", "GraniteForCausalLM", |config| describe(config, |layer| Ok(layer.gated_mlp()))).with_gguf(
        GgufForm::new("granite", &[PROJECTION_NAMES, PRE_NORM_NAMES]).with_interleaved_heads().with_settings(from_gguf),
    );

pub const WITH_EXPERTS: Family = Family {
    renames: &[
        ("block_sparse_moe.input_linear.weight", "mlp.experts.gate_up_proj"),
        ("block_sparse_moe.output_linear.weight", "mlp.experts.down_proj"),
        ("block_sparse_moe.router.layer", "mlp.gate"),
        ("block_sparse_moe.router", "mlp.gate"),
        ("block_sparse_moe", "mlp"),
    ],
    ..Family::new("granitemoe", "GraniteMoeForCausalLM", |config| {
        describe(config, |layer| Ok(layer.experts(config, [8, 2], layer.intermediate)?.into()))
    })
}
.with_gguf(
    GgufForm::new("granitemoe", &[PROJECTION_NAMES, PRE_NORM_NAMES, EXPERT_NAMES])
        .with_interleaved_heads()
        .with_settings(from_gguf),
);

fn describe(config: Config, feed_forward: impl Fn(LayerParts) -> Result<FeedForwardSpec>) -> Result<ModelSpec> {
    let biases = Biases::from_attention_bias(config)?;
    let score_divisor = Some(1.0 / config.positive("attention_multiplier", 1.0)?);
    let branch_scale = Some(config.positive("residual_multiplier", 1.0)?);
    let spec = decoder::describe(config, ConfigDefaults::default(), |layer| {
        let attention = AttentionSpec { score_divisor, ..layer.attention(biases, None) };
        Ok(LayerSpec { branch_scale, ..layer.pre_norm_blocks(attention.into(), feed_forward(layer)?) })
    })?;
    Ok(ModelSpec {
        embedding_scale: Some(config.positive("embedding_multiplier", 1.0)?),
        logit_function: Some(Pointwise::Scale(1.0 / config.positive("logits_scaling", 1.0)?)),
        ..spec
    })
}

fn from_gguf(config: &mut Value) {
    copy_keys(
        config,
        &[
            ("attention.scale", "attention_multiplier"),
            ("embedding_scale", "embedding_multiplier"),
            ("residual_scale", "residual_multiplier"),
            ("logit_scale", "logits_scaling"),
        ],
    );
}
