//! Finds the checkpoints that a model's name stands for.

use crate::checkpoint::{ADAPTER_CONFIG_FILE, Checkpoint, LoadError, MODULES_FILE};
use crate::model::{AdapterConfig, Architecture};
use crate::text::Tokenizer;

pub(super) struct Sources {
    pub model: Checkpoint,
    /// If the name is an adapter's, the model is the one that its config names.
    pub adapter: Option<Checkpoint>,
    /// True if `adapter` has a classifier's head.
    pub adapter_classifies: bool,
}

impl Sources {
    pub fn open(name: &str) -> Result<Self, LoadError> {
        let named = Checkpoint::open(name)?;
        if !named.is_adapter()? {
            return Ok(Self { model: named, adapter: None, adapter_classifies: false });
        }
        let AdapterConfig { base, revision, saves_score, .. } = AdapterConfig::read(&named)?;
        let base = base.ok_or_else(|| named.error(ADAPTER_CONFIG_FILE, "it has no `base_model_name_or_path`"))?;
        let base = Checkpoint::name_at_revision(&base, revision.as_deref());
        let model = base.and_then(|base| Checkpoint::open(&base));
        let model = model.map_err(|error| named.error("its base model", error))?;
        Ok(Self { model, adapter: Some(named), adapter_classifies: saves_score })
    }

    /// Returns the checkpoint to load the tokenizer from. Trainers save the tokenizer that they used beside an adapter,
    /// so that one is preferred.
    pub fn of_text(&self) -> Result<&Checkpoint, LoadError> {
        match &self.adapter {
            Some(adapter) if Tokenizer::file_in(adapter)?.is_some() => Ok(adapter),
            _ => Ok(&self.model),
        }
    }

    /// Returns the checkpoint to read sentence-transformers' modules from. That library saves them beside an adapter.
    pub fn of_modules(&self) -> Result<&Checkpoint, LoadError> {
        match &self.adapter {
            Some(adapter) if adapter.has(MODULES_FILE)? => Ok(adapter),
            _ => Ok(&self.model),
        }
    }

    /// Returns the checkpoint to read the image processor from. Trainers save theirs beside an adapter.
    pub fn of_image_processor(&self) -> Result<&Checkpoint, LoadError> {
        match &self.adapter {
            Some(adapter) if Architecture::has_image_processor(adapter)? => Ok(adapter),
            _ => Ok(&self.model),
        }
    }

    /// Returns the checkpoint to load the chat template from. An adapter may have its own template without a tokenizer.
    pub fn of_template(&self) -> Result<&Checkpoint, LoadError> {
        match &self.adapter {
            Some(adapter) if adapter.has("chat_template.jinja")? => Ok(adapter),
            _ => self.of_text(),
        }
    }
}
