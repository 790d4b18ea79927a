//! Carries out a trainer's calls, on this server alone or on every replica that follows the same folder.

mod fleet;
mod follower;
mod loader;
mod membership;
mod record;
mod replicas;
mod shared_folder;

use std::sync::Arc;
use std::time::Duration;

use fleet::Fleet;
pub use loader::Loader;
use loader::LoaderThread;

use crate::api::training::{AdapterUpdateRequest, WeightUpdateRequest};
use crate::checkpoint::LoadError;
use crate::engine::{Command, UpdateError};
use crate::server::actors::EngineControls;

#[derive(Debug, thiserror::Error)]
pub enum TrainingError {
    #[error(transparent)]
    Update(#[from] UpdateError),
    #[error("no adapter of that name is loaded")]
    NoSuchAdapter,
    #[error("the update record under --updates-from can't be used: {0}")]
    Record(#[from] std::io::Error),
    /// The call was recorded, and each entry names a replica and says why it hasn't applied the call.
    #[error("these replicas have not applied it: {}", .0.join("; "))]
    Behind(Vec<String>),
}

impl From<LoadError> for TrainingError {
    fn from(error: LoadError) -> Self {
        Self::Update(error.into())
    }
}

type Result<T> = std::result::Result<T, TrainingError>;

/// Each method that returns a number counts the requests that the call affected, on all replicas.
pub struct Updates {
    engine: EngineControls,
    loader: LoaderThread,
    fleet: Option<Arc<Fleet>>,
}

impl Updates {
    pub fn alone(loader: Loader) -> Self {
        Self { engine: loader.engine.clone(), loader: LoaderThread::new(loader), fleet: None }
    }

    /// Joins the replicas that follow the loader's folder, and returns once this one has their state. `port` is part of
    /// its name, and `patience` is how long a replica may take to apply a call.
    pub async fn following(loader: Loader, port: u16, patience: Duration) -> Result<Self> {
        let engine = loader.engine.clone();
        let fleet = Fleet::new(&loader, port, patience)?;
        let loader = LoaderThread::new(loader);
        fleet.join(&loader).await?;
        Ok(Self { engine, loader, fleet: Some(fleet) })
    }

    /// Tells the other replicas not to wait for this one. Call it once this one takes no more requests.
    pub fn leave(&self) {
        if let Some(fleet) = &self.fleet {
            fleet.leave();
        }
    }

    /// Returns false if this replica may have older weights than the others, and so must take no request.
    pub fn is_following(&self) -> bool {
        self.fleet.as_ref().is_none_or(|fleet| fleet.fault().is_none())
    }

    pub async fn run(&self, command: Command) -> Result<usize> {
        match &self.fleet {
            Some(fleet) => fleet.run(command).await,
            None => Ok(self.engine.send(command).await.map_err(|_| UpdateError::Stopped)?.requests),
        }
    }

    pub async fn weights(&self, request: WeightUpdateRequest) -> Result<usize> {
        match &self.fleet {
            Some(fleet) => fleet.weights(&self.loader, request).await,
            None => {
                let update = move |loader: &mut Loader| {
                    let checkpoint = loader.open_weights(&request.folder)?;
                    let loaded = loader.load_weights(&checkpoint, request.label)?;
                    Ok(loader.serve_weights(loaded, request.aborts)?)
                };
                self.loader.run(update).await
            }
        }
    }

    pub async fn adapter(&self, request: AdapterUpdateRequest) -> Result<()> {
        match &self.fleet {
            Some(fleet) => fleet.adapter(&self.loader, request).await,
            None => {
                let load = move |loader: &mut Loader| {
                    let checkpoint = loader.open(&request.folder)?;
                    let adapter = loader.load_adapter(&request, &checkpoint)?;
                    loader.serve_adapter(adapter);
                    Ok(())
                };
                self.loader.run(load).await
            }
        }
    }

    pub async fn unload(&self, name: String) -> Result<()> {
        match &self.fleet {
            Some(fleet) => fleet.unload(name).await,
            None => {
                self.loader
                    .run(move |loader| loader.unload(&name).then_some(()).ok_or(TrainingError::NoSuchAdapter))
                    .await
            }
        }
    }
}
