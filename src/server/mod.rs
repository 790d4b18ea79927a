//! Everything that knows HTTP, actors, keys or Prometheus.

mod actors;
mod http;
mod page;
mod telemetry;
mod tenant;
mod updates;

pub use actors::EngineHandle;
pub use http::{BrowserGuard, HostName, Listeners, Origin, Runtime, Traffic, serve};
pub use telemetry::{Metrics, MetricsSetup};
pub use tenant::{TenantSpec, Tenants, TenantsError};
pub use updates::Updates;
