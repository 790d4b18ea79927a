//! Which replicas are live, and how far each has followed the record. Callers pass in the time, and no two machines'
//! clocks are ever compared.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// A replica takes requests only for this long after it began to write its last heartbeat.
pub const LEASE: Duration = Duration::from_secs(3);
/// A call doesn't wait for a replica whose status has not changed for this long. Its lease has run out by then.
const DEAD_AFTER: Duration = Duration::from_secs(5);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);

/// What a replica tells the others.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ReplicaStatus {
    /// Its host and port, for people.
    pub name: String,
    pub heartbeats: u64,
    /// The sequence of the last record that it applied whole.
    pub applied: u64,
    /// How many requests applying that record affected.
    pub requests: usize,
    /// True if that record pauses new requests, and none is left in flight.
    pub is_drained: bool,
    /// The sequence of a record that it could not apply, and the cause. It takes no requests while this is set.
    pub failure: Option<(u64, String)>,
}

/// Each replica's latest status by its id, with the time at which we first saw that status.
#[derive(Default)]
pub struct Replicas(HashMap<String, (ReplicaStatus, Instant)>);

impl Replicas {
    /// Takes in all statuses, which were read at `now` or before.
    pub fn observe(&mut self, statuses: Vec<(String, ReplicaStatus)>, now: Instant) {
        let mut earlier = std::mem::take(&mut self.0);
        for (id, status) in statuses {
            let unchanged = earlier.remove(&id).filter(|(known, _)| *known == status);
            self.0.insert(id, unchanged.unwrap_or((status, now)));
        }
    }

    /// `read_at` is a time before the latest statuses were read.
    pub fn live(&self, read_at: Instant) -> Vec<(String, ReplicaStatus)> {
        let live = self.0.iter().filter(|(_, (_, since))| read_at.saturating_duration_since(*since) < DEAD_AFTER);
        live.map(|(id, (status, _))| (id.clone(), status.clone())).collect()
    }

    pub fn long_dead(&self, read_at: Instant) -> impl Iterator<Item = &String> {
        let is_old = move |since: &Instant| read_at.saturating_duration_since(*since) > FORGOTTEN_AFTER;
        self.0.iter().filter(move |(_, (_, since))| is_old(since)).map(|(id, _)| id)
    }
}
