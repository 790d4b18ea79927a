//! Records the calls that this replica takes, waits for the others to apply them, and follows the calls of the others.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::sleep;

use super::follower::{Follower, Preloaded};
use super::loader::{Loader, LoaderThread};
use super::membership::Membership;
use super::record::{Action, Record, RecordedAdapter};
use super::replicas::{ReplicaStatus, Replicas};
use super::shared_folder::SharedFolder;
use super::{Result, TrainingError};
use crate::api::training::{AdapterUpdateRequest, WeightUpdateRequest};
use crate::engine::{Command, Pause, UpdateError};
use crate::server::telemetry::Metrics;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(50);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A record that could not be applied is tried again after this long, in case memory or the folder was only short.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

pub struct Fleet {
    id: String,
    folder: SharedFolder,
    patience: Duration,
    /// The adapters of `--lora-modules`, which are in no record.
    first_adapters: HashSet<String>,
    /// Only the loader's thread locks this.
    follower: Mutex<Follower>,
    membership: Mutex<Membership>,
    replicas: Mutex<Replicas>,
    has_left: AtomicBool,
    metrics: Arc<Metrics>,
}

/// These methods follow the record.
impl Fleet {
    pub fn new(loader: &Loader, port: u16, patience: Duration) -> Result<Arc<Self>> {
        let folder = SharedFolder::within(&loader.root);
        let name = format!("{}:{port}", sysinfo::System::host_name().unwrap_or_default());
        let fleet = Self {
            id: format!("{:032x}", rand::random::<u128>()),
            follower: Mutex::new(Follower::new(folder.clone())),
            folder,
            patience,
            first_adapters: loader.updater.adapters().list().iter().map(|listed| listed.adapter.name.clone()).collect(),
            membership: Mutex::new(Membership::new(name)),
            replicas: Mutex::default(),
            has_left: AtomicBool::new(false),
            metrics: Arc::clone(&loader.metrics),
        };
        fleet.beat().inspect_err(|_| fleet.leave())?;
        Ok(Arc::new(fleet))
    }

    /// Starts the heartbeat, applies the record, and goes on following it.
    pub async fn join(self: &Arc<Self>, loader: &LoaderThread) -> Result<()> {
        let fleet = Arc::clone(self);
        std::thread::Builder::new().name("heartbeat".to_owned()).spawn(move || fleet.keep_beating())?;
        self.catch_up(loader).await.inspect_err(|_| self.leave())?;
        actix::spawn(Arc::clone(self).keep_following(loader.clone()));
        Ok(())
    }

    pub fn leave(&self) {
        self.has_left.store(true, Ordering::Relaxed);
        self.folder.remove_status(&self.id);
    }

    pub fn fault(&self) -> Option<String> {
        self.membership.lock().fault(Instant::now(), self.patience)
    }

    fn beat(&self) -> io::Result<()> {
        let began = Instant::now();
        let status = self.membership.lock().next_status();
        self.folder.write_status(&self.id, &status)?;
        let sequence = self.folder.read_record()?.sequence;
        self.membership.lock().renew(began, Instant::now(), sequence);
        Ok(())
    }

    fn keep_beating(&self) {
        /// Only a waiting call needs fresh statuses. We look now and then, to know in advance who is dead.
        const BEATS_PER_LOOK: usize = 10;
        let mut last_fault = self.fault();
        for beat in (0..BEATS_PER_LOOK).cycle().take_while(|_| !self.has_left.load(Ordering::Relaxed)) {
            if let Err(error) = self.beat() {
                self.membership.lock().fail_to_renew(error.to_string());
            }
            if beat == 0
                && let Ok(live) = self.live_replicas()
            {
                self.metrics.training.replicas.set(live.len() as f64);
            }
            let fault = self.fault();
            if let Some(cause) = fault.as_ref().filter(|_| fault != last_fault) {
                tracing::warn!("this replica takes no requests for now: {cause}");
            }
            self.metrics.training.is_behind.set(u8::from(fault.is_some()));
            last_fault = fault;
            std::thread::sleep(HEARTBEAT_INTERVAL);
        }
        self.folder.remove_status(&self.id);
    }

