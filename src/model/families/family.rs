//! What a family's file declares.

use super::gguf_form::GgufForm;
use super::vision_settings::VisionSettings;
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;
use crate::model::vision::VisionSpec;

pub struct Family {
    /// The config's `model_type`, and the class in its `architectures`.
    pub names: [&'static str; 2],
    /// The same two names for a multimodal model whose `text_config` describes a model of this family.
    pub multimodal_names: Option<[&'static str; 2]>,
    /// If this is true, that multimodal model ties its head by default, whatever its `text_config` says.
    pub multimodal_ties_head: bool,
    /// If this is true, published checkpoints may have no chat template but that of their processor.
    pub has_processor_template: bool,
    /// Replacements for stored tensor names, as `(stored, ours)` pairs of substrings.
    pub renames: &'static [(&'static str, &'static str)],
    pub gguf: Option<GgufForm>,
    /// If this is true, checkpoints may have an MTP head, which is one of the model's layers with full attention.
    pub has_draft_head: bool,
    /// The `pad_token_id` that transformers gives a config without that key. A classifier skips it as it pools.
    pub default_pad_id: Option<u32>,
    /// Turns a config into a spec. Missing keys must get the defaults that transformers gives this family.
    pub describe: fn(Config) -> Result<ModelSpec>,
    /// Describes the multimodal model's vision tower and image processor.
    pub describe_vision: Option<fn(&VisionSettings) -> Result<VisionSpec>>,
}

impl Family {
    pub const fn new(model_type: &'static str, class: &'static str, describe: fn(Config) -> Result<ModelSpec>) -> Self {
        Self {
            names: [model_type, class],
            multimodal_names: None,
            multimodal_ties_head: false,
            has_processor_template: false,
            renames: &[],
            gguf: None,
            has_draft_head: false,
            default_pad_id: None,
            describe,
            describe_vision: None,
        }
    }

    pub const fn with_default_pad_id(self, id: u32) -> Self {
        Self { default_pad_id: Some(id), ..self }
    }

    pub const fn with_gguf(self, form: GgufForm) -> Self {
        Self { gguf: Some(form), ..self }
    }
}
