//! The CPU back end's kernels. Each is written once over [`simd::Simd`], and sums in an order that depends on neither
//! the instruction set, the thread count nor the other rows of the batch.
#![allow(unsafe_code)]
// Indexed loops over fixed-size accumulator arrays unroll into registers; iterator chains may not.
#![allow(clippy::needless_range_loop)]

mod attention;
mod delta_rule;
#[cfg(test)]
mod fast_tests;
mod halves;
mod low_rank;
#[cfg(test)]
mod low_rank_tests;
mod matmul;
mod memory;
mod norm;
mod page_store;
mod pointwise;
mod pool;
#[cfg(test)]
mod quant_tests;
mod recurrence;
mod rotation;
mod row_stats;
mod self_check;
mod simd;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod weight_only_tests;

pub use attention::{AttentionParams, AttentionScratch, attend};
pub use low_rank::{PackedUpdate, UpdatedRows, project_down};
pub use matmul::{Epilogue, MatmulScratch, PackedMatrix, Packer, RowGroup, matmul, matmul_groups, matmul_updated};
pub use memory::Arena;
pub use norm::{center, rms_norm};
pub use page_store::PageStore;
pub use pointwise::map;
pub use pool::Pool;
pub use recurrence::{DeltaWeights, RecurrenceScratch, gated_delta_rule};
pub use rotation::Rotation;
pub use row_stats::{
    Peaks, Ranked, count_at_least, exp_sum, exp_total, ids_at_least, peaks, top_k, weighted_exponents,
};
pub use self_check::agrees_with_portable;
pub use simd::{InstructionSet, Isa};
