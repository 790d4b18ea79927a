//! Parses a recorded request and writes its reply exactly as the server would, but without a server.

use std::sync::Arc;

use crate::api::ErrorKind;
use serde_json::Value;

use super::error::{ApiError, shown};
use super::judging::{Judging, JudgingReader};
use super::parsing::Parsing;
use super::reading::Field;
use super::reply_writer::{Accepted, ReplyWriter, written};
use super::routes::GENERATING_ROUTES;
use super::service::Service;
use crate::budget::Budget;
use crate::engine::{Delta, ValidRequest, WeightVersion};

pub struct RecordedRequest<'a> {
    pub path: &'a str,
    pub body: &'a Value,
    /// The time of the request, in Unix seconds.
    pub time: Option<i64>,
    pub predictions: Vec<Arc<[u32]>>,
    /// If the request had no seed, these are the seeds that its choices report.
    pub seeds: Option<Vec<Option<u64>>>,
    /// See [`Request::resumed_tokens`](crate::engine::Request::resumed_tokens).
    pub resumed_tokens: Vec<Arc<[u32]>>,
    /// See [`Request::breakpoints`](crate::engine::Request::breakpoints).
    pub breakpoints: Vec<Option<usize>>,
}

pub struct Replay {
    pub request: Arc<ValidRequest>,
    /// For each choice, the length of the echoed text that precedes its tokens in the reply.
    pub echoed_bytes: Vec<usize>,
    /// Builds the reply from one joined delta per choice. It returns the JSON body, or for a stream the list of chunks
    /// or events.
    pub write: Box<dyn FnOnce(Vec<Delta>) -> Value>,
}

impl Replay {
    pub fn new(service: &Arc<Service>, recorded: RecordedRequest) -> Result<Self, ApiError> {
        let unknown = || {
            ApiError::new(
                ErrorKind::NotFound,
                format!("{} is no route that generates or scores.", shown(&recorded.path.into())),
            )
        };
        let (_, accept) = GENERATING_ROUTES.into_iter().find(|(path, _)| *path == recorded.path).ok_or_else(unknown)?;
        let budget = Budget::alone(crate::host::memory_limit());
        let mut parsing = Parsing::new(service, &budget);
        parsing.time = recorded.time.unwrap_or(parsing.time);
        parsing.claimed_tokens = Some(recorded.predictions);
        parsing.claimed_seeds = recorded.seeds;
        parsing.resumed_tokens = recorded.resumed_tokens;
        parsing.breakpoints = recorded.breakpoints;
        let Accepted { request, is_streamed, mut writer } =
            accept(Field::body(recorded.body, &parsing), Arc::clone(service))?;
        let served = Arc::clone(&service.info.first_version);
        let echoed_bytes = (0..request.choices()).map(|choice| writer.echoed_text(choice).len()).collect();
        let write = move |choices| {
            if is_streamed {
                return stream(&mut *writer, served, choices);
            }
            serde_json::from_slice(&written(|output| writer.whole(choices, output))).expect("a reply is JSON")
        };
        Ok(Self { request, echoed_bytes, write: Box::new(write) })
    }
}

/// Parses the body of a judging route as the server would.
pub fn replay_judging(
    service: &Service,
    read: JudgingReader,
    body: &Value,
    time: Option<i64>,
) -> Result<Judging, ApiError> {
    let budget = Budget::alone(crate::host::memory_limit());
    let mut parsing = Parsing::new(service, &budget);
    parsing.time = time.unwrap_or(parsing.time);
    read(Field::body(body, &parsing))
}

fn stream(writer: &mut dyn ReplyWriter, served: Arc<WeightVersion>, choices: Vec<Delta>) -> Value {
    let bytes = written(|output| {
        writer.opening(served, output)?;
        choices.into_iter().try_for_each(|delta| writer.events(delta, output))?;
        writer.closing(output)
    });
    let data = bytes.split(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(b"data: "));
    let events = data.filter(|data| *data != b"[DONE]");
    events.map(|data| serde_json::from_slice::<Value>(data).expect("an event is JSON")).collect()
}
