//! The commands that an engine carries out between two steps.

use crate::engine::ids::TenantId;
use crate::engine::load::NewWeights;

#[derive(Clone, Copy, PartialEq)]
pub enum Pause {
    /// No step runs, and new requests wait.
    All,
    /// The requests in flight go on, and new ones are refused.
    NewRequests,
}

pub struct WeightUpdate {
    /// The name of the version in replies.
    pub label: String,
    /// If this is `None`, only the label changes.
    pub weights: Option<NewWeights>,
}

/// Repeating a command does no harm, so a trainer may retry any of them.
pub enum Command {
    Pause(Pause),
    Resume,
    /// Resumes and ignores later pauses, so that a server can finish its requests and exit.
    Drain,
    /// Completes once no request is in flight, or once the pause is no longer [`Pause::NewRequests`].
    AwaitIdle,
    /// Ends the requests with these ids or aliases, or all requests if the list is empty. Their replies keep the tokens
    /// generated so far.
    Abort(Vec<String>),
    /// Empties the prefix cache. With `restarts`, running sequences are computed again too.
    ResetCache {
        restarts: bool,
    },
    /// Frees what the engine keeps for a tenant that has no requests and will have none.
    ForgetTenant(TenantId),
    /// With `aborts`, the requests in flight end. Otherwise they go on with the new weights.
    UpdateWeights {
        update: WeightUpdate,
        aborts: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CommandId(pub(super) u64);

#[derive(Default)]
pub struct CommandOutcome {
    /// Counts the requests that were aborted, that were in flight at an update, or that were left when a wait ended.
    pub requests: usize,
    /// The weights that are no longer served. Freeing them is slow, so the caller drops them and no step is delayed.
    pub(super) _unused: Option<NewWeights>,
}
