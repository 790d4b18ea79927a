//! What a generating route's wire format must provide, and the envelope that its choices are sent in.

use std::io::{self, Write};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::body::to_json;
use super::error::ApiError;
use super::options::UsageReporting;
use super::parsing::Parsing;
use super::reading::{FromField, Result};
use super::service::Service;
use super::usage::Usage;
use crate::engine::{ChoiceUsage, Delta, Finish, Piece, ValidRequest, WeightVersion};
use crate::sampling::LogprobSpec;
use crate::streamed::StreamedList;

/// A delta with more tokens and logprobs than this is too much to write on an async thread, or into one buffer.
const LARGE_DELTA_ITEMS: usize = 128;

pub trait Format: Sized + Send + 'static {
    const PATH: &'static str;
    /// The values of the `object` field, in a whole reply and in a chunk.
    const OBJECTS: [&'static str; 2];
    /// If true, a stream begins with an empty delta for each choice, in order. OpenAI's SDK needs that for chat: it
    /// indexes choices by arrival, and counts the logprobs of a later choice's first chunk twice.
    const OPENS_CHOICES: bool = false;
    type Request<'a>: FromField<'a>;
    type Choice: Serialize + JsonSchema;
    /// Holds further fields at the top of a reply or chunk.
    type Header: Serialize + JsonSchema;

    fn parse(parsing: &Parsing, request: Self::Request<'_>) -> Result<Parsed<Self>>;
    /// Returns the format's own top-level fields. `first` is a delta of the first choice, if this reply or chunk has
    /// one.
    fn header(&self, context: &Context, first: Option<&Delta>) -> Self::Header;
    /// Translates a delta into a choice. Each choice's deltas must be passed in order.
    fn choice(&mut self, context: &Context, delta: Delta) -> Self::Choice;
}

pub struct Parsed<F> {
    pub request: Arc<ValidRequest>,
    /// Says how a stream reports usage, or is `None` for a reply that is sent whole.
    pub stream: Option<UsageReporting>,
    pub format: F,
    pub time: i64,
}

pub struct Context {
    pub service: Arc<Service>,
    pub request: Arc<ValidRequest>,
    pub streamed: bool,
    /// The latest weights that decided any of the reply so far.
    pub version: Arc<WeightVersion>,
}

/// How every format reports the end of a choice.
#[derive(Serialize, JsonSchema)]
pub struct Ending {
    /// Why the choice ended: `stop`, `length`, `tool_calls` or `abort`. It is null until the choice's last chunk.
    finish_reason: Option<&'static str>,
    /// The stop string or id that matched.
    #[schemars(extend("type" = ["string", "integer", "null"]))]
    stop_reason: Value,
}

impl Ending {
    pub fn of(delta: &Delta) -> Self {
        let reason = |finish: &Finish| match finish {
            Finish::Length => "length",
            Finish::Abort => "abort",
            _ if delta.call_count > 0 => "tool_calls",
            _ => "stop",
        };
        let stop_reason = match &delta.finish {
            Some(Finish::StopId(id)) => (*id).into(),
            Some(Finish::StopString(text)) => text.as_str().into(),
            _ => Value::Null,
        };
        Self { finish_reason: delta.finish.as_ref().map(reason), stop_reason }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
pub struct Envelope<'a, H, C> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    /// The fingerprint identifies everything that the bits of a reply depend on.
    system_fingerprint: &'a str,
    /// The seed that the reply was sampled with. Send it again to get the same reply.
    seed: u64,
    #[serde(flatten)]
    header: H,
    choices: StreamedList<'a, C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
}

/// Writes one reply's JSON. A whole reply is its deltas joined, so it can't differ from a stream.
pub struct ReplyWriter<F> {
    format: F,
    context: Context,
    created: i64,
    usage: Vec<ChoiceUsage>,
    /// Counts the choices of a stream that still need their opening chunk.
    unopened: usize,
}

impl<F: Format> ReplyWriter<F> {
    pub fn new(service: Arc<Service>, Parsed { request, stream, format, time }: Parsed<F>) -> Self {
        Self {
            format,
            created: time,
            usage: vec![ChoiceUsage::default(); request.choices()],
            unopened: if F::OPENS_CHOICES { request.choices() } else { 0 },
            context: Context {
                version: Arc::clone(&service.info.first_version),
                service,
                request,
                streamed: stream.is_some(),
            },
        }
    }

    /// Writes the JSON of a whole reply. `choices` has all of each choice's deltas, joined.
    pub fn whole(mut self, choices: Vec<Delta>, output: &mut impl Write) -> io::Result<()> {
        self.write(choices, true, output)
    }

    pub fn is_large(&self, delta: &Delta) -> bool {
        let request = &self.context.request;
        // A row with few possible tokens may be filled up to the width that was asked for.
        let asked = request.logprobs.as_ref().map_or(1, LogprobSpec::cells);
        let width = |piece: &Piece| piece.logprobs.as_ref().map_or(0, |record| record.cells()).max(asked);
        let of_prompt = if delta.is_first { request.prompt_of(delta.choice).len() } else { 0 };
        delta.prompt.is_some()
            || self.unopened + of_prompt / 16 + delta.routes.len() / 64 + delta.pieces.iter().map(width).sum::<usize>()
                > LARGE_DELTA_ITEMS
    }

    /// Writes the server-sent events for `delta`.
    pub fn events(&mut self, delta: Delta, usage: UsageReporting, output: &mut impl Write) -> io::Result<()> {
        // The openings wait for the first token, because clients time their first chunk.
        let version = delta.version.clone();
        let opening = |choice| Delta { choice, version: version.clone(), ..Delta::default() };
        let openings = (0..std::mem::take(&mut self.unopened)).map(opening);
        openings.chain([delta]).try_for_each(|delta| self.write_event(vec![delta], usage.in_every_chunk, output))
    }

    /// Returns the events that end a stream whose choices have all finished.
    pub fn closing_events(mut self, usage: UsageReporting) -> Vec<u8> {
        let mut bytes = Vec::new();
        if usage.at_end {
            self.write_event(Vec::new(), true, &mut bytes).expect("a reply's keys are strings or numbers");
        }
        [bytes, event("[DONE]").into_bytes()].concat()
    }

    /// Returns the events that end a stream which failed.
    pub fn error_events(error: &ApiError) -> String {
        event(&to_json(&error.body())) + &event("[DONE]")
    }

    fn write_event(&mut self, deltas: Vec<Delta>, with_usage: bool, output: &mut impl Write) -> io::Result<()> {
        output.write_all(b"data: ")?;
        self.write(deltas, with_usage, output)?;
        output.write_all(b"\n\n")
    }

    fn write(&mut self, deltas: Vec<Delta>, with_usage: bool, output: &mut impl Write) -> io::Result<()> {
        deltas.iter().for_each(|delta| self.usage[delta.choice] = delta.usage);
        let versions = deltas.iter().filter_map(|delta| delta.version.as_ref()).chain([&self.context.version]);
        self.context.version =
            Arc::clone(versions.max_by_key(|version| version.number).expect("there is the last one"));
        let Context { service, request, streamed, version } = &self.context;
        let envelope = Envelope {
            id: &request.id,
            object: F::OBJECTS[usize::from(*streamed)],
            created: self.created,
            model: request.adapter.as_ref().map_or(&service.model_name, |adapter| &adapter.name),
            system_fingerprint: &version.fingerprint_with(request.applied_adapter()),
            seed: request.sampling.seed,
            header: self.format.header(&self.context, deltas.first().filter(|delta| delta.choice == 0)),
            choices: StreamedList::new(deltas.into_iter().map(|delta| self.format.choice(&self.context, delta))),
            usage: with_usage.then(|| Usage::of(request, &self.usage)),
        };
        Ok(serde_json::to_writer(output, &envelope)?)
    }
}

fn event(data: &str) -> String {
    format!("data: {data}\n\n")
}
