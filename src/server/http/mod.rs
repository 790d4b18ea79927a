//! The HTTP plumbing: connections, keys, routes, and sending replies. It knows the wire formats only by their traits.

mod browser_guard;
mod call;
mod connection;
mod cors;
mod errors;
mod exchange;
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

pub use browser_guard::{BrowserGuard, HostName};
pub use cors::Origin;
pub use listeners::{Listeners, serve};
pub use runtime::Runtime;
pub use traffic::Traffic;
