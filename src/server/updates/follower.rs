//! Brings this replica from the record that it last applied to a newer one.

use tokio::sync::oneshot;

use super::Result;
use super::loader::{LoadedWeights, Loader};
use super::record::{Action, Files, Record};
use super::shared_folder::SharedFolder;
use crate::api::training::AdapterUpdateRequest;
use crate::checkpoint::{Checkpoint, LoadError};
use crate::engine::{Adapter, Command, CommandOutcome, Pause, WeightUpdate};

/// What the replica that took a call has already loaded for it.
pub enum Preloaded {
    Nothing,
    Weights(LoadedWeights),
    Adapter(Adapter),
}

pub struct Applied {
    /// How many requests the new calls affected.
    pub requests: usize,
    /// If the record pauses new requests, this answers once none is left in flight.
    pub draining: Option<oneshot::Receiver<CommandOutcome>>,
}

pub struct Follower {
    folder: SharedFolder,
    /// The parts of the record that this replica has. Its sequence is that of the last record that was applied whole.
    own: Record,
}

impl Follower {
    pub fn new(folder: SharedFolder) -> Self {
        Self { folder, own: Record::default() }
    }

    pub fn sequence(&self) -> u64 {
        self.own.sequence
    }

    /// If this fails, a later call takes up the parts that are left.
    pub fn apply(&mut self, loader: &mut Loader, record: &Record, preloaded: Preloaded) -> Result<Applied> {
        let (weights, adapter) = match preloaded {
            Preloaded::Nothing => (None, None),
            Preloaded::Weights(weights) => (Some(weights), None),
            Preloaded::Adapter(adapter) => (None, Some(adapter)),
        };
        if let Some(pause) = record.pause {
            loader.command(Command::Pause(pause))?;
        }
        let mut requests = self.apply_weights(loader, record, weights)?;
        self.apply_adapters(loader, record, adapter)?;
        for (_, action) in record.actions.iter().filter(|(sequence, _)| *sequence > self.own.sequence) {
            requests += loader.command(match action.clone() {
                Action::Abort { ids } => Command::Abort(ids),
                Action::ResetCache { restarts } => Command::ResetCache { restarts },
            })?;
        }
        // A pause ends last, so that the requests that it held get the new weights.
        if record.pause.is_none() {
            loader.command(Command::Resume)?;
        }
        self.own.sequence = record.sequence;
        let draining = (record.pause == Some(Pause::NewRequests)).then(|| loader.engine.send(Command::AwaitIdle));
        Ok(Applied { requests, draining })
    }

    fn open(&self, loader: &Loader, files: &Files) -> Result<Checkpoint> {
        let folder = self.folder.copy_path(&files.copy)?;
        Ok(loader.open(&folder.to_string_lossy())?.named(&files.source))
    }

    fn apply_weights(
        &mut self,
        loader: &mut Loader,
        record: &Record,
        preloaded: Option<LoadedWeights>,
    ) -> Result<usize> {
        let aborts = record.aborting_update > self.own.aborting_update;
        let label = record.label.clone().unwrap_or_else(|| loader.engine.status().version.label.clone());
        let requests = if record.weights != self.own.weights {
            let Some(files) = &record.weights else {
                let cause = "the record has lost the update that this replica serves; send an update, or restart it";
                return Err(LoadError::new(cause).into());
            };
            let mut loaded = match preloaded {
                Some(loaded) => loaded,
                // Without a label, the updater learns the folder's name, which its own later labels must not repeat.
                None => loader.load_weights(&self.open(loader, files)?, None)?,
            };
            loaded.update.label = label;
            loader.serve_weights(loaded, aborts)?
        } else if record.label != self.own.label || aborts {
            loader.command(Command::UpdateWeights { update: WeightUpdate { label, weights: None }, aborts })?
        } else {
            0
        };
        self.own.weights = record.weights.clone();
        self.own.label = record.label.clone();
        self.own.aborting_update = record.aborting_update;
        Ok(requests)
    }

    fn apply_adapters(&mut self, loader: &mut Loader, record: &Record, mut preloaded: Option<Adapter>) -> Result<()> {
        let unloaded = self.own.adapters.keys().chain(&record.unloaded);
        for name in unloaded.filter(|name| !record.adapters.contains_key(*name)) {
            loader.unload(name);
        }
        self.own.adapters.retain(|name, _| record.adapters.contains_key(name));
        for (name, recorded) in &record.adapters {
            if self.own.adapters.get(name) == Some(recorded) {
                continue;
            }
            let mut adapter = match preloaded.take_if(|adapter| adapter.name == *name) {
                Some(adapter) => adapter,
                None => {
                    let folder = recorded.files.source.clone();
                    let request = AdapterUpdateRequest { name: name.clone(), folder, label: None, may_replace: true };
                    loader.load_adapter(&request, &self.open(loader, &recorded.files)?)?
                }
            };
            adapter.label = Some(recorded.label.clone());
            loader.serve_adapter(adapter);
            self.own.adapters.insert(name.clone(), recorded.clone());
        }
        Ok(())
    }
}
