//! Serves a generating route, streamed or whole. A whole reply is its deltas joined, so the two can't differ.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use actix_web::http::header::{CacheControl, CacheDirective};
use actix_web::{HttpResponse, web};
use futures_util::StreamExt;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::body::{to_json, with_fields};
use super::call::Call;
use super::error::ApiError;
use super::fields::{Field, Object};
use super::options::Arrival;
use super::service::Service;
use super::usage::Usage;
use crate::engine::{ChoiceUsage, Delta, Finish, GenerationRequest, Reply};

/// A chunk that holds more than this is written off the async threads.
const LARGE_DELTA_BYTES: usize = 32 << 10;

/// One route's wire format.
pub trait Format: Sized + Send + 'static {
    /// The `object` of a whole reply, and of a chunk.
    const OBJECTS: [&'static str; 2];
    /// A stream begins with an empty delta for each choice, in order. OpenAI's SDK needs that for chat: it indexes
    /// choices by arrival, and counts the logprobs of a later choice's first chunk twice.
    const OPENS_CHOICES: bool = false;
    type Choice: Serialize + JsonSchema;
    /// Further fields at the top of a reply or chunk.
    type Header: Serialize + JsonSchema;

    fn parse(service: &Service, body: &Object, arrival: Arrival) -> Result<(GenerationRequest, Self), ApiError>;
    /// `first` is a delta of the first choice, if this reply or chunk has one.
    fn header(&self, context: &Context, first: Option<&Delta>) -> Self::Header;
    /// Called with each choice's deltas in order.
    fn choice(&mut self, context: &Context, delta: Delta) -> Self::Choice;
}

pub struct Context {
    pub service: web::Data<Service>,
    pub request: Arc<GenerationRequest>,
    pub streamed: bool,
}

/// How every format reports the end of a choice.
#[derive(Serialize, JsonSchema)]
pub struct Ending {
    /// `stop`, `length` or `tool_calls`; null until the last chunk.
    finish_reason: Option<&'static str>,
    /// The stop string or id that matched.
    #[schemars(extend("type" = ["string", "integer", "null"]))]
    stop_reason: Value,
}

impl Ending {
    pub fn of(delta: &Delta) -> Self {
        let reason = |finish: &Finish| {
            if delta.call_count > 0 && *finish != Finish::Length { "tool_calls" } else { finish.reason() }
        };
        let stop_reason = match &delta.finish {
            Some(Finish::StopId(id)) => (*id).into(),
            Some(Finish::StopString(text)) => text.as_str().into(),
            _ => Value::Null,
        };
        Self { finish_reason: delta.finish.as_ref().map(reason), stop_reason }
    }
}

#[derive(Clone, Copy, Default)]
struct StreamOptions {
    final_usage: bool,
    running_usage: bool,
}

impl StreamOptions {
    /// None for a whole reply.
    fn parse(body: &Object) -> Result<Option<Self>, ApiError> {
        let mut parsed = Self::default();
        if let Some(options) = body.read("stream_options", Field::object)? {
            parsed.final_usage = options.flag("include_usage", false)?;
            parsed.running_usage = options.flag("continuous_usage_stats", false)?;
        }
        Ok(body.flag("stream", false)?.then_some(parsed))
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
pub struct Envelope<'a, H, C> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    /// Names all that the bits of a reply depend on.
    system_fingerprint: &'a str,
    /// Send it again to get the same reply.
    seed: u64,
    #[serde(flatten)]
    header: H,
    choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
}

struct Writer<F> {
    format: F,
    context: Context,
    created: i64,
    usage: Vec<ChoiceUsage>,
    /// Choices of a stream that still need their opening chunk.
    unopened: usize,
}

impl<F: Format> Writer<F> {
    fn write(&mut self, deltas: Vec<Delta>, with_usage: bool) -> String {
        deltas.iter().for_each(|delta| self.usage[delta.choice] = delta.usage);
        let Context { service, request, streamed } = &self.context;
        let envelope = Envelope {
            id: &request.id,
            object: F::OBJECTS[usize::from(*streamed)],
            created: self.created,
            model: &service.model_name,
            system_fingerprint: &service.card.fingerprint,
            seed: request.sampling.seed,
            header: self.format.header(&self.context, deltas.first().filter(|delta| delta.choice == 0)),
            choices: deltas.into_iter().map(|delta| self.format.choice(&self.context, delta)).collect(),
            usage: with_usage.then(|| Usage::of(request, &self.usage)),
        };
        to_json(&envelope)
    }

