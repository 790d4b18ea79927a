//! The trait for wire formats whose replies have `choices`, and the envelope in which the choices are sent.

use std::io::{self, Write};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::error::ApiError;
use super::options::UsageReporting;
use super::reading::{Declared, Field, FromField, Result};
use super::reply_writer::{Accepted, LARGE_DELTA_ITEMS, Output, ReplyWriter, write_event};
use super::service::Service;
use super::unread;
use super::usage::Usage;
use crate::chat::tool_calls::ToolCall;
use crate::engine::{ChoiceUsage, Delta, Finish, OutputToken, ValidRequest, WeightVersion};
use crate::sampling::{LogprobSpec, Support, TokenLogprobs};
use crate::streamed::StreamedList;

pub trait ChoiceFormat: Sized + Send + 'static {
    const PATH: &'static str;
    /// The values of the `object` field, in a non-streamed reply and in a stream's chunk.
    const OBJECTS: [&'static str; 2];
    /// If true, a stream begins with an empty delta for each choice, in order. OpenAI's SDK needs that for chat: it
    /// indexes choices by arrival, and counts the logprobs of a later choice's first chunk twice.
    const OPENS_CHOICES: bool = false;
    type Request<'a>: FromField<'a> + Declared;
    type Choice: Serialize + JsonSchema;
    /// The format's own top-level fields of a reply or chunk.
    type Header: Serialize + JsonSchema;

    /// Refuses fields that this route would ignore, but that change the result on another route or in another part of
    /// this route's body.
    fn refuse_unread(body: &Field) -> Result<()> {
        unread::refuse(body, Self::Request::declares)
    }

    fn parse(body: &Field, request: Self::Request<'_>) -> Result<Parsed<Self>>;

    /// Returns any text that the format puts before the tokens of a prompt's choices.
    fn echoed_text(&self, _prompt: usize) -> &str {
        ""
    }

    /// Returns the format's own top-level fields. `first` is a delta of the first choice, if this reply or chunk has
    /// one.
    fn header(&self, context: &Context, first: Option<&Delta>) -> Self::Header;
    /// Translates a delta into a choice. Each choice's deltas must be passed in order.
    fn choice(&mut self, context: &Context, delta: Delta) -> Self::Choice;
}

/// The `Header` of a format that has none.
#[derive(Serialize, JsonSchema)]
pub struct NoFields {}

pub struct Parsed<F> {
    pub request: Arc<ValidRequest>,
    /// How a stream reports usage, or `None` if the reply is not streamed.
    pub stream: Option<UsageReporting>,
    pub format: F,
}

pub struct Context {
    pub service: Arc<Service>,
    pub request: Arc<ValidRequest>,
    pub streamed: bool,
    /// The newest weight version that has generated any part of the reply so far.
    pub version: Arc<WeightVersion>,
    /// The time of the request, in Unix seconds.
    pub created: i64,
}

impl Context {
    pub fn new<F>(service: Arc<Service>, parsed: &Parsed<F>, created: i64) -> Self {
        let version = Arc::clone(&service.info.first_version);
        Self { service, request: Arc::clone(&parsed.request), streamed: parsed.stream.is_some(), version, created }
    }

    pub fn note_version(&mut self, delta: &Delta) {
        if let Some(later) = delta.version.as_ref().filter(|version| version.number >= self.version.number) {
            self.version = Arc::clone(later);
        }
    }

    pub fn model(&self) -> &str {
        self.request.adapter.as_ref().map_or(&self.service.model_name, |adapter| &adapter.name)
    }

    pub fn fingerprint(&self) -> String {
        self.version.fingerprint_for(&self.request)
    }

    pub fn call_id(&self, choice: usize, call: &ToolCall) -> String {
        let prompt = Vec::from_iter(
            self.request.prompt_of(choice).iter().chain(&[choice as u32]).flat_map(|id| id.to_le_bytes()),
        );
        call.id(xxh3_64_with_seed(&prompt, self.request.seed_of(choice)))
    }

    /// Counts a delta's tokens and logprob entries, as an estimate of how long it takes to serialize.
    pub fn items_in(&self, delta: &Delta) -> usize {
        // A position with few possible tokens may be padded to the number of entries that was requested.
        let asked = self.request.outputs.logprobs().map_or(1, LogprobSpec::entries);
        let listed = |record: &TokenLogprobs| record.entries() + record.support.as_deref().map_or(0, Support::count);
        let width = |output_token: &OutputToken| output_token.logprobs.as_ref().map_or(0, listed).max(asked);
        let of_prompt = if delta.is_first { self.request.prompt_of(delta.choice).len() } else { 0 };
        let of_report = if delta.prompt.is_some() { LARGE_DELTA_ITEMS + 1 } else { 0 };
        of_report
            + of_prompt / 16
            + delta.routed_experts.len() / 64
            + delta.output_tokens.iter().map(width).sum::<usize>()
    }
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
    /// Identifies everything that determines a reply bit for bit, other than the request.
    system_fingerprint: &'a str,
    /// The seed that the reply was sampled with. Send it again to get the same reply.
    seed: u64,
    #[serde(flatten)]
    header: H,
    choices: StreamedList<'a, C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
}

/// Writes the replies of a [`ChoiceFormat`]. A non-streamed reply is built from the same deltas as a stream, joined, so the
/// two can't differ.
struct ChoiceWriter<F> {
    format: F,
    context: Context,
    reporting: UsageReporting,
    usage: Vec<ChoiceUsage>,
    /// Counts the choices of a stream that still need their opening chunk.
    unopened: usize,
}

pub fn accept<F: ChoiceFormat>(body: Field, service: Arc<Service>) -> Result<Accepted> {
    let time = body.parsing.time;
    let request = body.clone().read()?;
    F::refuse_unread(&body)?;
    let parsed = F::parse(&body, request)?;
    let forced = service.limits.force_include_usage.then_some(UsageReporting { at_end: true, in_every_chunk: true });
    let context = Context::new(service, &parsed, time);
    let Parsed { request, stream, format } = parsed;
    let writer = ChoiceWriter {
        format,
        context,
        reporting: forced.or(stream).unwrap_or_default(),
        usage: vec![ChoiceUsage::default(); request.choices()],
        unopened: if F::OPENS_CHOICES { request.choices() } else { 0 },
    };
    Ok(Accepted { request, is_streamed: stream.is_some(), writer: Box::new(writer) })
}

const DONE: &[u8] = b"data: [DONE]\n\n";

impl<F: ChoiceFormat> ReplyWriter for ChoiceWriter<F> {
    fn whole(&mut self, choices: Vec<Delta>, output: &mut Output) -> io::Result<()> {
        self.write(choices, true, output)
    }

    fn is_large(&self, delta: &Delta) -> bool {
        let opening_items = |choice| 1 + self.echoed_text(choice).len() / 64;
        (0..self.unopened).map(opening_items).sum::<usize>() + self.context.items_in(delta) > LARGE_DELTA_ITEMS
    }

    fn echoed_text(&self, choice: usize) -> &str {
        self.format.echoed_text(choice / self.context.request.choices_per_prompt)
    }

    fn events(&mut self, delta: Delta, output: &mut Output) -> io::Result<()> {
        // The opening chunks are held until the first token, because clients measure the time to first token from the
        // first chunk.
        for choice in 0..std::mem::take(&mut self.unopened) {
            let opening = Delta { choice, version: delta.version.clone(), ..Delta::default() };
            self.write_chunk(vec![opening], self.reporting.in_every_chunk, output)?;
        }
        self.write_chunk(vec![delta], self.reporting.in_every_chunk, output)
    }

    fn closing(&mut self, output: &mut Output) -> io::Result<()> {
        if self.reporting.at_end {
            self.write_chunk(Vec::new(), true, output)?;
        }
        output.write_all(DONE)
    }

    fn failure(&mut self, error: &ApiError, output: &mut Output) -> io::Result<()> {
        write_event(None, &error.body(), output)?;
        output.write_all(DONE)
    }
}

impl<F: ChoiceFormat> ChoiceWriter<F> {
    fn write_chunk(&mut self, deltas: Vec<Delta>, with_usage: bool, output: &mut Output) -> io::Result<()> {
        output.write_all(b"data: ")?;
        self.write(deltas, with_usage, output)?;
        output.write_all(b"\n\n")
    }

    fn write(&mut self, deltas: Vec<Delta>, with_usage: bool, output: &mut Output) -> io::Result<()> {
        for delta in &deltas {
            self.usage[delta.choice] = delta.usage;
            self.context.note_version(delta);
        }
        let context @ Context { request, streamed, created, .. } = &self.context;
        let envelope = Envelope {
            id: &request.id,
            object: F::OBJECTS[usize::from(*streamed)],
            created: *created,
            model: context.model(),
            system_fingerprint: &context.fingerprint(),
            seed: request.sampling.seed,
            header: self.format.header(context, deltas.first().filter(|delta| delta.choice == 0)),
            choices: StreamedList::new(deltas.into_iter().map(|delta| self.format.choice(context, delta))),
            usage: with_usage.then(|| Usage::of(request, &self.usage)),
        };
        Ok(serde_json::to_writer(output, &envelope)?)
    }
}
