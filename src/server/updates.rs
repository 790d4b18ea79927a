//! Takes new weights and adapters from a trainer's folders, one at a time, while the engine runs.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{Mutex, oneshot};

use super::actors::{Control, EngineControls};
use super::adapters::Adapters;
use super::telemetry::Metrics;
use crate::checkpoint::{Checkpoint, LoadError, PathError, UpdateRoot};
use crate::engine::WeightLoader;
use crate::host;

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
    #[error("the loader or the engine stopped")]
    Stopped,
}

pub struct WeightUpdate {
    pub folder: String,
    /// Without a label, the version is named after the folder.
    pub label: Option<String>,
    /// The requests in flight end when the weights change, and don't go on with the new ones.
    pub aborts: bool,
}

pub struct AdapterUpdate {
    pub name: String,
    pub folder: String,
    pub label: Option<String>,
    pub may_replace: bool,
}

struct Loading {
    root: UpdateRoot,
    loader: Box<dyn WeightLoader>,
    /// The fingerprint of the first weights that came from a folder of each name.
    folder_names: HashMap<String, String>,
    engine: EngineControls,
    adapters: Arc<Adapters>,
    metrics: Arc<Metrics>,
}

pub struct Updates(Arc<Mutex<Loading>>);

impl Updates {
    pub fn new(
        root: UpdateRoot,
        loader: Box<dyn WeightLoader>,
        engine: EngineControls,
        adapters: Arc<Adapters>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self(Arc::new(Mutex::new(Loading { root, loader, folder_names: HashMap::new(), engine, adapters, metrics })))
    }

    /// Returns how many requests were in flight when the weights changed.
    pub async fn weights(&self, update: WeightUpdate) -> Result<usize, UpdateError> {
        self.in_turn(move |loading| {
            let (start, result) = (Instant::now(), loading.weights(update));
            loading.metrics.training.updated(result.is_ok(), start.elapsed());
            result.inspect_err(|cause| tracing::warn!("an update failed, and the old weights stay: {cause}"))
        })
        .await
    }

    pub async fn adapter(&self, update: AdapterUpdate) -> Result<(), UpdateError> {
        self.in_turn(move |loading| loading.adapter(update)).await
    }

    /// Runs `work` on a thread that gives way to the model. Once begun, it ends whether or not its caller waits.
    async fn in_turn<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Loading) -> Result<T, UpdateError> + Send + 'static,
    ) -> Result<T, UpdateError> {
        let (mut loading, (sender, result)) = (Arc::clone(&self.0).lock_owned().await, oneshot::channel());
        let run = move || {
            host::lower_thread_priority();
            sender.send(work(&mut loading)).ok();
        };
        std::thread::Builder::new().name("loader".to_owned()).spawn(run).map_err(|_| UpdateError::Stopped)?;
        result.await.map_err(|_| UpdateError::Stopped)?
    }
}

impl Loading {
    fn weights(&mut self, WeightUpdate { folder, label, aborts }: WeightUpdate) -> Result<usize, UpdateError> {
        let weights = self.loader.weights(&Checkpoint::open_within(&self.root, &folder)?)?;
        let (label, fingerprint) =
            (label.unwrap_or_else(|| self.label_for(&folder, &weights.fingerprint)), weights.fingerprint.clone());
        let adopt = Control::Adopt { label: label.clone(), weights: Some(weights), aborts };
        let outcome = self.engine.send(adopt).blocking_recv().map_err(|_| UpdateError::Stopped)?;
        tracing::info!(version = label, fingerprint, "updated the weights");
        Ok(outcome.requests)
    }

    /// A trainer may write every step to one folder, and no two sets of weights may get one label from us.
    fn label_for(&mut self, folder: &str, fingerprint: &str) -> String {
        let name = Path::new(folder).file_name().map_or(folder.into(), |name| name.to_string_lossy());
        let first = self.folder_names.entry(name.to_string()).or_insert_with(|| fingerprint.to_owned());
        if first == fingerprint {
            name.into_owned()
        } else {
            format!("{name}@{}", &fingerprint[fingerprint.len() - 8..])
        }
    }

    fn adapter(
        &mut self,
        AdapterUpdate { name, folder, label, may_replace }: AdapterUpdate,
    ) -> Result<(), UpdateError> {
        let checkpoint = Checkpoint::open_within(&self.root, &folder)?;
        let room = self.adapters.room_for(&name).ok_or(UpdateError::TooManyAdapters)?;
        let mut adapter = self.loader.adapter(&name, &checkpoint, room)?;
        adapter.label = label;
        // A call that is repeated finds its own adapter there.
        if !may_replace && self.adapters.get(&name).is_some_and(|old| old.adapter.digest != adapter.digest) {
            return Err(UpdateError::NameTaken);
        }
        tracing::info!(name, mib = adapter.bytes >> 20, "loaded an adapter");
        self.adapters.insert(adapter);
        self.metrics.training.adapters.set(self.adapters.list().len() as f64);
        Ok(())
    }
}
