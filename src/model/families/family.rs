//! What a family's file declares.

use crate::checkpoint::{GgufArchitecture, GgufTensors};
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

pub struct Family {
    /// The config's `model_type`.
    pub model_type: &'static str,
    /// The class in the config's `architectures`.
    pub class: &'static str,
    pub gguf_architecture: GgufArchitecture<'static>,
    pub gguf_tensors: GgufTensors,
    /// What the config leaves out must get the family's default in transformers.
    pub describe: fn(Config) -> Result<ModelSpec>,
}