    async fn keep_following(self: Arc<Self>, loader: LoaderThread) {
        let mut last_try = Instant::now();
        while !self.has_left.load(Ordering::Relaxed) {
            sleep(POLL_INTERVAL).await;
            let is_due = {
                let membership = self.membership.lock();
                membership.is_behind() && (!membership.has_failed_latest() || last_try.elapsed() > RETRY_INTERVAL)
            };
            if is_due {
                self.catch_up(&loader).await.ok();
                last_try = Instant::now();
            }
        }
    }

    async fn catch_up(self: &Arc<Self>, loader: &LoaderThread) -> Result<()> {
        let fleet = Arc::clone(self);
        loader.run(move |loader| fleet.apply(loader, fleet.folder.read_record()?, Preloaded::Nothing)).await
    }

    fn apply(&self, loader: &mut Loader, record: Record, preloaded: Preloaded) -> Result<()> {
        let mut follower = self.follower.lock();
        if follower.sequence() == record.sequence {
            return Ok(());
        }
        let error = match follower.apply(loader, &record, preloaded) {
            Ok(applied) => {
                self.membership.lock().note_applied(record.sequence, applied);
                return Ok(());
            }
            Err(error) => error,
        };
        drop(follower);
        // A later call may have deleted the copy that we were reading.
        if let Some(later) = self.folder.read_record().ok().filter(|later| later.sequence != record.sequence) {
            return self.apply(loader, later, Preloaded::Nothing);
        }
        self.membership.lock().note_failure(record.sequence, error.to_string());
        // The requests in flight would go on with the old weights.
        loader.command(Command::Abort(Vec::new()))?;
        Err(error)
    }

    fn live_replicas(&self) -> io::Result<Vec<(String, ReplicaStatus)>> {
        let mut replicas = self.replicas.lock();
        let read_at = Instant::now();
        replicas.observe(self.folder.read_statuses()?, Instant::now());
        for id in replicas.long_dead(read_at) {
            self.folder.remove_status(id);
        }
        Ok(replicas.live(read_at))
    }
}

/// These methods take a trainer's calls.
impl Fleet {
    pub async fn run(self: &Arc<Self>, command: Command) -> Result<usize> {
        if matches!(command, Command::AwaitIdle) {
            return self.await_drained().await;
        }
        let change = move |record: &mut Record| {
            match command {
                Command::Pause(pause) => record.pause = Some(pause),
                Command::Resume => record.pause = None,
                Command::Abort(ids) => record.add_action(Action::Abort { ids }),
                Command::ResetCache { restarts } => record.add_action(Action::ResetCache { restarts }),
                Command::UpdateWeights { update, aborts } => record.relabel(update.label, aborts),
                Command::Drain | Command::AwaitIdle | Command::ForgetTenant(_) => {
                    unreachable!("it is no trainer's call")
                }
            }
            Ok(())
        };
        self.call(self.on_disk(|fleet| Ok(fleet.folder.change_record(change)?.sequence))).await
    }

    /// The weights are loaded here before they are recorded, so that a bad folder changes nothing on any replica.
    pub async fn weights(self: &Arc<Self>, loader: &LoaderThread, request: WeightUpdateRequest) -> Result<usize> {
        let fleet = Arc::clone(self);
        let load = move |loader: &mut Loader| {
            let checkpoint = loader.open_weights(&request.folder)?;
            let loaded = loader.load_weights(&checkpoint, request.label)?;
            let copy = fleet.folder.copy(&checkpoint)?;
            let record = fleet.folder.change_record(|record| {
                record.weights = Some(copy.files.clone());
                record.relabel(loaded.update.label.clone(), request.aborts);
                Ok(())
            })?;
            copy.keep();
            Ok(fleet.apply_own_call(loader, record, Preloaded::Weights(loaded)))
        };
        self.call(loader.run(load)).await
    }

