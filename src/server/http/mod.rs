//! The HTTP layer: connections, API keys, routes, and sending replies. It reaches the wire formats through the traits
//! of the `api` module.

mod body;
mod browser_guard;
mod call;
mod connection;
mod cors;
mod errors;
mod exchange;
mod judging;
mod listeners;
mod openapi;
mod reply;
mod routes;
mod runtime;
mod status;
mod stored_responses;
mod traffic;
mod training;
mod writing;
mod zstd;

pub use browser_guard::{BrowserGuard, HostName};
pub use cors::Origin;
pub use listeners::{Listeners, serve};
pub use runtime::Runtime;
pub use traffic::Traffic;
