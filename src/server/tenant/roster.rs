//! The current tenants, and which tenant each key belongs to.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use dashmap::DashMap;
use parking_lot::RwLock;
use subtle::{ConditionallySelectable, ConstantTimeEq};
use tokio::sync::mpsc::UnboundedSender;

use super::file::{KeyDigest, TenantSpec, digest};
use super::permit::Tenant;
use crate::budget::MemoryPool;
use crate::engine::TenantId;
use crate::server::telemetry::Metrics;

/// What a key allows.
#[derive(Clone)]
pub struct Access {
    pub tenant: Arc<Tenant>,
    pub may_train: bool,
}

#[derive(Default)]
struct Roster {
    /// A tenant keeps its account and its cache across reloads, as long as its name stays in the tenants file.
    by_name: HashMap<String, Arc<Tenant>>,
    /// Ids are never reused, so a new tenant can't see the data of a removed tenant that had the same name.
    next_id: u32,
    keys: Vec<(KeyDigest, Access)>,
    /// The tenant of every caller, on a server without keys.
    open: Option<Access>,
}

pub struct Tenants {
    /// A removed tenant is found here until its last request ends.
    by_id: DashMap<TenantId, Weak<Tenant>>,
    /// A reload swaps all the keys at once, so they are under one lock.
    roster: RwLock<Roster>,
    metrics: Arc<Metrics>,
    pub memory: Arc<MemoryPool>,
    removals: UnboundedSender<TenantId>,
    load_changes: (Sender<()>, Receiver<()>),
}

impl Tenants {
    /// `removals` receives a tenant's id once a reload has removed the tenant and its last request has ended.
    pub fn new(
        specs: Vec<TenantSpec>,
        metrics: Arc<Metrics>,
        memory: Arc<MemoryPool>,
        removals: UnboundedSender<TenantId>,
    ) -> Self {
        let load_changes = crossbeam_channel::bounded(1);
        let tenants =
            Self { by_id: DashMap::new(), roster: RwLock::default(), metrics, memory, removals, load_changes };
        tenants.replace(specs);
        tenants
    }

    /// Replaces the tenants' keys and limits. Requests that were already accepted go on, even if their key or tenant is
    /// gone.
    pub fn replace(&self, specs: Vec<TenantSpec>) {
        let roster = &mut *self.roster.write();
        let mut earlier = std::mem::take(&mut roster.by_name);
        roster.keys.clear();
        roster.open = None;
        self.by_id.retain(|_, tenant| tenant.strong_count() > 0);
        self.memory.divide_among(specs.len());
        for spec in specs {
            let tenant = earlier.remove(&spec.name).unwrap_or_else(|| self.add(&spec.name, &mut roster.next_id));
            tenant.set_policy(spec.policy);
            let access = |may_train| Access { tenant: Arc::clone(&tenant), may_train };
            roster.keys.extend(spec.keys.iter().map(|key| (*key, access(spec.training_keys.contains(key)))));
            if spec.keys.is_empty() {
                roster.open = Some(access(true));
            }
            roster.by_name.insert(spec.name, tenant);
        }
    }

    fn add(&self, name: &str, next_id: &mut u32) -> Arc<Tenant> {
        let id = TenantId(*next_id);
        *next_id += 1;
        let metrics = self.metrics.add_tenant(id, name);
        let memory = Arc::clone(&self.memory);
        let tenant =
            Arc::new(Tenant::new(id, name, metrics, memory, self.removals.clone(), self.load_changes.0.clone()));
        self.by_id.insert(id, Arc::downgrade(&tenant));
        tenant
    }

    /// Lists the tenants, with those that were removed and still have requests.
    pub fn all(&self) -> Vec<Arc<Tenant>> {
        self.by_id.iter().filter_map(|tenant| tenant.upgrade()).collect()
    }

    /// Waits until the number of sequences has changed for a tenant that has a `max_concurrent`, for `patience` at most.
    pub fn await_load_change(&self, patience: Duration) {
        self.load_changes.1.recv_timeout(patience).ok();
    }

    pub fn get(&self, id: TenantId) -> Option<Arc<Tenant>> {
        self.by_id.get(&id)?.upgrade()
    }

    /// Returns what `key` allows. The comparison takes constant time, so timing reveals neither which key matched nor
    /// how much of a key was right.
    pub fn authenticate(&self, key: Option<&[u8]>) -> Option<Access> {
        let roster = self.roster.read();
        if roster.open.is_some() {
            return roster.open.clone();
        }
        let given = digest(key?);
        let mut found = u64::MAX;
        for ((known, _), index) in roster.keys.iter().zip(0..) {
            found.conditional_assign(&index, known.ct_eq(&given));
        }
        roster.keys.get(usize::try_from(found).ok()?).map(|(_, access)| access.clone())
    }
}
