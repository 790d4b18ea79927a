//! Reads a recorded request and writes its reply as the server does, but outside of one.

use std::sync::Arc;

use actix_web::http::StatusCode;
use serde_json::Value;

use super::error::{ApiError, shown};
use super::format::{Format, ReplyWriter};
use super::parsing::Parsing;
use super::reading::Field;
use super::service::Service;
use super::{ChatFormat, CompletionFormat, GenerateFormat};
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
    /// Turns each choice's deltas, joined, into the reply. A stream's reply is one chunk.
    pub write: Box<dyn FnOnce(Vec<Delta>) -> Value>,
}

impl Replay {
    pub fn new(service: &Arc<Service>, recorded: RecordedRequest) -> Result<Self, ApiError> {
        match recorded.path {
            ChatFormat::PATH => Self::of::<ChatFormat>(service, recorded),
            CompletionFormat::PATH => Self::of::<CompletionFormat>(service, recorded),
            GenerateFormat::PATH => Self::of::<GenerateFormat>(service, recorded),
            path => {
                Err(ApiError::new(StatusCode::NOT_FOUND, format!("{} is no generating route.", shown(&path.into()))))
            }
        }
    }

    fn of<F: Format>(service: &Arc<Service>, recorded: RecordedRequest) -> Result<Self, ApiError> {
        let budget = Budget::alone(crate::host::memory_limit());
        let mut parsing = Parsing::new(service, &budget);
        parsing.time = recorded.time.unwrap_or(parsing.time);
        let mut parsed = F::parse(&parsing, Field::body(recorded.body, &parsing).read()?)?;
        Arc::get_mut(&mut parsed.request).expect("nothing shares it yet").set_predictions(recorded.predictions);
        let (request, writer) = (Arc::clone(&parsed.request), ReplyWriter::new(Arc::clone(service), parsed));
        let write = move |choices| {
            let mut json = Vec::new();
            writer.whole(choices, &mut json).expect("a reply's keys are strings or numbers");
            serde_json::from_slice(&json).expect("a reply is JSON")
        };
        Ok(Self { request, write: Box::new(write) })
    }
}
