//! Owns all that outlives a step: pages, prefix hashes, final states, remembered scores and routes, and a draft model's context.
//!
//! The cache has two halves, since the scheduler holds no tensors. [`Cache`] says which pages a sequence has: the
//! scheduler asks it how much of a prefix can be resumed, and tells it how many tokens to keep. [`CacheStore`] holds
//! what is in those pages, on the executor's thread. A [`crate::tensor::Placement`] passes from the first to the second in each step's
//! plan.

mod capacity;
mod draft;
mod group;
mod manager;
mod paged;
mod pool;
mod prefix;
mod recurrent;
mod routes;
mod scores;
mod store;
mod windowed;

pub use capacity::{Capacity, CapacityRequest};
pub use draft::CachedSequence;
pub use group::{BegunStep, EndedStep};
pub use manager::{Cache, Resumable};
pub use prefix::CacheScope;
pub use routes::RememberedRoutes;
pub use scores::REMEMBERED_TOP;
pub use store::{CacheStore, DraftContextSpec, StoreSpec};
