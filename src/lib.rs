//! An LLM inference server for people who depend on token probabilities.
//!
//! The product is the `verirow` command and its HTTP API; see the README. Each module imports only from those that
//! are listed after it here: `cli`, `api`, `engine`, `draft`, `scheduler`, `telemetry`, `model`, `text`, `checkpoint`,
//! `backend`, `sampling`, `kernels`, `tensor`.

mod api;
mod backend;
mod checkpoint;
mod cli;
mod draft;
mod engine;
mod kernels;
mod model;
mod sampling;
mod scheduler;
mod telemetry;
mod tensor;
mod text;

#[doc(hidden)]
pub use cli::run;
