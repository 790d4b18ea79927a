//! Loads a trainer's weights and adapters on a thread of their own, one at a time, while the engine runs.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{Mutex, oneshot};

use super::actors::EngineControls;
use super::telemetry::Metrics;
use crate::api::training::{AdapterUpdateRequest, WeightUpdateRequest};
use crate::checkpoint::{Checkpoint, UpdateRoot};
use crate::engine::{Command, UpdateError, Updater};
use crate::host;

struct Loading {
    root: UpdateRoot,
    updater: Updater,
    engine: EngineControls,
    metrics: Arc<Metrics>,
}

pub struct Updates(Arc<Mutex<Loading>>);

impl Updates {
    pub fn new(root: UpdateRoot, updater: Updater, engine: EngineControls, metrics: Arc<Metrics>) -> Self {
        Self(Arc::new(Mutex::new(Loading { root, updater, engine, metrics })))
    }

    /// Returns how many requests were in flight when the weights changed.
    pub async fn weights(&self, request: WeightUpdateRequest) -> Result<usize, UpdateError> {
        self.run_alone(move |loading| {
            let start = Instant::now();
            let result = loading.weights(request);
            loading.metrics.training.updated(result.is_ok(), start.elapsed());
            result.inspect_err(|cause| tracing::warn!("an update failed, and the old weights stay: {cause}"))
        })
        .await
    }

    pub async fn adapter(&self, request: AdapterUpdateRequest) -> Result<(), UpdateError> {
        let AdapterUpdateRequest { name, folder, label, may_replace } = request;
        self.run_alone(move |loading| {
            let checkpoint = Checkpoint::open_within(&loading.root, &folder)?;
            loading.updater.load_adapter(&name, &checkpoint, label, may_replace)?;
            loading.metrics.training.adapters.set(loading.updater.adapter_count() as f64);
            Ok(())
        })
        .await
    }

    /// Runs `work` on a thread of low priority. Once begun, it runs to its end whether or not its caller waits.
    async fn run_alone<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Loading) -> Result<T, UpdateError> + Send + 'static,
    ) -> Result<T, UpdateError> {
        let mut loading = Arc::clone(&self.0).lock_owned().await;
        let (sender, result) = oneshot::channel();
        let run = move || {
            host::lower_thread_priority();
            sender.send(work(&mut loading)).ok();
        };
        std::thread::Builder::new().name("loader".to_owned()).spawn(run).map_err(|_| UpdateError::Stopped)?;
        result.await.map_err(|_| UpdateError::Stopped)?
    }
}

impl Loading {
    fn weights(
        &mut self,
        WeightUpdateRequest { folder, label, aborts }: WeightUpdateRequest,
    ) -> Result<usize, UpdateError> {
        let update = self.updater.load_weights(&Checkpoint::open_within(&self.root, &folder)?, label)?;
        let done = self.engine.send(Command::UpdateWeights { update, aborts });
        let outcome = done.blocking_recv().map_err(|_| UpdateError::Stopped)?;
        let version = self.engine.status().version;
        tracing::info!(version = version.label, fingerprint = version.fingerprint, "updated the weights");
        Ok(outcome.requests)
    }
}