    async fn whole(mut self, call: Call, mut reply: Reply) -> Result<HttpResponse, ApiError> {
        let mut choices: Vec<Delta> = self.usage.iter().map(|_| Delta::default()).collect();
        while let Some(delta) = reply.next().await.transpose()? {
            choices[delta.choice].append(delta);
        }
        let held_bytes = choices.iter().map(|choice| choice.held_bytes).sum();
        let json = call.off_thread(held_bytes, move |_| Ok(self.write(choices, true))).await?;
        call.caller.ticket.release(held_bytes);
        call.respond(json)
    }

    /// The events for `delta`, and the writer back.
    async fn events(mut self, call: &Call, delta: Delta, with_usage: bool) -> Result<(String, Self), ApiError> {
        let held_bytes = delta.held_bytes;
        let write = move || {
            // The openings wait for the first token, because clients time their first chunk.
            let openings = (0..std::mem::take(&mut self.unopened)).map(|choice| Delta { choice, ..Delta::default() });
            (openings.chain([delta]).map(|delta| event(&self.write(vec![delta], with_usage))).collect(), self)
        };
        let written =
            if held_bytes > LARGE_DELTA_BYTES { call.off_thread(held_bytes, |_| Ok(write())).await? } else { write() };
        call.caller.ticket.release(held_bytes);
        Ok(written)
    }

    fn stream(self, call: Call, reply: Reply, options: StreamOptions) -> HttpResponse {
        let events = futures_util::stream::unfold(Some((self, call, reply)), move |state| async move {
            let (mut writer, call, mut reply) = state?;
            let written = match reply.next().await {
                Some(Ok(delta)) => writer.events(&call, delta, options.running_usage).await,
                Some(Err(failure)) => Err(failure.into()),
                None if options.final_usage => {
                    return Some((event(&writer.write(Vec::new(), true)) + &event("[DONE]"), None));
                }
                None => return Some((event("[DONE]"), None)),
            };
            Some(match written {
                Ok((text, writer)) => (text, Some((writer, call, reply))),
                Err(error) => {
                    call.caller.failed_midway(&error);
                    (event(&to_json(&error.body())) + &event("[DONE]"), None)
                }
            })
        });
        let mut response = HttpResponse::Ok();
        response.content_type("text/event-stream").insert_header(CacheControl(vec![CacheDirective::NoCache]));
        response.streaming(events.map(|text| Ok::<_, Infallible>(web::Bytes::from(text))))
    }
}

fn event(data: &str) -> String {
    format!("data: {data}\n\n")
}

pub async fn generate<F: Format>(call: Call, payload: web::Payload) -> Result<HttpResponse, ApiError> {
    let arrival = Arrival { tenant: call.caller.ticket.tenant.id, time: Instant::now() };
    let bytes = call.read_body(payload).await?;
    call.caller.ticket.enqueue()?;
    let parse = call.off_thread(bytes.len(), move |service| {
        with_fields(service, &bytes, |body| Ok((StreamOptions::parse(body)?, F::parse(service, body, arrival)?)))
    });
    let (stream, (request, format)) = parse.await?;
    request
        .grammar
        .iter()
        .for_each(|grammar| call.runtime.metrics.server.grammars[usize::from(grammar.was_cached)].increment(1));
    let request = Arc::new(request);
    let reply = call.runtime.engine.submit(Arc::clone(&request), Arc::clone(&call.caller.ticket))?;
    let writer = Writer {
        format,
        created: chrono::Utc::now().timestamp(),
        usage: vec![ChoiceUsage::default(); request.choices()],
        unopened: if F::OPENS_CHOICES { request.choices() } else { 0 },
        context: Context { service: call.service.clone(), request, streamed: stream.is_some() },
    };
    match stream {
        Some(options) => Ok(writer.stream(call, reply, options)),
        None => writer.whole(call, reply).await,
    }
}
