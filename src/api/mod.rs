//! The HTTP routes. Wire formats are translated here into the engine's one request type and from its one event type.

mod body;
mod call;
mod chat;
mod completions;
mod connection;
mod error;
mod exchange;
mod fields;
#[cfg(fuzzing)]
pub mod fuzzing;
mod generate;
mod logprob_options;
mod messages;
mod options;
mod reply;
mod routes;
mod server;
mod service;
mod status;
mod token_view;
mod tokenize;
mod traffic;
mod usage;

pub use server::{Listeners, serve};
pub use service::{Limits, Runtime, Service};
pub use traffic::Traffic;
