//! Recognizes and describes a drafter from its `config.json`, in the format of any library that trains it.

use serde_json::{Value, json};

use super::block::{BlockLayout, BlockSpec};
use super::chain::{ChainSpec, EagleSpec};
use super::half_layer::FilterShape;
use super::spec::{DrafterSpec, Form, attention_layers};
use super::taps;
use super::transition::TransitionSpec;
use crate::checkpoint::{Checkpoint, LoadError};
use crate::model::config::{Config, ConfigError, Result};
use crate::model::families::{Architecture, CONFIG_FILE, describe_drafter, layer_count};
use crate::model::spec::ModelSpec;
use crate::tensor::{Pointwise, Span};

const KIND: &str = "speculators_model_type";
/// Each kind of drafter, as its name under [`KIND`] and a substring of its class names. The first match wins.
const KINDS: [(&str, &str); 4] =
    [("dflash2", "DFlash2"), ("dspark", "DSpark"), ("dflash", "DFlash"), ("eagle3", "Eagle3")];
const MASK_FILE: &str = "mask_embedding.pt";
const MAX_BLOCK: usize = 64;

impl DrafterSpec {
    /// Returns `None` if the checkpoint is a language model of its own.
    pub fn read(checkpoint: &Checkpoint, target: &Architecture) -> std::result::Result<Option<Self>, LoadError> {
        if checkpoint.gguf_architecture().is_some() {
            return Ok(None);
        }
        let refusal = |cause| checkpoint.error(CONFIG_FILE, cause);
        let json: Value = checkpoint.json(CONFIG_FILE)?.unwrap_or_default();
        let Some(name) = kind_of(&json).map_err(refusal)? else { return Ok(None) };
        if checkpoint.has(MASK_FILE)? {
            return Err(checkpoint.error(MASK_FILE, "a mask that is kept outside the embedding is not supported"));
        }
        describe(name, &json, target).map(Some).map_err(refusal)
    }
}

fn kind_of(json: &Value) -> Result<Option<&'static str>> {
    if !json[KIND].is_null() {
        let known = KINDS.into_iter().find(|(name, _)| json[KIND] == *name).map(|(name, _)| Some(name));
        return known.ok_or_else(|| ConfigError::Unsupported { key: KIND, value: json[KIND].clone() });
    }
    let class = json["architectures"][0].as_str().unwrap_or_default();
    let by_class = KINDS.into_iter().find(|(_, part)| class.contains(part)).map(|(name, _)| name);
    // The original EAGLE-3 checkpoints name a Llama class, so `draft_vocab_size` identifies them.
    Ok(by_class.or(json["draft_vocab_size"].is_number().then_some("eagle3")))
}

/// Returns the config with its nested sections merged into the top level, and with each training library's keys
/// translated to the usual names.
fn flattened(json: &Value) -> Result<Value> {
    let nested = ["transformer_layer_config", "dflash_config", "eagle_config"].map(|key| Config(&json[key]));
    let mut flat = nested.iter().fold(json.clone(), |outer, inner| inner.with_defaults(outer));
    // SpecForge's configs may keep the target's type, but this class always has Llama's layer.
    if json["architectures"][0] == "LlamaForCausalLMEagle3" {
        flat["model_type"] = "llama".into();
    }
    // Model Optimizer's `use_swa` gives every layer a sliding window, even though its `layer_types` say full attention.
    if flat["use_swa"] == true && !has_sliding_layer(&flat) {
        flat["layer_types"] = vec!["sliding_attention"; layer_count(Config(&flat))?].into();
        if !flat["swa_window_size"].is_null() {
            flat["sliding_window"] = flat["swa_window_size"].clone();
        }
        flat["sliding_window_non_causal"] = true.into();
    }
    if flat["is_causal"].is_null() {
        flat["is_causal"] = flat["causal"].clone();
    }
    Ok(flat)
}

fn has_sliding_layer(json: &Value) -> bool {
    json["layer_types"].as_array().is_some_and(|kinds| kinds.contains(&json!("sliding_attention")))
}

fn describe(name: &'static str, json: &Value, target: &Architecture) -> Result<DrafterSpec> {
    let flat = flattened(json)?;
    let config = Config(&flat);
    let is_eagle = name == "eagle3";
    if !["llama", "qwen3"].contains(&config.0["model_type"].as_str().unwrap_or("llama")) {
        return Err(ConfigError::Unsupported { key: "model_type", value: config.0["model_type"].clone() });
    }
    let has_head_norms = !is_eagle || config.0["model_type"] == "qwen3";
    let mut body = describe_drafter(Config(&layer_config(config, is_eagle)?), has_head_norms)?;
    check_target(config, &body, target)?;
    let layers = target.spec.layers.len();
    let form =
        if is_eagle { Form::Chain(eagle(config, &mut body)?) } else { Form::Block(block(name, config, &mut body)?) };
    let taps = match taps::named(json, layers)? {
        Some(named) => named,
        None if is_eagle => taps::eagle_default(json, layers)?,
        None => taps::block_default(body.layers.len(), layers)?,
    };
    let head_rows = config.size("draft_vocab_size", Some(body.stride))?;
    Ok(DrafterSpec { name, body, taps, tap_width: target.spec.hidden, head_rows, form })
}

