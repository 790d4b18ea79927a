//! `--shared-state`: a Valkey or Redis that holds the tenants' limits and stored responses for all replicas.

mod limits;
mod responses;
mod store;

use std::sync::Arc;

pub use store::StoreAddress;

use super::telemetry::Metrics;
use super::tenant::Tenants;
use crate::api::ResponseStore;

/// Starts to share the tenants' limits, and returns the store for their responses. `wake_scheduler` is called whenever
/// a tenant may run more sequences.
pub fn start(
    address: StoreAddress,
    tenants: &Arc<Tenants>,
    metrics: &Metrics,
    wake_scheduler: impl Fn() + Send + 'static,
) -> std::io::Result<ResponseStore> {
    let store = Arc::new(store::Store::new(address, metrics.server.shared_state_down.clone()));
    limits::start(Arc::clone(&store), Arc::clone(tenants), wake_scheduler)?;
    Ok(ResponseStore::Shared(Arc::new(responses::Responses { store, tenants: Arc::clone(tenants) })))
}
