//! The HTTP routes. Wire formats are translated here into the engine's one request type and from its one event type.

mod body;
mod call;
mod chat;
mod completions;
mod connection;
mod cors;
mod error;
mod exchange;
mod fields;
#[cfg(fuzzing)]
pub mod fuzzing;
mod generate;
mod logprob_options;
mod messages;
mod openapi;
mod options;
mod page;
mod reply;
mod request_types;
mod routes;
mod server;
mod service;
mod status;
mod structured;
mod token_view;
mod tokenize;
mod tools;
mod traffic;
mod usage;

pub use cors::Origins;
pub use server::{Listeners, serve};
pub use service::{Limits, Runtime, Service};
pub use traffic::Traffic;
