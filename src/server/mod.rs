//! The server: HTTP, the actors that drive the engine, API keys and Prometheus metrics.

mod actors;
mod http;
mod kv_events;
mod page;
pub mod shared_state;
mod telemetry;
mod tenant;
mod updates;

pub use actors::EngineHandle;
pub use http::{BrowserGuard, HostName, Listeners, Origin, Runtime, Traffic, serve};
pub use kv_events::{EventPublisher, KvEventsConfig};
pub use telemetry::{Metrics, MetricsSetup};
pub use tenant::{TenantSpec, Tenants, TenantsError};
pub use updates::{Loader, Updates};