/// Returns the config of the drafter's layers, adjusted to match what the training libraries compute.
fn layer_config(config: Config, is_eagle: bool) -> Result<Value> {
    let mut json = config.0.clone();
    if json["rope_parameters"]["sliding_attention"].is_object() {
        json["rope_parameters"] = json["rope_parameters"]["sliding_attention"].take();
    }
    // Drafter configs copy this key from the target, but training applies RoPE to the whole head.
    json["partial_rotary_factor"] = Value::Null;
    if let Some(rope) = json["rope_parameters"].as_object_mut() {
        rope.remove("partial_rotary_factor");
    }
    if is_eagle {
        // The Llama family refuses sliding layers, so `eagle` sets the window afterwards.
        json["layer_types"] = Value::Null;
    } else if has_sliding_layer(&json) {
        json["use_sliding_window"] = true.into();
    }
    if json["head_dim"].is_null() && json["model_type"] != "qwen3" {
        json["head_dim"] = (config.size("hidden_size", None)? / config.size("num_attention_heads", None)?).into();
    }
    json["is_causal"] = true.into();
    Ok(json)
}

fn check_target(config: Config, body: &ModelSpec, target: &Architecture) -> Result<()> {
    let spec = &target.spec;
    let layers = target.spec.layers.len();
    let sizes = [
        ("hidden_size", config.size("target_hidden_size", Some(body.hidden))?, spec.hidden),
        ("vocab_size", body.stride, spec.stride),
        ("num_hidden_layers", config.size("num_target_layers", Some(layers))?, layers),
    ];
    if let Some((key, wanted, found)) = sizes.into_iter().find(|(_, wanted, found)| wanted != found) {
        return Err(ConfigError::OtherTarget(format!("its target's `{key}` is {wanted}, and the model's is {found}")));
    }
    let class = &config.0["speculators_config"]["verifier"]["architectures"][0];
    // `speculators` before version 0.5 records every target as Llama.
    let is_placeholder = class == "LlamaForCausalLM" && taps::is_early_speculators(config.0);
    if class.is_string() && !is_placeholder && !target.classes().any(|known| class == known) {
        let found = target.classes().next().unwrap_or_default();
        return Err(ConfigError::OtherTarget(format!("its target is a {class}, and the model is a {found}")));
    }
    Ok(())
}

fn eagle(config: Config, body: &mut ModelSpec) -> Result<ChainSpec> {
    config.require("num_hidden_layers", 1)?;
    config.require("use_aux_hidden_state", true)?;
    let window = config.layer_window(0, config.sliding_window(None)?, false)?;
    for attention in attention_layers(body) {
        attention.span = Span::AfterFirst;
        attention.window = window;
        attention.inputs *= 2;
    }
    Ok(ChainSpec::Eagle(EagleSpec {
        norms_all_taps: config.flag("norm_before_fc", false)?,
        norms_each_tap: config.flag("fc_norm", false)?,
        norms_residual: config.flag("norm_before_residual", false)?,
        norms_output: config.flag("norm_output", false)?,
    }))
}

fn block(name: &str, config: Config, body: &mut ModelSpec) -> Result<BlockSpec> {
    let is_anchored = !config.0[KIND].is_null();
    let sliding_is_causal = !config.flag("sliding_window_non_causal", false)?;
    for attention in attention_layers(body) {
        let is_causal = config.flag("is_causal", attention.window.is_some() && sliding_is_causal)?;
        attention.span = Span::Block { is_causal, is_anchored };
    }
    let first_row = usize::from(!config.flag("sample_from_anchor", name == "dspark")?);
    let rows = config.size("block_size", Some(if name == "dspark" { 7 } else { 16 }))?;
    if !(first_row + 1..=MAX_BLOCK).contains(&rows) {
        return Err(ConfigError::invalid("block_size", format!("from {} to {MAX_BLOCK}", first_row + 1), rows));
    }
    let mask = config.0["mask_token_id"].as_u64().filter(|&id| id < body.stride as u64);
    let mask =
        mask.ok_or_else(|| ConfigError::invalid("mask_token_id", "a token's id", config.0["mask_token_id"].clone()))?;
    let given = |key| (!config.0[key].is_null()).then(|| config.positive(key, 1.0)).transpose();
    let scale = given("output_multiplier")?;
    let cap = given("final_logit_softcapping")?;
    Ok(BlockSpec {
        layout: BlockLayout { rows, first_row, mask: mask as u32 },
        embedding_scale: given("input_embedding_scale")?,
        logit_functions: scale.map(Pointwise::Scale).into_iter().chain(cap.map(Pointwise::SoftCap)).collect(),
        filter: (name == "dflash2").then(|| filter(config, body.hidden, rows)).transpose()?,
        transition: transition(name, config)?,
    })
}

fn filter(config: Config, hidden: usize, block: usize) -> Result<FilterShape> {
    let taps = config.size("conv_kernel_size", Some(2))?;
    let group = config.size("conv_group_size", Some(16))?;
    if !hidden.is_multiple_of(group) {
        return Err(ConfigError::invalid("conv_group_size", "a divisor of `hidden_size`", group));
    }
    Ok(FilterShape { taps, group, block })
}

fn transition(name: &str, config: Config) -> Result<Option<TransitionSpec>> {
    if name == "dflash2" {
        let rank = config.size("selector_rank", Some(256))?;
        let candidates = config.size("selector_top_k", Some(16))?;
        return Ok(Some(TransitionSpec::Selector { rank, candidates }));
    }
    if name != "dspark" || config.count("markov_rank", 256)? == 0 {
        return Ok(None);
    }
    config.require("markov_head_type", "vanilla")?;
    Ok(Some(TransitionSpec::Markov { rank: config.size("markov_rank", Some(256))? }))
}
