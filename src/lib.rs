//! An LLM inference server for people who depend on token probabilities.
//!
//! The product is the `verirow` command and its HTTP API; see the README. For clients, [`rollout`] decodes and checks
//! the logprobs of the token-in, token-out route.

mod backend;
mod checkpoint;
mod cli;
mod compare;
mod engine;
#[cfg(fuzzing)]
pub mod fuzzing;
mod grammar;
mod model;
mod progress;
pub mod rollout;
mod sampling;
mod server;
mod tensor;
mod text;
mod tool_calls;
#[cfg(test)]
#[allow(dead_code)]
#[path = "../tests/server/support/waiting.rs"]
mod waiting;

#[doc(hidden)]
pub use cli::run;
