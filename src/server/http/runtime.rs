//! The parts of a server that change as it runs, and that every handler shares.

use std::sync::Arc;
use std::time::Duration;

use super::browser_guard::BrowserGuard;
use super::cors::Origin;
use super::traffic::Traffic;
use crate::api::{ApiError, ErrorKind};
use crate::server::actors::EngineHandle;
use crate::server::telemetry::Metrics;
use crate::server::tenant::Tenants;
use crate::server::updates::Updates;

pub struct Runtime {
    pub engine: EngineHandle,
    /// If this is `None`, the training routes are disabled.
    pub updates: Option<Updates>,
    /// Where the KV cache events are published, if they are.
    pub event_sources: Option<serde_json::Value>,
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

impl Runtime {
    /// Fails if this replica may have older weights than the others.
    pub fn check_following(&self) -> Result<(), ApiError> {
        if self.updates.as_ref().is_none_or(Updates::is_following) {
            return Ok(());
        }
        // The cause may have a trainer's paths, so it is only in the log and in the trainer's own error.
        let message = "This replica may have older weights than the others, so it takes no requests. Its log says why.";
        Err(ApiError::new(ErrorKind::Unavailable, message).with_code("replica_behind").with_retry(1))
    }
}