    pub async fn adapter(self: &Arc<Self>, loader: &LoaderThread, request: AdapterUpdateRequest) -> Result<()> {
        let fleet = Arc::clone(self);
        let load = move |loader: &mut Loader| {
            let checkpoint = loader.open(&request.folder)?;
            let adapter = loader.load_adapter(&request, &checkpoint)?;
            let copy = fleet.folder.copy(&checkpoint)?;
            let record = fleet.folder.change_record(|record| {
                record.adapter_loads += 1;
                let label = adapter.label_as_load(record.adapter_loads);
                record.adapters.insert(request.name, RecordedAdapter { files: copy.files.clone(), label });
                Ok(())
            })?;
            copy.keep();
            Ok(fleet.apply_own_call(loader, record, Preloaded::Adapter(adapter)))
        };
        self.call(loader.run(load)).await.map(drop)
    }

    pub async fn unload(self: &Arc<Self>, name: String) -> Result<()> {
        let is_first = self.first_adapters.contains(&name);
        let change = move |record: &mut Record| {
            let was_recorded = record.adapters.remove(&name).is_some();
            let was_first = is_first && record.unloaded.insert(name);
            if was_recorded || was_first { Ok(()) } else { Err(TrainingError::NoSuchAdapter) }
        };
        self.call(self.on_disk(|fleet| Ok(fleet.folder.change_record(change)?.sequence))).await.map(drop)
    }

    /// Returns the record's sequence. A failure shows in this replica's status, like that of any other.
    fn apply_own_call(&self, loader: &mut Loader, record: Record, preloaded: Preloaded) -> u64 {
        let sequence = record.sequence;
        self.apply(loader, record, preloaded).ok();
        sequence
    }

    async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let fleet = Arc::clone(self);
        tokio::task::spawn_blocking(move || work(&fleet)).await.map_err(|_| UpdateError::Stopped)?
    }

    async fn read_live(self: &Arc<Self>) -> Result<Vec<(String, ReplicaStatus)>> {
        self.on_disk(|fleet| Ok(fleet.live_replicas()?)).await
    }

    /// Runs `record`, which returns the sequence of a call, and waits until each live replica has applied the call or
    /// has failed to. One that had already failed takes no requests, so it can't make every later call fail too.
    async fn call(self: &Arc<Self>, record: impl Future<Output = Result<u64>>) -> Result<usize> {
        let before = self.read_live().await?.into_iter();
        let already_failed = HashSet::<String>::from_iter(before.filter_map(|(id, status)| status.failure.map(|_| id)));
        let sequence = record.await?;
        let deadline = Instant::now() + self.patience;
        loop {
            let mut requests = 0;
            let mut behind = Vec::new();
            let mut is_settled = true;
            for (id, status) in self.read_live().await? {
                match status.failure {
                    _ if status.applied >= sequence => requests += status.requests,
                    Some((failed, _)) if failed >= sequence && already_failed.contains(&id) => {}
                    Some((failed, cause)) if failed >= sequence => behind.push(format!("{} ({cause})", status.name)),
                    _ => {
                        is_settled = false;
                        behind.push(format!("{} (it took longer than --follow-timeout)", status.name));
                    }
                }
            }
            if is_settled || Instant::now() > deadline {
                return if behind.is_empty() { Ok(requests) } else { Err(TrainingError::Behind(behind)) };
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Waits until no replica has a request in flight, or until the pause ends. Returns how many replicas have one.
    async fn await_drained(self: &Arc<Self>) -> Result<usize> {
        loop {
            let live = self.read_live().await?;
            let busy = live.iter().filter(|(_, status)| !status.is_drained && status.failure.is_none()).count();
            let pause = self.on_disk(|fleet| Ok(fleet.folder.read_record()?.pause)).await?;
            if busy == 0 || pause != Some(Pause::NewRequests) {
                return Ok(busy);
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
