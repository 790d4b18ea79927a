//! Plain descriptions of data that the model hands to any back end: stored weights, a step's rows, the cache's shape.

mod arithmetic;
mod attention_mask;
mod batch;
mod low_rank;
mod page_format;
mod page_table;
mod pointwise;
mod quant;
mod quantize;
mod recurrent_plan;
mod rope_layout;
mod stored;
mod weight_only;

pub use arithmetic::Arithmetic;
pub use attention_mask::{AttentionMask, Span};
pub use batch::{Batch, Coordinates, HeadShape, KvDtype, PAGE_TOKENS, PageId, Segment, cache_slot};
pub use low_rank::{LOW_RANK_BLOCK, LowRank, LowRankPart};
pub use page_format::{
    CacheNeeds, DeltaShape, KvPlace, LOGGED_ROWS, PageFormat, PageGroups, PageOffset, RecurrentPlace,
};
pub use page_table::{PageTable, StateSlots};
pub use pointwise::{Activation, Gating, Pointwise};
pub use quant::{Quant, QuantBlock, QuantShape};
pub use quantize::Quantization;
pub use recurrent_plan::{CachedInput, InputSource, RecurrentPlan, StatePages};
pub use rope_layout::RopeLayout;
pub use stored::{Dtype, Encoding, HeldTensor, StoredTensor, WeightOnlyMatrix};
pub use weight_only::{Code, ScaleType, WeightOnly, WeightOnlyRow, is_fp8_nan};
