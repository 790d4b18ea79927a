//! The CPU back end's kernels. Each is written once over [`simd::Simd`], and sums in an order that depends on neither
//! the instruction set, the thread count nor the other rows of the batch.
#![allow(unsafe_code)]
// Indexed loops over fixed-size accumulator arrays unroll into registers; iterator chains may not.
#![allow(clippy::needless_range_loop)]

mod attention;
mod kv_store;
mod matmul;
mod memory;
mod norm;
mod pool;
#[cfg(test)]
mod quant_tests;
mod row_stats;
mod self_check;
mod simd;
mod state_store;
#[cfg(test)]
mod tests;

pub use attention::{AttentionScratch, attend};
pub use kv_store::{KvStore, Rotation};
pub use matmul::{Epilogue, MatmulScratch, PackedMatrix, Packer, matmul};
pub use memory::Arena;
pub use norm::rms_norm;
pub use pool::Pool;
pub use row_stats::{Ranked, count_at_least, exp_sum, ids_at_least, peak, top_k};
pub use self_check::agrees_with_portable;
pub use simd::{InstructionSet, Isa};
pub use state_store::StateStore;
