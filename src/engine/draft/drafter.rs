//! What a drafter is given, and what it gives back.

use crate::backend;
use crate::engine::cache::{CachedSequence, Placement};
use crate::engine::ids::{SequenceId, TenantId};
use crate::sampling::RowSampler;

#[derive(Clone, Debug, Default)]
pub struct Draft {
    pub tokens: Vec<u32>,
    /// For each token, the drafter's guess at the chance that it is kept if those before it are. The controller
    /// corrects these by what it sees, so their order matters more than their values.
    pub confidences: Vec<f32>,
    /// Another pass would add nothing.
    pub is_closed: bool,
}

impl Draft {
    pub fn push(&mut self, token: u32, confidence: f32) {
        self.tokens.push(token);
        self.confidences.push(confidence);
    }
}

/// Nothing that a drafter learns from a sequence's tokens may help a sequence of another owner.
#[derive(Clone, Copy)]
pub struct Owner {
    pub tenant: TenantId,
    /// Of the tenant and the `cache_salt`.
    pub scope: u64,
}

/// A sequence that decides a token in this step.
pub struct DraftRequest<'a> {
    pub id: SequenceId,
    pub owner: Owner,
    /// The prompt and the reply so far. From one step to the next, it only grows.
    pub tokens: &'a [u32],
    pub generated: usize,
    /// The most tokens that may still follow.
    pub remaining: usize,
    /// The target has the keys, values and final states of the positions before this one.
    pub computed: usize,
    /// It covers `tokens` and `room`.
    pub placement: &'a Placement,
    /// As it will be when it picks the next token.
    pub sampler: &'a RowSampler,
    pub room: usize,
    /// Which of the step's allowances pays for its rows.
    pub allowance: usize,
}

impl<'a> DraftRequest<'a> {
    pub fn cached(&self) -> CachedSequence<'a> {
        let &Self { id, owner, tokens, computed, placement, .. } = self;
        CachedSequence { id, scope: owner.scope, tokens, computed, placement }
    }
}

/// One sequence's part in a drafter's pass.
pub struct DraftJob<'a> {
    pub request: &'a DraftRequest<'a>,
    /// The most rows of its backlog to run. With fewer than all, the drafter only catches up.
    pub rows: usize,
    /// Empty in a step's first pass.
    pub draft: &'a mut Draft,
}

/// `Target` is the served model: its back end runs the drafter's, and its cache can be read.
pub trait Drafter<Target>: Send {
    /// Its label in the metrics.
    fn name(&self) -> &'static str;
    /// The rows that it must run for a first token: 0 if it has no model, none if it can't serve this sequence now.
    fn backlog(&mut self, target: &mut Target, request: &DraftRequest) -> Option<usize>;
    /// One pass for all jobs together, which adds a token or a block to each draft. Returns the rows that it ran.
    fn extend(&mut self, target: &mut Target, jobs: &mut [DraftJob]) -> backend::Result<usize>;
    /// The sequence has ended, with this reply unless its step failed.
    fn forget(&mut self, id: SequenceId, reply: Option<(Owner, &[u32])>);
}
