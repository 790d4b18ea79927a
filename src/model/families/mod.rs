//! The model families. Each maps a checkpoint's config and tensor names to blocks, in one file that says how the family
//! differs from Llama.

mod classes;
mod decoder;
mod family;
mod gemma3;
mod gemma4;
mod gguf_form;
mod gpt2;
mod gpt_neox;
mod gpt_oss;
mod granite;
mod idefics3;
mod layer_parts;
mod llama;
mod ministral3;
mod mistral;
mod mixtral;
mod olmo2;
mod olmo3;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod smollm3;
mod tasks;
mod towers;
mod vision_settings;

use std::collections::BTreeSet;

use classes::Class;
pub(super) use decoder::layer_count;
use family::Family;
use serde_json::Value;
use vision_settings::{ProcessorFiles, VisionSettings};

use super::config::{Config, ConfigError};
use super::heads::{HeadConfig, HeadSpec};
use super::spec::ModelSpec;
use super::vision::VisionSpec;
use crate::checkpoint::{Checkpoint, GgufArchitecture, LoadError, UnusedWeights, Weights};
use crate::text::Tokenizer;

const FAMILIES: &[Family] = &[
    gemma3::FAMILY,
    gemma4::FAMILY,
    gemma4::UNIFIED,
    gpt2::FAMILY,
    gpt_neox::FAMILY,
    gpt_oss::FAMILY,
    granite::FAMILY,
    granite::WITH_EXPERTS,
    idefics3::FAMILY,
    llama::FAMILY,
    mistral::FAMILY,
    mistral::MINISTRAL,
    ministral3::FAMILY,
    mixtral::FAMILY,
    olmo2::FAMILY,
    olmo3::FAMILY,
    phi3::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5::WITH_EXPERTS,
    qwen3_moe::FAMILY,
    smollm3::FAMILY,
];
/// A multimodal checkpoint has its text model's tensors under one of these prefixes.
const TEXT_MODEL_RENAMES: &[(&str, &str)] = &[
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("language_model.lm_head.", "lm_head."),
];

pub(super) const CONFIG_FILE: &str = "config.json";

/// The model that a checkpoint's config describes.
pub struct Architecture {
    pub spec: ModelSpec,
    family: &'static Family,
    text_config: Value,
    class: Class,
    head_config: HeadConfig,
    /// A classifier's head.
    head: Option<HeadSpec>,
}

impl Architecture {
    /// Reads only the config, so that an unsupported model is refused before its weights are downloaded.
    pub fn read(checkpoint: &Checkpoint) -> Result<Self, LoadError> {
        let refusal = |cause| checkpoint.error(CONFIG_FILE, cause);
        // Find a GGUF file's family first, because an unknown architecture's metadata may not translate to a config.
        let gguf_family = checkpoint.gguf_architecture().map(family_of_gguf).transpose().map_err(refusal)?;
        let mut json: Value = checkpoint.json(CONFIG_FILE)?.ok_or_else(|| checkpoint.missing(CONFIG_FILE))?;
        let (family, class) = match gguf_family {
            Some(family) => (family, Class::Causal),
            None => family_of_config(&json).map_err(refusal)?,
        };
        match gguf_family.and_then(|family| family.gguf.as_ref()) {
            Some(form) => (form.translate)(&mut json),
            None => json["gguf"] = Value::Null,
        }
        let text_config = text_config(family, json.clone());
        let spec = (family.describe)(Config(&text_config)).map_err(refusal)?;
        let pad_token_id = text_config.get("pad_token_id").cloned().unwrap_or_else(|| family.default_pad_id.into());
        let head_config = HeadConfig { json, pad_token_id, saved_activation: Value::Null };
        let mut architecture = Self { spec, family, text_config, class, head_config, head: None };
        architecture.read_head(checkpoint)?;
        Ok(architecture)
    }

    pub fn has_vision_config(&self) -> bool {
        self.head_config.json["vision_config"].is_object()
    }

    pub fn has_processor_template(&self) -> bool {
        self.family.has_processor_template && self.has_vision_config()
    }

    /// Describes the vision tower, with the image processor of the checkpoint `processor`.
    pub fn read_vision(&self, processor: &Checkpoint, tokenizer: &Tokenizer) -> Result<VisionSpec, LoadError> {
        let config = Config(&self.head_config.json);
        let unknown = || LoadError::new(format!("the vision tower of {} is not supported", config.0["model_type"]));
        let describe = self.family.describe_vision.ok_or_else(unknown)?;
        let files = &ProcessorFiles::read(processor)?.ok_or_else(|| ProcessorFiles::missing(processor))?;
        describe(&VisionSettings { config, files, text: &self.spec, tokenizer })
            .map_err(|cause| processor.error("the vision tower's or the image processor's settings", cause))
    }

    pub fn has_image_processor(checkpoint: &Checkpoint) -> Result<bool, LoadError> {
        Ok(ProcessorFiles::read(checkpoint)?.is_some())
    }

