//! A batch of events as vLLM encodes it in MessagePack: an array, in which each event is a map.

use bytes::Bytes;
use serde::Serialize;

use crate::engine::CacheEvent;
use crate::tensor::PAGE_TOKENS;

/// vLLM's name for the memory that a model runs from. Routers give no full credit for pages in any other.
const MEDIUM: &str = "GPU";

#[derive(Serialize)]
#[serde(tag = "type")]
enum Event {
    BlockStored {
        block_hashes: Vec<u64>,
        parent_block_hash: Option<u64>,
        token_ids: Vec<u32>,
        block_size: usize,
        lora_id: Option<u64>,
        medium: &'static str,
        lora_name: Option<String>,
    },
    BlockRemoved {
        block_hashes: Vec<u64>,
        medium: &'static str,
    },
    AllBlocksCleared,
}

impl From<CacheEvent> for Event {
    fn from(event: CacheEvent) -> Self {
        match event {
            CacheEvent::Stored { hashes, parent, tokens, adapter } => Self::BlockStored {
                block_hashes: hashes,
                parent_block_hash: parent,
                token_ids: tokens,
                block_size: PAGE_TOKENS,
                lora_id: None,
                medium: MEDIUM,
                lora_name: adapter,
            },
            CacheEvent::Removed { hashes } => Self::BlockRemoved { block_hashes: hashes, medium: MEDIUM },
            CacheEvent::Cleared => Self::AllBlocksCleared,
        }
    }
}

pub fn encode_batch(events: Vec<CacheEvent>) -> Bytes {
    let seconds = chrono::Utc::now().timestamp_micros() as f64 / 1e6;
    let data_parallel_rank = 0;
    let batch = (seconds, Vec::from_iter(events.into_iter().map(Event::from)), data_parallel_rank);
    rmp_serde::to_vec_named(&batch).expect("events have only numbers and texts").into()
}
