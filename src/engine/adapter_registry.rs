//! The adapters that requests can name, and the limits on them.

use std::sync::{Arc, Weak};

use parking_lot::RwLock;

use super::adapter::Adapter;
use super::load::AdapterLimits;

#[derive(Clone)]
pub struct ListedAdapter {
    pub adapter: Arc<Adapter>,
    /// The time at which it was loaded, in Unix seconds.
    pub created: i64,
}

#[derive(Default)]
struct Lists {
    named: Vec<ListedAdapter>,
    /// Every adapter that may still take memory. An unloaded or replaced adapter does so until its last request ends.
    loaded: Vec<Weak<Adapter>>,
    /// Counts the loads since start-up.
    loads: u64,
}

pub struct Adapters {
    /// It is `None` for an engine that can have no adapters.
    pub limits: Option<AdapterLimits>,
    lists: RwLock<Lists>,
}

impl Adapters {
    pub fn new(limits: Option<AdapterLimits>, first: Vec<Adapter>) -> Self {
        let adapters = Self { limits, lists: RwLock::default() };
        for adapter in first {
            adapters.insert(adapter);
        }
        adapters
    }

    pub fn get(&self, name: &str) -> Option<ListedAdapter> {
        self.lists.read().named.iter().find(|listed| listed.adapter.name == name).cloned()
    }

    /// Lists the adapters from the oldest to the newest.
    pub fn list(&self) -> Vec<ListedAdapter> {
        self.lists.read().named.clone()
    }

    /// Returns the limits that remain for an adapter called `name`, or `None` if no more adapters are allowed.
    pub fn room_for(&self, name: &str) -> Option<AdapterLimits> {
        let limits = self.limits?;
        let Lists { named, loaded, .. } = &*self.lists.read();
        let taken: usize = loaded.iter().filter_map(Weak::upgrade).map(|adapter| adapter.bytes).sum();
        let others = named.iter().filter(|listed| listed.adapter.name != name).count();
        (others < limits.count).then(|| AdapterLimits { bytes: limits.bytes.saturating_sub(taken), ..limits })
    }

    /// Adds an adapter, in place of any other of its name.
    pub fn insert(&self, mut adapter: Adapter) {
        let Lists { named, loaded, loads } = &mut *self.lists.write();
        *loads += 1;
        adapter.label = Some(adapter.label_as_load(*loads));
        let adapter = Arc::new(adapter);
        named.retain(|listed| listed.adapter.name != adapter.name);
        loaded.retain(|adapter| adapter.strong_count() > 0);
        loaded.push(Arc::downgrade(&adapter));
        named.push(ListedAdapter { adapter, created: chrono::Utc::now().timestamp() });
    }

    /// Returns false if there is no such adapter.
    pub fn remove(&self, name: &str) -> bool {
        self.lists.write().named.extract_if(.., |listed| listed.adapter.name == name).next().is_some()
    }
}
