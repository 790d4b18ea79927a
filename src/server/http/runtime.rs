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
    /// If this is `None`, the training routes are disabled.
    pub updates: Option<Updates>,
    pub tenants: Arc<Tenants>,
    pub traffic: Traffic,
    pub metrics: Arc<Metrics>,
    /// How long a client may take to send a request, or go without reading its reply.
    pub client_timeout: Duration,
    /// Pages from these other sites may call the API.
    pub origins: Vec<Origin>,
    /// This is `None` on a server with API keys, because a page from another site has no key to send.
    pub browser_guard: Option<BrowserGuard>,
}
