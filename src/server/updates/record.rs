//! The update record: the state that every replica must have, and the latest calls that act only once.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::engine::Pause;

pub const VERSION: u32 = 1;
/// A call waits for every live replica, so only one that was taken for dead can fall this many actions behind.
const KEPT_ACTIONS: usize = 32;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    /// It rises with each call. The first record takes it from the clock, so that it also rises if a record is deleted
    /// while replicas run. It is zero if there is no record.
    pub sequence: u64,
    /// The weights of the latest update. Before the first, each replica serves its own `--model`.
    pub weights: Option<Files>,
    pub label: Option<String>,
    /// The sequence of the latest update or new label that aborts the requests in flight.
    pub aborting_update: u64,
    pub adapters: BTreeMap<String, RecordedAdapter>,
    /// Counts the loads of adapters, for their labels.
    pub adapter_loads: u64,
    /// The adapters of `--lora-modules` that have been unloaded.
    pub unloaded: BTreeSet<String>,
    #[serde(with = "pause")]
    pub pause: Option<Pause>,
    /// Each action has the sequence of its call.
    pub actions: VecDeque<(u64, Action)>,
}

/// A copy of a trainer's folder, which outlasts the original.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Files {
    /// The copy's name in the shared folder.
    pub copy: String,
    /// The folder as the trainer named it.
    pub source: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RecordedAdapter {
    pub files: Files,
    pub label: String,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Abort { ids: Vec<String> },
    ResetCache { restarts: bool },
}

impl Default for Record {
    fn default() -> Self {
        Self {
            version: VERSION,
            sequence: 0,
            weights: None,
            label: None,
            aborting_update: 0,
            adapters: BTreeMap::new(),
            adapter_loads: 0,
            unloaded: BTreeSet::new(),
            pause: None,
            actions: VecDeque::new(),
        }
    }
}

impl Record {
    pub fn relabel(&mut self, label: String, aborts: bool) {
        self.label = Some(label);
        if aborts {
            self.aborting_update = self.sequence;
        }
    }

    pub fn add_action(&mut self, action: Action) {
        self.actions.push_back((self.sequence, action));
        if self.actions.len() > KEPT_ACTIONS {
            self.actions.pop_front();
        }
    }

    /// Returns the names of the copies that the record needs.
    pub fn copies(&self) -> BTreeSet<String> {
        let of_adapters = self.adapters.values().map(|adapter| &adapter.files);
        self.weights.iter().chain(of_adapters).map(|files| files.copy.clone()).collect()
    }
}

/// Spells a pause here, so that renaming the engine's variants can't change the stored format.
mod pause {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Pause;

    const NAMES: [(Option<Pause>, &str); 3] =
        [(None, "none"), (Some(Pause::All), "all"), (Some(Pause::NewRequests), "new_requests")];

    pub fn serialize<S: Serializer>(pause: &Option<Pause>, serializer: S) -> Result<S::Ok, S::Error> {
        NAMES.iter().find(|(known, _)| known == pause).map(|(_, name)| name).serialize(serializer)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Option<Pause>, D::Error> {
        let name = String::deserialize(deserializer)?;
        let found = NAMES.iter().find(|(_, known)| *known == name);
        found.map(|&(pause, _)| pause).ok_or_else(|| D::Error::custom(format!("{name:?} is no kind of pause")))
    }
}
