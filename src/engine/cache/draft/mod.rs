//! The places in which a draft model's keys and values can be.

mod borrowed;
mod mirrored;
mod states;
mod tapped;

pub use borrowed::BorrowedPages;
pub use mirrored::MirroredPages;
pub use states::DraftStates;
pub use tapped::TappedPages;

use crate::engine::ids::SequenceId;
use crate::tensor::Placement;

/// A running sequence, as the store sees it.
#[derive(Clone, Copy)]
pub struct CachedSequence<'a> {
    pub id: SequenceId,
    /// Identifies the sequence's tenant and cache salt; see [`super::CacheScope::short_key`].
    pub scope: u64,
    /// The prompt and the reply so far. From one step to the next, this list only grows.
    pub tokens: &'a [u32],
    /// The target has the keys, values and final states of the positions before this one.
    pub computed: usize,
    /// The placement has room for `tokens` and for the draft tokens that the scheduler allowed.
    pub placement: &'a Placement,
}
