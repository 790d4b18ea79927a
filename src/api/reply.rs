//! Serves a generating route, streamed or whole. A whole reply is its deltas joined, so the two can't differ.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use actix_web::http::header::{CacheControl, CacheDirective, ContentType};
use actix_web::{HttpResponse, web};
use serde::Serialize;
use serde_json::Value;

use super::body::with_body;
use super::error::ApiError;
use super::fields::{Field, Object};
use super::service::Service;
use super::usage::Usage;
use crate::engine::{ChoiceUsage, Delta, Finish, GenerationRequest, Reply};

/// One route's wire format.
pub trait Format: Sized + Send + 'static {
    /// The `object` of a whole reply, and of a chunk.
    const OBJECTS: [&'static str; 2];
    /// A stream begins with an empty delta for each choice, in order. OpenAI's SDK needs that for chat: it indexes
    /// choices by arrival, and counts the logprobs of a later choice's first chunk twice.
    const OPENS_CHOICES: bool = false;
    type Choice: Serialize;
    /// Further fields at the top of a reply or chunk.
    type Header: Serialize;

    fn parse(service: &Service, body: &Object, arrived: Instant) -> Result<(GenerationRequest, Self), ApiError>;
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
#[derive(Serialize)]
pub struct Ending {
    finish_reason: Option<&'static str>,
    stop_reason: Value,
}

impl From<Option<Finish>> for Ending {
    fn from(finish: Option<Finish>) -> Self {
        let finish_reason = finish.as_ref().map(Finish::reason);
        let stop_reason = match finish {
            Some(Finish::StopId(id)) => id.into(),
            Some(Finish::StopString(text)) => text.into(),
            _ => Value::Null,
        };
        Self { finish_reason, stop_reason }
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

#[derive(Serialize)]
struct Envelope<'a, H, C> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    system_fingerprint: &'a str,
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
        serde_json::to_string(&envelope).expect("a reply has only string keys")
    }

    async fn whole(mut self, mut reply: Reply) -> Result<HttpResponse, ApiError> {
        let mut choices: Vec<Delta> = self.usage.iter().map(|_| Delta::default()).collect();
        while let Some(delta) = reply.next().await.transpose()? {
            choices[delta.choice].append(delta);
        }
        let json = web::block(move || self.write(choices, true)).await?;
        Ok(HttpResponse::Ok().content_type(ContentType::json()).body(json))
    }

    fn stream(self, reply: Reply, options: StreamOptions) -> HttpResponse {
        let event = |data: &str| format!("data: {data}\n\n");
        let unopened = if F::OPENS_CHOICES { self.usage.len() } else { 0 };
        let events = futures_util::stream::unfold(Some((self, reply, unopened)), move |state| async move {
            let (mut writer, mut reply, unopened) = state?;
            let (text, state) = match reply.next().await {
                // The openings wait for the first token, because clients time their first chunk.
                Some(Ok(delta)) => {
                    let deltas = (0..unopened).map(|choice| Delta { choice, ..Delta::default() }).chain([delta]);
                    let text = deltas.map(|delta| event(&writer.write(vec![delta], options.running_usage))).collect();
                    (text, Some((writer, reply, 0)))
                }
                Some(Err(failure)) => (event(&ApiError::from(failure).body().to_string()) + &event("[DONE]"), None),
                None if options.final_usage => (event(&writer.write(Vec::new(), true)) + &event("[DONE]"), None),
                None => (event("[DONE]"), None),
            };
            Some((Ok::<_, Infallible>(web::Bytes::from(text)), state))
        });
        let mut response = HttpResponse::Ok();
        response.content_type("text/event-stream").insert_header(CacheControl(vec![CacheDirective::NoCache]));
        response.streaming(events)
    }
}

pub async fn generate<F: Format>(service: web::Data<Service>, payload: web::Payload) -> Result<HttpResponse, ApiError> {
    let arrived = Instant::now();
    let parse =
        move |service: &Service, body: &Object| Ok((StreamOptions::parse(body)?, F::parse(service, body, arrived)?));
    let (stream, (request, format)) = with_body(&service, payload, parse).await?;
    let request = Arc::new(request);
    let reply = service.engine.submit(Arc::clone(&request));
    let usage = vec![ChoiceUsage::default(); request.choices()];
    let context = Context { service, request, streamed: stream.is_some() };
    let writer = Writer { format, context, created: chrono::Utc::now().timestamp(), usage };
    match stream {
        Some(options) => Ok(writer.stream(reply, options)),
        None => writer.whole(reply).await,
    }
}