    /// Returns the classes of transformers that this family stands for.
    pub(super) fn classes(&self) -> impl Iterator<Item = &'static str> {
        [self.family.names].into_iter().chain(self.family.multimodal_names).map(|[_, class]| class)
    }

    /// Returns the type that the config states for the weights, under PyTorch's name for it.
    pub fn stated_dtype(&self) -> Option<String> {
        ["dtype", "torch_dtype"].into_iter().find_map(|key| self.text_config[key].as_str()).map(str::to_owned)
    }

    /// Describes the layer of an MTP head as a model of its own, if the family has such heads.
    pub(super) fn draft_head(&self) -> Option<ModelSpec> {
        let one_layer = serde_json::json!({"num_hidden_layers": 1, "layer_types": ["full_attention"]});
        let config = Config(&one_layer).with_defaults(self.text_config.clone());
        if !self.family.has_draft_head {
            return None;
        }
        (self.family.describe)(Config(&config)).ok()
    }

    pub fn open_weights<'a>(
        &self,
        checkpoint: &'a Checkpoint,
        unused: UnusedWeights,
    ) -> Result<Weights<'a>, LoadError> {
        let gguf_tensors = self.family.gguf.as_ref().map(|form| &form.tensors);
        Weights::open(checkpoint, gguf_tensors, &self.renames(), unused).map(Weights::with_model_prefix)
    }

    /// Returns the replacements for stored tensor names, as `(stored, ours)` pairs of substrings.
    pub fn renames(&self) -> Vec<(&'static str, &'static str)> {
        let text_model: &[_] = if self.family.multimodal_names.is_some() { TEXT_MODEL_RENAMES } else { &[] };
        [text_model, self.family.renames].concat()
    }

    /// Returns `None` for a folder of bare weights.
    pub fn read_if_present(checkpoint: &Checkpoint) -> Result<Option<Self>, LoadError> {
        checkpoint.has(CONFIG_FILE)?.then(|| Self::read(checkpoint)).transpose()
    }
}

/// Describes a drafter's layers, which are Qwen3's or else Llama's.
pub(super) fn describe_drafter(config: Config, has_head_norms: bool) -> Result<ModelSpec, ConfigError> {
    let family = if has_head_norms { qwen3::FAMILY } else { llama::FAMILY };
    (family.describe)(config)
}

/// Returns the text model's config. For a multimodal model, the outer config's weight tying and quantization take
/// precedence.
fn text_config(family: &Family, json: Value) -> Value {
    if family.multimodal_names.is_none_or(|[model_type, _]| json["model_type"] != model_type) {
        return json;
    }
    let mut text = Config(&json["text_config"]).with_defaults(serde_json::json!({}));
    if family.multimodal_ties_head {
        text["tie_word_embeddings"] = true.into();
    }
    for key in ["tie_word_embeddings", "quantization_config"].into_iter().filter(|key| !json[key].is_null()) {
        text[key] = json[key].clone();
    }
    text
}

fn family_of_config(json: &Value) -> Result<(&'static Family, Class), ConfigError> {
    // The `divisors` scaling is our representation of a GGUF tensor. transformers has no such scaling, so a
    // `config.json` may not use it.
    for key in ["rope_scaling", "rope_parameters"] {
        let rope = &json[key];
        if !rope["divisors"].is_null() {
            return Err(ConfigError::RopeType(rope.clone()));
        }
    }
    let model_type = &json["model_type"];
    let class = &json["architectures"][0];
    let names = |family: &Family| [family.names].into_iter().chain(family.multimodal_names);
    let of_type = Vec::from_iter(FAMILIES.iter().filter(|family| names(family).any(|[known, _]| model_type == known)));
    // Where several families share a multimodal model, its text model decides, and the first is the default.
    let text_type = &json["text_config"]["model_type"];
    let family = if of_type.len() > 1 && !text_type.is_null() {
        let unsupported = || ConfigError::Unsupported { key: "text_config.model_type", value: text_type.clone() };
        Some(of_type.into_iter().find(|family| text_type == family.names[0]).ok_or_else(unsupported)?)
    } else {
        of_type.first().copied()
    };
    family.and_then(|family| Some((family, family.class_of(class)?))).ok_or_else(|| {
        let supported = BTreeSet::from_iter(FAMILIES.iter().flat_map(names).map(|[_, class]| class));
        let name = if class.is_null() { model_type } else { class }.clone();
        ConfigError::UnknownArchitecture { name, supported: Vec::from_iter(supported) }
    })
}

fn family_of_gguf(architecture: GgufArchitecture) -> Result<&'static Family, ConfigError> {
    let known = || FAMILIES.iter().filter_map(|family| Some((family.gguf.as_ref()?, family)));
    for (form, family) in known() {
        if form.name == architecture.name && (form.is_for)(architecture) {
            return Ok(family);
        }
    }
    let supported: BTreeSet<_> = known().map(|(form, _)| form.name).collect();
    if supported.contains(architecture.name) {
        return Err(ConfigError::UnexpectedWindow);
    }
    Err(ConfigError::UnknownArchitecture { name: architecture.name.into(), supported: Vec::from_iter(supported) })
}

/// Reads `bytes` as a config and as a GGUF file of each family.
#[cfg(fuzzing)]
pub fn read_as_every_family(bytes: &[u8]) {
    let json: Value = serde_json::from_slice(bytes).unwrap_or_default();
    family_of_config(&json).ok();
    for family in FAMILIES {
        json.is_object().then(|| (family.describe)(Config(&json)).ok());
        family.gguf.iter().for_each(|form| crate::checkpoint::read_gguf_header(bytes, &form.tensors));
    }
}
