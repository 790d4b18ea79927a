//! Qwen3.5 and its successors have Gated DeltaNet in three layers of four, and gated attention in the fourth. Their
//! norms scale by one plus the weight. The larger ones have experts, one of which is shared.

use serde_json::{Value, json};

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::gguf_form::{
    EXPERT_NAMES, GgufForm, Names, POST_NORM_NAMES, PRE_NORM_NAMES, PROJECTION_NAMES, QK_NORM_NAMES, copy_keys,
};
use super::layer_parts::LayerParts;
use super::towers;
use crate::model::blocks::{
    AttentionSpec, DeltaNetSpec, ExpertsSpec, FeedForwardSpec, MixerSpec, NormKind, QkvOrder, SharedExpertSpec,
};
use crate::model::config::{Config, ConfigError, Result};
use crate::model::rope::PartialRotary;
use crate::model::spec::ModelSpec;
use crate::tensor::DeltaShape;

/// These limits bound the size of the recurrent state's layout, which is built before any weight is read.
const MAX_VALUE_HEADS: usize = 1024;
const MAX_TAPS: usize = 64;
const OWN_NAMES: Names = &[
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("attn_qkv_gate", "linear_attn.in_proj_qkvz"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_beta_alpha", "linear_attn.in_proj_ba"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
];

pub const FAMILY: Family = Family {
    multimodal_names: Some(["qwen3_5", "Qwen3_5ForConditionalGeneration"]),
    has_draft_head: true,
    describe_vision: Some(towers::qwen3_5::describe),
    ..Family::new("qwen3_5_text", "Qwen3_5ForCausalLM", |config| describe(config, |layer| Ok(layer.gated_mlp())))
}
.with_gguf(
    GgufForm::new("qwen35", &[OWN_NAMES, PROJECTION_NAMES, PRE_NORM_NAMES, QK_NORM_NAMES, POST_NORM_NAMES])
        .with_settings(from_gguf),
);

pub const WITH_EXPERTS: Family = Family {
    multimodal_names: Some(["qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"]),
    has_draft_head: true,
    describe_vision: Some(towers::qwen3_5::describe),
    ..Family::new("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", |config| {
        // No layer has a dense MLP, so any value satisfies the required `intermediate_size`.
        let json = Config(&json!({"intermediate_size": 1})).with_defaults(config.0.clone());
        describe(Config(&json), |layer| experts(config, layer))
    })
}
.with_gguf(
    GgufForm::new(
        "qwen35moe",
        &[OWN_NAMES, PROJECTION_NAMES, PRE_NORM_NAMES, QK_NORM_NAMES, POST_NORM_NAMES, EXPERT_NAMES],
    )
    .with_settings(from_gguf),
);

fn describe(config: Config, feed_forward: impl Fn(LayerParts) -> Result<FeedForwardSpec>) -> Result<ModelSpec> {
    let json = config.with_defaults(json!({"partial_rotary_factor": 0.25}));
    let config = Config(&json);
    config.require("attention_bias", false)?;
    let shape = read_shape(config)?;
    let full_interval = config.size("full_attention_interval", Some(4))?;
    let config_defaults = ConfigDefaults {
        head_dim: Some(256),
        partial_rotary: PartialRotary::Leading,
        norm_kind: NormKind::RmsPlusOne,
        ..ConfigDefaults::default()
    };
    let mut spec = decoder::describe(config, config_defaults, |layer| {
        let is_full = match config.layer_entry("layer_types", layer.index)? {
            None => (layer.index + 1).is_multiple_of(full_interval),
            Some(kind) if kind == "full_attention" || kind == "linear_attention" => kind == "full_attention",
            Some(kind) => return Err(ConfigError::LayerType(kind.clone())),
        };
        let mixer = if is_full {
            let mut attention = layer.normed_attention(Biases::None, None);
            attention.qkv.modules[0].1 *= 2;
            AttentionSpec { qkv_order: QkvOrder::GatedQueries, ..attention }.into()
        } else {
            MixerSpec::DeltaNet(DeltaNetSpec { shape, module: layer.module("linear_attn"), epsilon: layer.epsilon })
        };
        Ok(layer.pre_norm_blocks(mixer, feed_forward(layer)?))
    })?;
    spec.ropes[0].layout.axes = rope_axes(config, spec.ropes[0].width / 2);
    Ok(spec)
}

/// M-RoPE's pairs turn by time, height and width in turn, until an axis has had its share. The rest turn by time.
fn rope_axes(config: Config, pairs: usize) -> Vec<usize> {
    let sections = ["rope_scaling", "rope_parameters"].map(|key| &config.0[key]["mrope_section"]);
    let sections = sections.into_iter().find(|sections| sections.is_array());
    let share = |axis: usize| sections.and_then(|sections| sections[axis].as_u64()).unwrap_or([11, 11, 10][axis]);
    (0..pairs).map(|pair| if (pair as u64 / 3) < share(pair % 3) { pair % 3 } else { 0 }).collect()
}

fn read_shape(config: Config) -> Result<DeltaShape> {
    let shape = DeltaShape {
        key_heads: config.size("linear_num_key_heads", Some(16))?,
        value_heads: config.size("linear_num_value_heads", Some(32))?,
        key_dim: config.size("linear_key_head_dim", Some(128))?,
        value_dim: config.size("linear_value_head_dim", Some(128))?,
        taps: config.size("linear_conv_kernel_dim", Some(4))?,
        has_tiled_heads: config.0["gguf"].is_object(),
    };
    if !shape.value_heads.is_multiple_of(shape.key_heads) || shape.value_heads > MAX_VALUE_HEADS {
        let wanted = format!("a multiple of the {} key heads, up to {MAX_VALUE_HEADS}", shape.key_heads);
        return Err(ConfigError::invalid("linear_num_value_heads", wanted, shape.value_heads));
    }
    if shape.taps > MAX_TAPS {
        return Err(ConfigError::invalid("linear_conv_kernel_dim", format!("at most {MAX_TAPS}"), shape.taps));
    }
    Ok(shape)
}

fn experts(config: Config, layer: LayerParts) -> Result<FeedForwardSpec> {
    let shared = SharedExpertSpec {
        mlp: layer.mlp("mlp.shared_expert", config.size("shared_expert_intermediate_size", Some(512))?),
        gate: layer.linear(&[("mlp.shared_expert_gate", 1)], false),
    };
    let routed = layer.experts(config, [256, 8], config.size("moe_intermediate_size", Some(512))?)?;
    Ok(ExpertsSpec { shared: Some(shared), ..routed }.into())
}

fn from_gguf(config: &mut Value) {
    copy_keys(
        config,
        &[
            ("ssm.conv_kernel", "linear_conv_kernel_dim"),
            ("ssm.state_size", "linear_key_head_dim"),
            ("ssm.group_count", "linear_num_key_heads"),
            ("ssm.time_step_rank", "linear_num_value_heads"),
            ("full_attention_interval", "full_attention_interval"),
            ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
        ],
    );
    let sizes = config["gguf"]["ssm.inner_size"].as_u64().zip(config["linear_num_value_heads"].as_u64());
    config["linear_value_head_dim"] = sizes.and_then(|(width, heads)| width.checked_div(heads)).into();
    let layer_type = |is_recurrent: &Value| if *is_recurrent == true { "linear_attention" } else { "full_attention" };
    config["layer_types"] = json!(
        config["gguf"]["attention.recurrent_layers"].as_array().map(|all| Vec::from_iter(all.iter().map(layer_type)))
    );
    config["partial_rotary_factor"] = config["partial_rotary_factor"].as_f64().unwrap_or(1.0).into();
}
