//! The messages between the scheduler's actor and the requests' actors.

use std::sync::Arc;
use std::time::Instant;

use actix::{Message, Recipient};

use crate::budget::Charge;
use crate::engine::{Progress, SequenceId, ValidRequest};
use crate::server::actors::error::RequestError;
use crate::server::tenant::AdmissionPermit;

/// A request that has been charged to its tenant's account.
#[derive(Clone)]
pub struct AcceptedRequest {
    pub request: Arc<ValidRequest>,
    pub permit: Arc<AdmissionPermit>,
    pub arrived: Instant,
    pub first_sequence: SequenceId,
    /// Whether the whole reply stays in memory until it ends.
    pub is_kept_whole: bool,
    pub _charges: Arc<[Charge]>,
}

impl AcceptedRequest {
    pub fn sequences(&self) -> impl Iterator<Item = SequenceId> {
        (0..self.request.choices()).map(|choice| self.first_sequence.of_choice(choice))
    }
}

#[derive(Message)]
#[rtype(result = "()")]
pub struct Submission {
    pub accepted: AcceptedRequest,
    pub updates: Recipient<Update>,
}

impl Submission {
    pub(super) fn fail(&self, error: RequestError) {
        self.updates.do_send(Update { choice: 0, result: Err(error), charge: None });
    }
}

/// Tells the request's actor when the scheduler drops the request for any reason, including a panic or a mailbox that
/// is never read.
impl Drop for Submission {
    fn drop(&mut self) {
        self.fail(RequestError::EngineStopped);
    }
}

/// Ends any of these sequences that are still running or waiting.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Abandon(pub Vec<SequenceId>);

/// Fails every request, now and later, because the server is going down.
#[derive(Message)]
#[rtype(result = "()")]
pub struct ShutDown;

#[derive(Message)]
#[rtype(result = "()")]
pub struct Update {
    pub choice: usize,
    pub result: Result<Progress, RequestError>,
    /// The memory charge for the output that this update adds to the reply.
    pub charge: Option<Charge>,
}

/// A sequence that waits may now be able to run, because memory was freed or its tenant's lease grew.
#[derive(Message)]
#[rtype(result = "()")]
pub struct RoomFreed;
