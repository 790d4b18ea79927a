//! What a family's file declares.

use super::gguf_form::GgufForm;
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

pub struct Family {
    /// The config's `model_type`, and the class in its `architectures`.
    pub names: [&'static str; 2],
    /// The same for a multimodal model whose text model, under `text_config`, is of this family.
    pub multimodal_names: Option<[&'static str; 2]>,
    /// In a stored tensor's name, each first text stands for the second.
    pub renames: &'static [(&'static str, &'static str)],
    pub gguf: Option<GgufForm>,
    /// Checkpoints may have an MTP head, whose layer is the model's kind with full attention.
    pub has_draft_head: bool,
    /// What the config leaves out must get the family's default in transformers.
    pub describe: fn(Config) -> Result<ModelSpec>,
}

impl Family {
    pub const fn new(model_type: &'static str, class: &'static str, describe: fn(Config) -> Result<ModelSpec>) -> Self {
        Self {
            names: [model_type, class],
            multimodal_names: None,
            renames: &[],
            gguf: None,
            has_draft_head: false,
            describe,
        }
    }

    pub const fn with_gguf(self, form: GgufForm) -> Self {
        Self { gguf: Some(form), ..self }
    }
}
