//! Loads a trainer's weights and adapters on a thread of their own, one at a time, while the engine runs.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{Mutex, oneshot};

use crate::api::training::AdapterUpdateRequest;
use crate::checkpoint::{Checkpoint, UpdateRoot};
use crate::engine::{Adapter, Command, UpdateError, Updater, WeightUpdate};
use crate::host;
use crate::server::actors::EngineControls;
use crate::server::telemetry::Metrics;

pub struct Loader {
    pub root: UpdateRoot,
    pub updater: Updater,
    pub engine: EngineControls,
    pub metrics: Arc<Metrics>,
}

/// Weights that are ready to be served.
pub(super) struct LoadedWeights {
    pub update: WeightUpdate,
    began: Instant,
}

/// These methods block, so they must run within [`LoaderThread`].
impl Loader {
    pub(super) fn open(&self, folder: &str) -> Result<Checkpoint, UpdateError> {
        Ok(Checkpoint::open_within(&self.root, folder)?)
    }

    /// Like [`Self::open`], but a failure counts as a failed weight update.
    pub(super) fn open_weights(&self, folder: &str) -> Result<Checkpoint, UpdateError> {
        let began = Instant::now();
        self.open(folder).inspect_err(|cause| self.note_failed_update(cause, began))
    }

    fn note_failed_update(&self, cause: &UpdateError, began: Instant) {
        self.metrics.training.updated(false, began.elapsed());
        tracing::warn!("an update failed, and the old weights stay: {cause}");
    }

    pub(super) fn load_weights(
        &mut self,
        checkpoint: &Checkpoint,
        label: Option<String>,
    ) -> Result<LoadedWeights, UpdateError> {
        let began = Instant::now();
        let update =
            self.updater.load_weights(checkpoint, label).inspect_err(|cause| self.note_failed_update(cause, began))?;
        Ok(LoadedWeights { update, began })
    }

    /// Returns how many requests were in flight when the weights changed.
    pub(super) fn serve_weights(&self, loaded: LoadedWeights, aborts: bool) -> Result<usize, UpdateError> {
        let requests = self.command(Command::UpdateWeights { update: loaded.update, aborts })?;
        self.metrics.training.updated(true, loaded.began.elapsed());
        let version = self.engine.status().version;
        tracing::info!(version = version.label, fingerprint = version.fingerprint, "updated the weights");
        Ok(requests)
    }

    /// Returns how many requests the command affected.
    pub(super) fn command(&self, command: Command) -> Result<usize, UpdateError> {
        let outcome = self.engine.send(command).blocking_recv().map_err(|_| UpdateError::Stopped)?;
        Ok(outcome.requests)
    }

    pub(super) fn load_adapter(
        &mut self,
        request: &AdapterUpdateRequest,
        checkpoint: &Checkpoint,
    ) -> Result<Adapter, UpdateError> {
        let mut adapter = self.updater.load_adapter(&request.name, checkpoint, request.may_replace)?;
        adapter.label = request.label.clone();
        Ok(adapter)
    }

    pub(super) fn serve_adapter(&self, adapter: Adapter) {
        self.updater.adapters().insert(adapter);
        self.count_adapters();
    }

    /// Returns false if there is no such adapter.
    pub(super) fn unload(&self, name: &str) -> bool {
        let was_loaded = self.updater.adapters().remove(name);
        self.count_adapters();
        was_loaded
    }

    fn count_adapters(&self) {
        self.metrics.training.adapters.set(self.updater.adapters().list().len() as f64);
    }
}

#[derive(Clone)]
pub(super) struct LoaderThread(Arc<Mutex<Loader>>);

impl LoaderThread {
    pub fn new(loader: Loader) -> Self {
        Self(Arc::new(Mutex::new(loader)))
    }

    /// Runs `work` on a thread of low priority. Once begun, it runs to its end whether or not its caller waits.
    pub async fn run<T: Send + 'static, E: From<UpdateError> + Send + 'static>(
        &self,
        work: impl FnOnce(&mut Loader) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E> {
        let mut loader = Arc::clone(&self.0).lock_owned().await;
        let (sender, result) = oneshot::channel();
        let run = move || {
            host::lower_thread_priority();
            sender.send(work(&mut loader)).ok();
        };
        std::thread::Builder::new().name("loader".to_owned()).spawn(run).map_err(|_| UpdateError::Stopped)?;
        result.await.map_err(|_| UpdateError::Stopped)?
    }
}
