//! The target model's paged KV cache and prefix cache, with each position's final hidden state, prompt logprobs and
//! routed experts.
//!
//! The cache has two halves, since the scheduler holds no tensors. [`Cache`] tracks which pages each sequence has: the
//! scheduler asks it for prefix cache hits, and tells it how many tokens to keep. [`CacheStore`] holds the contents of
//! those pages, on the executor's thread. Each step's plan carries a [`crate::tensor::PageTable`] for each sequence
//! from the first half to the second.

mod capacity;
mod encoder;
mod events;
mod group;
mod manager;
mod paged;
mod pool;
mod prefix;
mod prompt_logprobs;
mod recurrent;
mod retention;
mod routed_experts;
mod store;
#[cfg(test)]
mod tests;
mod windowed;

pub use capacity::{Capacity, CapacityRequest};
pub use encoder::{EncoderCache, EncoderEntry};
pub use events::{Announcement, CacheEvent};
pub use group::{BegunStep, EndedStep, PageCopy};
pub use manager::{Cache, Resumable};
pub use prefix::CacheScope;
pub use prompt_logprobs::CACHED_TOP_LOGPROBS;
pub use routed_experts::RoutedExpertsCache;
pub use store::{CacheStore, StoreSpec};
