//! What a trainer can have the engine do between two steps, and what it can see of it.

use std::sync::Arc;

use actix::{Message, Recipient};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::error::RequestError;
use crate::engine::{NewWeights, TenantId, WeightVersion};

#[derive(Clone, Copy, PartialEq)]
pub enum Pause {
    /// No step runs, and new requests wait.
    Frozen,
    /// The requests in flight go on, and new ones are refused.
    Closed,
}

/// Each can be repeated without harm.
pub enum Control {
    Pause(Pause),
    Resume,
    /// Resumes for good, so that the server can finish its requests and end.
    Drain,
    /// It is answered once no request is in flight, or the pause is no longer [`Pause::Closed`].
    AwaitIdle,
    /// Ends the requests with these ids where they are, or all if there are no ids.
    Abort(Vec<String>),
    /// With `restarts`, running sequences are computed anew too.
    ResetCache {
        restarts: bool,
    },
    /// Frees what the engine keeps for a tenant that has no requests and will have none.
    ForgetTenant(TenantId),
    /// Without `weights`, it only names the served ones anew.
    Adopt {
        label: String,
        weights: Option<NewWeights>,
        aborts: bool,
    },
}

#[derive(Default)]
pub struct ControlOutcome {
    /// Counts the requests that were aborted, that were in flight at an update, or that a wait for idleness left.
    pub requests: usize,
    /// Weights that are no longer served. Freeing them takes time, which the caller spends, and not a step.
    pub(super) _unused: Option<NewWeights>,
}

#[derive(Message)]
#[rtype(result = "()")]
pub struct Order {
    pub control: Control,
    pub done: oneshot::Sender<ControlOutcome>,
}

#[derive(Clone)]
pub struct EngineStatus {
    pub pause: Option<Pause>,
    pub version: Arc<WeightVersion>,
}

#[derive(Clone)]
pub struct EngineControls {
    pub(super) scheduler: Recipient<Order>,
    /// The scheduler's actor keeps this current, so that reading it waits for no step.
    pub(super) status: Arc<Mutex<EngineStatus>>,
}

impl EngineControls {
    pub fn status(&self) -> EngineStatus {
        self.status.lock().clone()
    }

    /// The control takes effect whether or not the answer is awaited.
    pub fn send(&self, control: Control) -> oneshot::Receiver<ControlOutcome> {
        let (done, outcome) = oneshot::channel();
        self.scheduler.do_send(Order { control, done });
        outcome
    }

    pub async fn apply(&self, control: Control) -> Result<ControlOutcome, RequestError> {
        self.send(control).await.map_err(|_| RequestError::EngineStopped)
    }
}
