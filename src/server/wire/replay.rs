//! Reads a recorded request and writes its reply as the server does, but outside of one.

use std::sync::Arc;

use actix_web::http::StatusCode;
use serde_json::Value;

use super::error::{ApiError, shown};
use super::generating::GENERATING_ROUTES;
use super::parsing::Parsing;
use super::reading::Field;
use super::reply_writer::{Accepted, written};
use super::service::Service;
use crate::engine::{Delta, ValidRequest};
use crate::server::budget::Budget;

pub struct RecordedRequest<'a> {
    pub path: &'a str,
    pub body: &'a Value,
    /// The time of the request, in Unix seconds.
    pub time: Option<i64>,
    pub predictions: Vec<Arc<[u32]>>,
}

pub struct Replay {
    pub request: Arc<ValidRequest>,
    /// Turns each choice's deltas, joined, into the whole reply. That of a stream of chunks is one chunk.
    pub write: Box<dyn FnOnce(Vec<Delta>) -> Value>,
}

impl Replay {
    pub fn new(service: &Arc<Service>, recorded: RecordedRequest) -> Result<Self, ApiError> {
        let unknown = || {
            ApiError::new(StatusCode::NOT_FOUND, format!("{} is no generating route.", shown(&recorded.path.into())))
        };
        let (_, accept) = GENERATING_ROUTES.into_iter().find(|(path, _)| *path == recorded.path).ok_or_else(unknown)?;
        let budget = Budget::alone(crate::host::memory_limit());
        let mut parsing = Parsing::new(service, &budget);
        (parsing.time, parsing.claimed_tokens) = (recorded.time.unwrap_or(parsing.time), Some(recorded.predictions));
        let Accepted { request, mut writer, .. } = accept(Field::body(recorded.body, &parsing), Arc::clone(service))?;
        let write = move |choices| {
            serde_json::from_slice(&written(|output| writer.whole(choices, output))).expect("a reply is JSON")
        };
        Ok(Self { request, write: Box::new(write) })
    }
}
