//! Everything that serves: HTTP, the wire formats, the actors that drive the engine, tenants and metrics.

mod actors;
mod adapters;
mod budget;
mod http;
mod page;
mod telemetry;
mod tenant;
mod updates;
mod wire;

pub use actors::{ActorOptions, Control, EngineHandle};
pub use adapters::Adapters;
pub use budget::MemoryPool;
pub use http::{BrowserGuard, HostName, Listeners, Origin, Runtime, Traffic, serve};
pub use telemetry::{Metrics, MetricsSetup};
pub use tenant::{TenantSpec, Tenants, TenantsError};
pub use updates::Updates;
#[cfg(fuzzing)]
pub use wire::parse_on_every_route;
pub use wire::{Limits, RecordedRequest, Replay, Service, messages, responses};
