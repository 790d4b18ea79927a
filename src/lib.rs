//! An LLM inference server for people who depend on token probabilities.
//!
//! The product is the `verirow` command and its HTTP API; see the README. For clients, [`rollout`] decodes and checks
//! the logprobs of the token-in, token-out route.

mod api;
mod backend;
mod checkpoint;
mod cli;
mod compare;
mod draft;
mod engine;
#[cfg(fuzzing)]
pub mod fuzzing;
mod grammar;
mod kernels;
mod model;
mod progress;
pub mod rollout;
mod sampling;
mod scheduler;
mod telemetry;
mod tenant;
mod tensor;
mod text;
mod tools;

#[doc(hidden)]
pub use cli::run;
