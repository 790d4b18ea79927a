//! Plain descriptions of data that the model hands to any back end: stored weights, a step's rows, the cache's shape.

mod batch;
mod stored;

pub use batch::{Batch, HeadShape, KvShape, PAGE_TOKENS, PageId, cache_slot};
pub use stored::{Dtype, StoredTensor};
