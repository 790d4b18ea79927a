//! Guesses at a sequence's next tokens. A guess can only change the speed: the sampler keeps it only if it is the
//! token that would have been chosen anyway.

mod lookup;
mod sizing;

pub use lookup::LookupDrafter;
pub use sizing::DraftSizing;

use crate::scheduler::SequenceId;

#[derive(Default)]
pub struct Draft {
    pub tokens: Vec<u32>,
    /// The drafter's estimate that a token is kept, given that those before it were.
    pub keep_rate: f32,
}

pub struct DraftRequest<'a> {
    pub id: SequenceId,
    /// The prompt and the reply so far. From one request to the next, it only grows.
    pub tokens: &'a [u32],
    pub room: usize,
    /// Empty on the way in.
    pub draft: &'a mut Draft,
}

pub trait Drafter: Send {
    /// Its label in the metrics.
    fn name(&self) -> &'static str;
    /// Drafts for all of a step's sequences at once, so that a drafter with a model can batch them.
    fn propose(&mut self, requests: &mut [DraftRequest]);
    fn forget(&mut self, id: SequenceId);
}
