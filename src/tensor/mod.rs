//! Plain descriptions of data that the model hands to any back end: stored weights, a step's rows, the cache's shape.

mod batch;
mod quant;
mod quantize;
mod stored;

pub use batch::{Batch, HeadShape, KvDtype, KvShape, PAGE_TOKENS, PageId, cache_slot};
pub use quant::{Quant, QuantBlock, QuantShape};
pub use quantize::Quantization;
pub use stored::{Dtype, Encoding, StoredTensor};
