//! A family maps a checkpoint's config and tensor names to blocks. Each is one file, which says how it differs from Llama.

mod decoder;
mod family;
mod llama;
mod mistral;
mod olmo2;
mod qwen2;
mod qwen3;
mod smollm3;

use std::collections::BTreeSet;

use family::Family;
use serde_json::Value;

use super::config::{Config, ConfigError};
use super::spec::ModelSpec;
use crate::checkpoint::{Checkpoint, GgufArchitecture, LoadError, UnusedWeights, Weights};

const FAMILIES: &[Family] =
    &[llama::FAMILY, mistral::FAMILY, olmo2::FAMILY, qwen2::FAMILY, qwen3::FAMILY, smollm3::FAMILY];

const CONFIG_FILE: &str = "config.json";

/// What a checkpoint's config says that its model is.
pub struct Architecture {
    pub spec: ModelSpec,
    family: &'static Family,
}

impl Architecture {
    /// It reads no weights, so a model that can't be served is refused before they are downloaded.
    pub fn read(checkpoint: &Checkpoint) -> Result<Self, LoadError> {
        let refusal = |cause| checkpoint.error(CONFIG_FILE, cause);
        // An unknown architecture's metadata may have no translation, so its family is looked for first.
        let gguf_family = checkpoint.gguf_architecture().map(family_of_gguf).transpose().map_err(refusal)?;
        let json: Value = checkpoint.json(CONFIG_FILE)?.ok_or_else(|| checkpoint.missing(CONFIG_FILE))?;
        let family = gguf_family.map_or_else(|| family_of_config(&json), Ok).map_err(refusal)?;
        Ok(Self { spec: (family.describe)(Config(&json)).map_err(refusal)?, family })
    }

    pub fn open_weights<'a>(
        &self,
        checkpoint: &'a Checkpoint,
        unused: UnusedWeights,
    ) -> Result<Weights<'a>, LoadError> {
        Weights::open(checkpoint, &self.family.gguf_tensors, unused)
    }
}

fn family_of_config(json: &Value) -> Result<&'static Family, ConfigError> {
    // transformers has no such scaling. It stands for a tensor of GGUF files.
    if let Some(rope) =
        ["rope_scaling", "rope_parameters"].map(|key| &json[key]).into_iter().find(|rope| !rope["divisors"].is_null())
    {
        return Err(ConfigError::RopeType(rope.clone()));
    }
    let (model_type, class) = (&json["model_type"], &json["architectures"][0]);
    let fits = |family: &&Family| model_type == family.model_type && (class.is_null() || class == family.class);
    FAMILIES.iter().find(fits).ok_or_else(|| ConfigError::UnknownArchitecture {
        name: if class.is_null() { model_type } else { class }.clone(),
        supported: FAMILIES.iter().map(|family| family.class).collect(),
    })
}

fn family_of_gguf(architecture: GgufArchitecture) -> Result<&'static Family, ConfigError> {
    FAMILIES.iter().find(|family| family.gguf_architecture == architecture).ok_or_else(|| {
        let supported: BTreeSet<_> = FAMILIES.iter().map(|family| family.gguf_architecture.name).collect();
        if supported.contains(architecture.name) {
            ConfigError::UnexpectedWindow
        } else {
            ConfigError::UnknownArchitecture { name: architecture.name.into(), supported: Vec::from_iter(supported) }
        }
    })
}

/// Reads `bytes` as a config and as a GGUF file of each family.
#[cfg(fuzzing)]
pub fn read_as_every_family(bytes: &[u8]) {
    let json: Value = serde_json::from_slice(bytes).unwrap_or_default();
    family_of_config(&json).ok();
    for family in FAMILIES {
        (family.describe)(Config(&json)).ok();
        crate::checkpoint::read_gguf_header(bytes, &family.gguf_tensors);
    }
}
