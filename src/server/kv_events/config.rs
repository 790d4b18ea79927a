//! The JSON of `--kv-events-config`, with vLLM's names and defaults.

use std::num::NonZeroUsize;
use std::str::FromStr;

use serde::Deserialize;

/// The ZeroMQ library queues this many messages for each subscriber, and can't be told another number.
const HIGH_WATER_MARK: usize = 100_000;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Publisher {
    Zmq,
    Null,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KvEventsConfig {
    enable_kv_cache_events: bool,
    publisher: Option<Publisher>,
    pub(super) endpoint: String,
    pub(super) replay_endpoint: Option<String>,
    pub(super) topic: String,
    pub(super) buffer_steps: usize,
    hwm: usize,
    pub(super) max_queue_size: NonZeroUsize,
}

impl Default for KvEventsConfig {
    fn default() -> Self {
        Self {
            enable_kv_cache_events: false,
            publisher: None,
            endpoint: "tcp://*:5557".to_owned(),
            replay_endpoint: None,
            topic: String::new(),
            buffer_steps: 10_000,
            hwm: HIGH_WATER_MARK,
            max_queue_size: NonZeroUsize::new(100_000).expect("it is not zero"),
        }
    }
}

impl FromStr for KvEventsConfig {
    type Err = String;

    fn from_str(json: &str) -> Result<Self, String> {
        let config: Self = serde_json::from_str(json).map_err(|error| error.to_string())?;
        if config.hwm != HIGH_WATER_MARK {
            return Err(format!("`hwm` can only be {HIGH_WATER_MARK}"));
        }
        if config.max_queue_size.get() > u32::MAX as usize {
            return Err(format!("`max_queue_size` must be at most {}", u32::MAX));
        }
        Ok(config)
    }
}

impl KvEventsConfig {
    pub fn is_on(&self) -> bool {
        self.enable_kv_cache_events && self.publisher != Some(Publisher::Null)
    }

    /// Returns true if the publisher listens at its endpoint. As in vLLM, it connects to any other.
    pub(super) fn binds(&self) -> bool {
        self.endpoint.contains('*') || self.endpoint.contains("::") || self.endpoint.starts_with("ipc://")
    }
}
