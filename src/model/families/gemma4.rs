//! Gemma 4 is Gemma 3 with plain RMS norms, unscaled attention scores, normalized values, and larger heads in its full
//! attention layers. Some sizes also have KV sharing between layers, per-layer embeddings, or experts beside the MLP.

use serde_json::{Value, json};

use super::decoder::{self, Biases};
use super::family::Family;
use super::gemma3;
use super::gguf_form::{GgufForm, Names, POST_NORM_NAMES, PROJECTION_NAMES, QK_NORM_NAMES, copy_keys};
use super::layer_parts::LayerParts;
use super::towers;
use crate::model::blocks::{
    AttentionSpec, ExpertWeightsSpec, ExpertsSpec, FeedForwardSpec, KeySource, LayerInputGateSpec, LayerInputsSpec,
    LayerSpec, MlpAndExpertsSpec, NormPlacement, NormSpec, QkNorms, SublayerSpec,
};
use crate::model::config::{Config, ConfigError, Result};
use crate::model::rope::Rope;
use crate::model::spec::ModelSpec;
use crate::tensor::{HeadShape, Span};

const OVERRIDES: &str = "per_layer_config";
const SHARED_LAYERS: &str = "num_kv_shared_layers";
const OWN_NAMES: Names = &[
    ("layer_output_scale.weight", "layer_scalar"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("ffn_gate_inp.weight", "router.proj.weight"),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
    ("ffn_down_exps", "experts.down_proj"),
    ("ffn_gate_up_exps.weight", "experts.gate_up_proj"),
];

pub const FAMILY: Family = Family {
    multimodal_names: Some(["gemma4", "Gemma4ForConditionalGeneration"]),
    describe_vision: Some(towers::gemma4::describe),
    default_pad_id: Some(0),
    ..Family::new("gemma4_text", "Gemma4ForCausalLM", |config| describe(config, 512, 256))
}
.with_gguf(
    GgufForm::new("gemma4", &[OWN_NAMES, PROJECTION_NAMES, QK_NORM_NAMES, POST_NORM_NAMES, gemma3::NORM_NAMES])
        .with_settings(from_gguf),
);

pub const UNIFIED: Family = Family {
    multimodal_names: Some(["gemma4_unified", "Gemma4UnifiedForConditionalGeneration"]),
    default_pad_id: Some(0),
    ..Family::new("gemma4_unified_text", "Gemma4UnifiedForCausalLM", |config| {
        config.require("hidden_size_per_layer_input", 0)?;
        config.require("enable_moe_block", false)?;
        describe(Config(&config.with_defaults(json!({"max_position_embeddings": 262_144}))), 1024, 0)
    })
};

fn describe(config: Config, default_window: usize, default_input_width: u64) -> Result<ModelSpec> {
    let mut json = config.with_defaults(gemma3::defaults(262_144, 30, default_window));
    if json["rope_parameters"].is_null() {
        json["rope_parameters"] =
            json!({"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}});
    }
    let overrides = json[OVERRIDES].take();
    let config = Config(&json);
    config.require("use_bidirectional_attention", "vision")?;
    config.require("rope_scaling", Value::Null)?;
    let count = decoder::layer_count(config)?;
    let window = config.sliding_window(None)?;
    // The last layer always has full attention, whatever the config says.
    let window_of = |index: usize| {
        let slides_by_default = !(index + 1).is_multiple_of(6);
        let window = config.layer_window(index, window, slides_by_default)?;
        Ok(window.filter(|_| index + 1 < count))
    };
    let windows = (0..count).map(window_of).collect::<Result<Vec<_>>>()?;
    let full_heads = read_full_heads(config, &overrides, &windows)?;
    let ropes = Rope::read_by_layer_type(config, [1e6, 1e4], [full_heads.head_dim, config.size("head_dim", None)?])?;
    let unshared = count.saturating_sub(config.count(SHARED_LAYERS, 0)? as usize);
    let input_width = match config.count("hidden_size_per_layer_input", default_input_width)? {
        0 => 0,
        default => config.size("hidden_size_per_layer_input", Some(default as usize))?,
    };

    let mut unread_tensors = Vec::new();
    let spec = decoder::describe(config, gemma3::config_defaults(ropes), |mut layer| {
        let window = windows[layer.index];
        if window.is_none() {
            layer.heads = full_heads;
        }
        let mut attention = attention(config, layer, window)?;
        if layer.index >= unshared {
            let source = windows[..unshared].iter().rposition(|&other| other == window);
            let too_many =
                || ConfigError::invalid(SHARED_LAYERS, "low enough to leave a layer of each type", count - unshared);
            attention.keys = KeySource::Shared(source.ok_or_else(too_many)?);
            attention.qkv.modules.truncate(1);
            attention.qk_norms = QkNorms::EachQuery(layer.norm("self_attn.q_norm"));
            attention.norms_values = false;
            unread_tensors
                .extend(["k_proj", "v_proj", "k_norm"].map(|name| layer.module(&format!("self_attn.{name}.weight"))));
            if config.flag("use_double_wide_mlp", false)? {
                layer.intermediate *= 2;
            }
        }
        let mut spec = gemma3::sandwich_layer(layer, attention);
        if config.flag("enable_moe_block", false)? {
            spec.feed_forward = mlp_and_experts(config, layer)?;
        }
        let input_gate = (input_width > 0).then(|| input_gate(layer, input_width));
        Ok(LayerSpec { input_gate, output_scale: Some(layer.module("layer_scalar")), ..spec })
    })?;
    let layer_inputs = (input_width > 0).then(|| LayerInputsSpec {
        layers: count,
        width: input_width,
        table: "model.embed_tokens_per_layer.weight".to_owned(),
        projection: "model.per_layer_model_projection".to_owned(),
        norm: NormSpec { module: "model.per_layer_projection_norm".to_owned(), ..spec.final_norm },
        image_token: json["pad_token_id"].as_u64().unwrap_or(0) as u32,
    });
    gemma3::with_scales(config, ModelSpec { layer_inputs, unread_tensors, ..spec })
}

/// Reads the head shape of the full attention layers. Newer configs give it for each layer in `overrides`. All full
/// layers must then have the same entry, and no sliding layer may have one.
fn read_full_heads(config: Config, overrides: &Value, windows: &[Option<usize>]) -> Result<HeadShape> {
    let own = match overrides.as_object() {
        None => {
            let kv_heads = &config.0["num_global_key_value_heads"];
            let mut own = json!({"head_dim": config.size("global_head_dim", Some(512))?});
            if config.flag("attention_k_eq_v", false)? && !kv_heads.is_null() {
                own["num_key_value_heads"] = kv_heads.clone();
            }
            own
        }
        Some(layers) => {
            let first = layers.values().next().cloned().unwrap_or_else(|| json!({}));
            let is_full = |index: &String| index.parse().is_ok_and(|index: usize| windows.get(index) == Some(&None));
            let has_only_heads = first
                .as_object()
                .is_some_and(|keys| keys.keys().all(|key| key == "head_dim" || key == "num_key_value_heads"));
            let has_all = layers.is_empty() || layers.len() == windows.iter().filter(|window| window.is_none()).count();
            if !(has_only_heads && has_all && layers.iter().all(|(index, own)| is_full(index) && *own == first)) {
                return Err(ConfigError::Unsupported { key: OVERRIDES, value: overrides.clone() });
            }
            first
        }
    };
    decoder::read_heads(Config(&Config(&own).with_defaults(config.0.clone())), None)
}

fn attention(config: Config, layer: LayerParts, window: Option<usize>) -> Result<AttentionSpec> {
    let mut attention = layer.normed_attention(Biases::from_attention_bias(config)?, window);
    if window.is_none() && config.flag("attention_k_eq_v", false)? {
        attention.qkv.modules[2] = attention.qkv.modules[1].clone();
    }
    let span = if window.is_some() { Span::CausalExceptImages } else { Span::Causal };
    Ok(AttentionSpec { span, norms_values: true, score_divisor: Some(1.0), ..attention })
}

fn mlp_and_experts(config: Config, layer: LayerParts) -> Result<SublayerSpec<FeedForwardSpec>> {
    let counts = [config.size("num_experts", None)?, config.size("top_k_experts", None)?];
    let experts = layer.experts(Config(&Value::Null), counts, config.size("moe_intermediate_size", None)?)?;
    let both = MlpAndExpertsSpec {
        mlp: layer.mlp("mlp", layer.intermediate),
        mlp_norms: ["pre_feedforward_layernorm", "post_feedforward_layernorm_1"].map(|name| layer.norm(name)),
        experts: ExpertsSpec {
            router: layer.linear(&[("router.proj", counts[0])], false),
            weights: ExpertWeightsSpec { module: layer.module("experts"), ..experts.weights },
            scales: Some(layer.module("router.per_expert_scale")),
            ..experts
        },
        expert_norms: ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"].map(|name| layer.norm(name)),
        router_scale: layer.module("router.scale"),
    };
    let norm = NormPlacement::After(layer.norm("post_feedforward_layernorm"));
    Ok(SublayerSpec { norm, block: FeedForwardSpec::MlpAndExperts(Box::new(both)) })
}

fn input_gate(layer: LayerParts, width: usize) -> SublayerSpec<LayerInputGateSpec> {
    let block = LayerInputGateSpec {
        columns: layer.index * width..(layer.index + 1) * width,
        gate: layer.linear(&[("per_layer_input_gate", width)], false),
        projection: layer.linear(&[("per_layer_projection", layer.hidden)], false),
    };
    SublayerSpec { norm: NormPlacement::After(layer.norm("post_per_layer_input_norm")), block }
}

/// A GGUF file's `head_dim` is that of the full attention layers. Sizes that differ between layers are stored as lists.
fn from_gguf(config: &mut Value) {
    config["global_head_dim"] = config["head_dim"].take();
    copy_keys(
        config,
        &[
            ("attention.key_length_swa", "head_dim"),
            ("attention.shared_kv_layers", SHARED_LAYERS),
            ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
            ("expert_used_count", "top_k_experts"),
        ],
    );
    let first_and_last = |sizes: Value| match sizes.as_array().map(Vec::as_slice) {
        Some([first, .., last]) => [first.clone(), last.clone()],
        _ => [sizes.clone(), sizes],
    };
    [config["num_key_value_heads"], config["num_global_key_value_heads"]] =
        first_and_last(config["num_key_value_heads"].take());
    let [narrow, wide] = first_and_last(config["intermediate_size"].take());
    config["use_double_wide_mlp"] = (narrow != wide).into();
    config["intermediate_size"] = narrow;
    config["enable_moe_block"] = (config["num_experts"].as_u64() > Some(0)).into();
    let mut full = config["rope_scaling"].take();
    full["rope_theta"] = config["rope_theta"].take();
    let sliding = json!({"rope_type": "default", "rope_theta": config["gguf"]["rope.freq_base_swa"]});
    config["rope_parameters"] = json!({"full_attention": full, "sliding_attention": sliding});
}
