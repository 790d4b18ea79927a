//! The target model's paged KV cache and prefix cache, with each position's final hidden state, prompt logprobs and
//! routed experts.
//!
//! The cache has two halves, since the scheduler holds no tensors. [`Cache`] says which pages a sequence has: the
//! scheduler asks it how much of a prefix can be resumed, and tells it how many tokens to keep. [`CacheStore`] holds
//! what is in those pages, on the executor's thread. A [`crate::tensor::PageTable`] passes from the first to the second in each step's
//! plan.

mod capacity;
mod group;
mod manager;
mod paged;
mod pool;
mod prefix;
mod prompt_logprobs;
mod recurrent;
mod routed_experts;
mod store;
mod windowed;

pub use capacity::{Capacity, CapacityRequest};
pub use group::{BegunStep, EndedStep};
pub use manager::{Cache, Resumable};
pub use prefix::CacheScope;
pub use prompt_logprobs::CACHED_TOP_LOGPROBS;
pub use routed_experts::RoutedExpertsCache;
pub use store::{CacheStore, StoreSpec};
