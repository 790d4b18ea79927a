//! The current tenants, and which tenant each key belongs to.

use std::collections::HashMap;
use std::sync::Arc;

use dashmap::DashMap;
use parking_lot::RwLock;
use subtle::{ConditionallySelectable, ConstantTimeEq};

use super::file::{KeyDigest, TenantSpec, digest};
use super::ticket::Tenant;
use crate::engine::TenantId;
use crate::server::budget::MemoryPool;
use crate::server::telemetry::Metrics;

/// What a key allows.
#[derive(Clone)]
pub struct Access {
    pub tenant: Arc<Tenant>,
    pub may_train: bool,
}

#[derive(Default)]
struct Roster {
    /// A tenant's name keeps its id across reloads, and with the id its account and its cache.
    ids: HashMap<String, TenantId>,
    keys: Vec<(KeyDigest, Access)>,
    /// The tenant of every caller, on a server without keys.
    open: Option<Access>,
}

pub struct Tenants {
    /// Holds every tenant since start-up.
    by_id: DashMap<TenantId, Arc<Tenant>>,
    /// A reload swaps all the keys at once, so they are under one lock.
    roster: RwLock<Roster>,
    metrics: Arc<Metrics>,
    pub memory: Arc<MemoryPool>,
}

impl Tenants {
    pub fn new(specs: Vec<TenantSpec>, metrics: Arc<Metrics>, memory: Arc<MemoryPool>) -> Self {
        let tenants = Self { by_id: DashMap::new(), roster: RwLock::default(), metrics, memory };
        tenants.replace(specs);
        tenants
    }

    /// Replaces the tenants' keys and limits. Requests that were already accepted go on, even if their key or tenant is
    /// gone.
    pub fn replace(&self, specs: Vec<TenantSpec>) {
        let Roster { ids, keys, open } = &mut *self.roster.write();
        (*keys, *open) = (Vec::new(), None);
        self.memory.divide_among(specs.len());
        for spec in specs {
            let next_id = TenantId(ids.len() as u32);
            let (id, name) = (*ids.entry(spec.name.clone()).or_insert(next_id), &spec.name);
            let create = || Arc::new(Tenant::new(id, name, self.metrics.tenant(name), Arc::clone(&self.memory)));
            let tenant = self.by_id.entry(id).or_insert_with(create);
            tenant.set_policy(spec.policy);
            let access = |may_train| Access { tenant: Arc::clone(&tenant), may_train };
            keys.extend(spec.keys.iter().map(|key| (*key, access(spec.training_keys.contains(key)))));
            if spec.keys.is_empty() {
                *open = Some(access(true));
            }
        }
    }

    pub fn get(&self, id: TenantId) -> Arc<Tenant> {
        Arc::clone(&self.by_id.get(&id).expect("ids come from here, and no tenant is ever removed"))
    }

    /// Returns what `key` allows. The time taken doesn't depend on which key matches, or on how much of
    /// one.
    pub fn authenticate(&self, key: Option<&[u8]>) -> Option<Access> {
        let roster = self.roster.read();
        if roster.open.is_some() {
            return roster.open.clone();
        }
        let (given, mut found) = (digest(key?), u64::MAX);
        for ((known, _), index) in roster.keys.iter().zip(0..) {
            found.conditional_assign(&index, known.ct_eq(&given));
        }
        roster.keys.get(usize::try_from(found).ok()?).map(|(_, access)| access.clone())
    }
}
