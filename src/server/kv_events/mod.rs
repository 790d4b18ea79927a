//! `--kv-events-config`: publishes the changes of the prefix cache in vLLM's format, over ZeroMQ.

mod config;
mod publisher;
mod wire;

pub use config::KvEventsConfig;
pub use publisher::EventPublisher;
