//! Mixtral is Mistral with experts.

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::gguf_form::{EXPERT_NAMES, GgufForm, PRE_NORM_NAMES, PROJECTION_NAMES};
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

pub const FAMILY: Family = Family {
    renames: &[
        (".block_sparse_moe.", ".mlp."),
        (".w1.", ".gate_proj."),
        (".w3.", ".up_proj."),
        (".w2.", ".down_proj."),
    ],
    ..Family::new("mixtral", "MixtralForCausalLM", describe)
}
.with_gguf(
    GgufForm::new("llama", &[PROJECTION_NAMES, PRE_NORM_NAMES, EXPERT_NAMES])
        .with_interleaved_heads()
        .only_for(|file| file.has_experts),
);

fn describe(config: Config) -> Result<ModelSpec> {
    let window = config.sliding_window(None)?;
    decoder::describe(
        config,
        ConfigDefaults { norm_epsilon: 1e-5, rope_theta: 1e6, ..ConfigDefaults::default() },
        |layer| {
            let experts = layer.experts(config, [8, 2], layer.intermediate)?;
            Ok(layer.pre_norm_blocks(layer.attention(Biases::None, window).into(), experts.into()))
        },
    )
}
