//! Loads new weights and adapters for a running engine. It may work on any thread, while steps go on.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::command::WeightUpdate;
use crate::checkpoint::{Checkpoint, LoadError, PathError};
use crate::engine::adapter::Adapter;
use crate::engine::adapter_registry::Adapters;
use crate::engine::info::ModelInfo;
use crate::engine::load::WeightLoader;
use crate::engine::step::EngineDead;

#[derive(Debug, thiserror::Error)]
pub enum UpdateError {
    #[error(transparent)]
    Path(#[from] PathError),
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error("another adapter has this name; set `load_inplace` to replace it")]
    NameTaken,
    #[error("the server has as many adapters as --max-loras allows; unload one")]
    TooManyAdapters,
    #[error("the model was not loaded to take updates")]
    TakesNoUpdates,
    #[error("the loader or the engine stopped")]
    Stopped,
}

impl From<EngineDead> for UpdateError {
    fn from(_: EngineDead) -> Self {
        Self::Stopped
    }
}

/// Loads weights and adapters. If one of its methods fails, the engine is unchanged.
pub struct Updater {
    loader: Box<dyn WeightLoader>,
    info: Arc<ModelInfo>,
    /// The fingerprint of the first weights that came from a folder of each name.
    folder_names: HashMap<String, String>,
}

impl Updater {
    pub(in crate::engine) fn new(loader: Box<dyn WeightLoader>, info: Arc<ModelInfo>) -> Self {
        Self { loader, info, folder_names: HashMap::new() }
    }

    /// Loads and checks weights, which [`Command::UpdateWeights`](super::Command::UpdateWeights) then serves. Without a
    /// `label`, the version is named after its folder.
    pub fn load_weights(
        &mut self,
        checkpoint: &Checkpoint,
        label: Option<String>,
    ) -> Result<WeightUpdate, UpdateError> {
        let weights = self.loader.weights(checkpoint)?;
        let label = label.unwrap_or_else(|| {
            self.label_for(checkpoint.name(), weights.image_fingerprint.as_ref().unwrap_or(&weights.fingerprint))
        });
        Ok(WeightUpdate { label, weights: Some(weights) })
    }

    /// A trainer may write every step to the same folder. Later weights from it get a suffix, so that no two sets of
    /// weights share a label that we chose.
    fn label_for(&mut self, folder: &str, fingerprint: &str) -> String {
        let name = Path::new(folder).file_name().map_or(folder.into(), |name| name.to_string_lossy());
        let first = self.folder_names.entry(name.to_string()).or_insert_with(|| fingerprint.to_owned());
        if first == fingerprint {
            name.into_owned()
        } else {
            format!("{name}@{}", &fingerprint[fingerprint.len() - 8..])
        }
    }

    pub fn adapters(&self) -> &Adapters {
        &self.info.adapters
    }

    /// Loads and checks an adapter, which requests can name once it is inserted into [`Self::adapters`].
    pub fn load_adapter(
        &mut self,
        name: &str,
        checkpoint: &Checkpoint,
        may_replace: bool,
    ) -> Result<Adapter, UpdateError> {
        let adapters = &self.info.adapters;
        let room = adapters.room_for(name).ok_or(UpdateError::TooManyAdapters)?;
        let adapter = self.loader.adapter(name, checkpoint, room)?;
        // A retried call finds the same adapter already loaded under the name, which is not a conflict.
        if !may_replace && adapters.get(name).is_some_and(|old| old.adapter.digest != adapter.digest) {
            return Err(UpdateError::NameTaken);
        }
        tracing::info!(name, mib = adapter.bytes >> 20, "loaded an adapter");
        Ok(adapter)
    }
}
