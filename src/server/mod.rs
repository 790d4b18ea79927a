//! Everything that serves: HTTP, the wire formats, the actors that drive the engine, tenants and metrics.

mod actors;
mod budget;
mod http;
mod page;
mod telemetry;
mod tenant;
mod wire;

pub use actors::{ActorOptions, EngineHandle};
pub use budget::MemoryPool;
pub use http::{Listeners, Origin, Runtime, Traffic, serve};
pub use telemetry::{Metrics, MetricsSetup};
pub use tenant::{TenantSpec, Tenants, TenantsError};
#[cfg(fuzzing)]
pub use wire::parse_on_every_route;
pub use wire::{Limits, Service};
