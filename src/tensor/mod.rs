//! Plain descriptions of data that the model hands to any back end: stored weights, a step's rows, the cache's shape.

mod arithmetic;
mod batch;
mod low_rank;
mod page_format;
mod placement;
mod pointwise;
mod quant;
mod quantize;
mod reach;
mod stored;

pub use arithmetic::Arithmetic;
pub use batch::{Batch, HeadShape, KvDtype, PAGE_TOKENS, PageId, Segment, cache_slot};
pub use low_rank::{LOW_RANK_BLOCK, LowRank, LowRankPart};
pub use page_format::{
    CacheNeeds, DeltaShape, KvPlace, LOGGED_ROWS, PageFormat, PageGroups, RecurrentPlace, Spot, WINDOWED_STEP_ROWS,
};
pub use placement::{Placement, StatePlacement};
pub use pointwise::{Activation, Gating, Pointwise};
pub use quant::{Quant, QuantBlock, QuantShape};
pub use quantize::Quantization;
pub use reach::{Reach, Span};
pub use stored::{Dtype, Encoding, HeldTensor, StoredTensor};
