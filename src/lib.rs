//! An LLM inference server for people who depend on token probabilities.
//!
//! The product is the `verirow` command and its HTTP API; see the README. For clients, [`rollout`] decodes and checks
//! the logprobs of the token-in, token-out route.

mod api;
mod audit;
mod backend;
mod batch;
mod batch_lines;
mod budget;
mod chat;
mod checkpoint;
mod cli;
mod compare;
#[cfg(test)]
mod deadline;
mod engine;
#[cfg(fuzzing)]
pub mod fuzzing;
mod grammar;
mod host;
mod images;
#[doc(hidden)]
pub mod library;
mod lines;
mod log_queue;
mod model;
mod npy;
mod offline;
mod progress;
pub mod rollout;
mod sampling;
mod server;
mod streamed;
mod tensor;
mod text;
mod tls;

#[doc(hidden)]
pub use cli::{run, run_with};
// The engine is a library for this crate's own entry points. It is no part of the documented API.
#[doc(hidden)]
pub use engine::{Engine, EngineBuilder};
