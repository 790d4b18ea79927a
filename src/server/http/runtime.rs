//! The parts of a server that change as it runs, and that every handler shares.

use std::sync::Arc;
use std::time::Duration;

use super::browser_guard::BrowserGuard;
use super::cors::Origin;
use super::traffic::Traffic;
use crate::server::actors::EngineHandle;
use crate::server::telemetry::Metrics;
use crate::server::tenant::Tenants;
use crate::server::updates::Updates;

pub struct Runtime {
    pub engine: EngineHandle,
    /// Without this, the training routes are off.
    pub updates: Option<Updates>,
    pub tenants: Arc<Tenants>,
    pub traffic: Traffic,
    pub metrics: Arc<Metrics>,
    /// A client has this long to send a request, and to go on reading its reply.
    pub client_timeout: Duration,
    /// Pages from these other sites may call the API.
    pub origins: Vec<Origin>,
    /// A server with keys needs none, since another site's page has no key.
    pub browser_guard: Option<BrowserGuard>,
}
