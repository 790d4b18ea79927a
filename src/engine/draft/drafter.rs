//! The [`Drafter`] trait, with its inputs and outputs.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::prediction::Prediction;
use crate::backend::{self, Backend};
use crate::engine::adapter::Adapter;
use crate::engine::ids::{SequenceId, TenantId};
use crate::engine::runner::ModelRunner;
use crate::model::Tap;
use crate::sampling::RowSampler;
use crate::tensor::{Batch, PageId, PageTable};

/// A draft ends once the probability that all its tokens are accepted falls to this value.
const HOPELESS: f32 = 0.005;

#[derive(Clone, Debug, Default)]
pub struct Draft {
    pub tokens: Vec<u32>,
    /// For each token, the drafter's estimate of the probability that it is accepted if those before it are. The
    /// controller calibrates these against observed acceptance, so their order matters more than their values.
    pub confidences: Vec<f32>,
    /// True if another pass of the drafter would add nothing to this draft.
    pub is_closed: bool,
    /// The time that went into this draft alone, apart from passes that it shared with others.
    pub search_time: Duration,
}

impl Draft {
    pub fn push(&mut self, token: u32, confidence: f32) {
        self.tokens.push(token);
        self.confidences.push(confidence);
    }

    pub fn is_hopeless(&self) -> bool {
        self.confidences.iter().product::<f32>() <= HOPELESS
    }
}

/// The tenant and cache scope that a sequence belongs to. Nothing that a drafter learns from a sequence's tokens may
/// help a sequence of another owner.
#[derive(Clone, Copy)]
pub struct Owner {
    pub tenant: TenantId,
    /// A hash of the tenant, the request's `cache_salt` and its adapter.
    pub scope: u64,
}

/// Asks for a draft for a sequence that samples a token in this step.
pub struct DraftRequest<'a> {
    pub id: SequenceId,
    pub owner: Owner,
    pub adapter: Option<&'a Arc<Adapter>>,
    /// The prompt and the reply so far. From one step to the next, this list only grows.
    pub tokens: &'a [u32],
    pub prediction: Option<&'a Prediction>,
    pub generated: usize,
    /// The most tokens that may still follow.
    pub remaining: usize,
    /// The target has the keys, values and final hidden states of the positions before this one.
    pub computed: usize,
    /// The page table has space for `tokens` and for `room` draft tokens.
    pub page_table: &'a PageTable,
    /// The sequence's sampler, in the state in which it will pick the next token.
    pub sampler: &'a RowSampler,
    pub room: usize,
    /// The index of the allowance that this draft counts against. An allowance is a tenant's budget of draft rows in
    /// this step.
    pub allowance: usize,
}

/// The part of a [`DraftRequest`] that says where a sequence is in the cache.
#[derive(Clone, Copy)]
pub struct CachedSequence<'a> {
    pub id: SequenceId,
    /// A hash of the tenant, the request's `cache_salt` and its adapter.
    pub scope: u64,
    pub tokens: &'a [u32],
    pub computed: usize,
    pub page_table: &'a PageTable,
}

impl<'a> DraftRequest<'a> {
    pub fn cached(&self) -> CachedSequence<'a> {
        let &Self { id, owner, tokens, computed, page_table, .. } = self;
        CachedSequence { id, scope: owner.scope, tokens, computed, page_table }
    }
}

/// One sequence's part in a drafter's pass.
pub struct DraftJob<'a> {
    pub request: &'a DraftRequest<'a>,
    /// The most rows of the sequence's backlog to run. If this is less than the backlog, the drafter catches up but
    /// drafts nothing.
    pub rows: usize,
    /// The draft to extend, which is empty in a step's first pass.
    pub draft: &'a mut Draft,
}

/// The served model, which lends a drafter its device and its cache. Tests put a stand-in in its place.
pub trait DraftTarget {
    type Backend;
    /// The back end's type for hidden states.
    type Rows;
}

impl<B: Backend> DraftTarget for ModelRunner<B> {
    type Backend = B;
    type Rows = B::Rows;
}

#[cfg(test)]
impl DraftTarget for () {
    type Backend = ();
    type Rows = ();
}

/// A source of draft tokens. A drafter owns all its state: its weights, its KV cache and whatever it has learned.
pub trait Drafter<Target: DraftTarget>: Send {
    /// Returns the drafter's label in the metrics.
    fn name(&self) -> &'static str;
    /// Counts the rows that the drafter must run before it can draft a token, which is 0 if it has no model. Returns
    /// `None` if it can't draft for this sequence in this step.
    fn backlog(&mut self, target: &mut Target, request: &DraftRequest) -> Option<usize>;
    /// Makes one pass for all jobs together, which adds a token or a block to each draft. Returns the rows that it ran.
    fn extend(&mut self, target: &mut Target, jobs: &mut [DraftJob]) -> backend::Result<usize>;
    /// Drops what the drafter keeps for a sequence that has ended. `reply` is `None` if the sequence's step failed.
    fn forget(&mut self, id: SequenceId, reply: Option<(Owner, &[u32])>);

    /// Drops whatever is remembered of a tenant's earlier sequences.
    fn forget_tenant(&mut self, _: TenantId) {}

    /// The executor calls this during the target's forward pass, with the auxiliary hidden states at each [`Tap`].
    fn read_hidden_states(&mut self, _: &mut Target::Backend, _: Tap, _: &Target::Rows) {}

    /// The executor calls this when it copies a page of the target's main table, before the step's passes.
    fn copy_page(&mut self, _: &mut Target::Backend, _from: PageId, _to: PageId) {}

    /// The executor calls this after the target's forward pass over a batch.
    fn finish_target_pass(&mut self, _: &mut Target, _: &Batch) {}

    /// Exchanges the drafter's network with one from a weight update, if its weights follow the target's.
    fn swap_weights(&mut self, _: &mut dyn Any) {}
}
