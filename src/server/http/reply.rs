//! Serves a generation request, with or without streaming.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix_web::http::header::{CacheControl, CacheDirective};
use actix_web::web::Bytes;
use actix_web::{HttpResponse, web};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use super::call::{Call, RequestCharges};
use super::writing::{Writing, Written, respond, respond_with};
use crate::api::{Accepted, ApiError, Output, ReplyWriter, RequestReader, written};
use crate::budget::{Charge, Purpose};
use crate::engine::{Delta, WeightVersion};
use crate::server::actors::{HeldDelta, Reply};

/// A stream sends a keep-alive comment after this much silence, so that clients and proxies don't time it out.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(5);
/// A non-streamed reply with at most this many choices, all of them small, is serialized on the async thread.
const SMALL_REPLY_CHOICES: usize = 4;
const KEEP_ALIVE: &[u8] = b": keep-alive\n\n";

pub async fn generate(call: Call, payload: web::Payload, read: RequestReader) -> Result<HttpResponse, ApiError> {
    let arrived = Instant::now();
    let permit = Arc::clone(&call.caller.permit);
    let service = call.service.clone().into_inner();
    let body = call.read_body(payload).await?;
    call.runtime.check_following()?;
    permit.enqueue()?;
    let (Accepted { request, is_streamed, writer }, charges) =
        call.parse(body, move |body| read(body, service)).await?;
    if let Some(grammar) = &request.grammar {
        let was_cached = grammar.compile_time.is_none();
        call.runtime.metrics.server.grammars[usize::from(was_cached)].increment(1);
        permit.tenant.threads.add_time(grammar.compile_time.unwrap_or_default());
    }
    let choices = request.choices();
    let keeps_deltas = !is_streamed || writer.keeps_deltas();
    // The version is read before the request is submitted, so it is never newer than the weights that generate the
    // reply.
    let served = call.runtime.engine.controls.status().version;
    let reply = call.runtime.engine.submit(request, permit, arrived, keeps_deltas)?;
    if !is_streamed {
        return send_whole(call, charges, writer, reply, choices).await;
    }
    let kept = keeps_deltas.then(|| call.budget().empty_charge(Purpose::Sequences));
    let writer = Arc::new(Mutex::new(writer));
    let stream = EventStream { call, reply, writer, writing: None, kept, last_sent: Instant::now(), _charges: charges };
    Ok(stream.respond(served))
}

/// Waits for all the choices, and returns one joined delta for each, with the charge for their memory.
pub async fn collect_whole(call: &Call, mut reply: Reply, choices: usize) -> Result<(Vec<Delta>, Charge), ApiError> {
    let mut choices: Vec<_> = (0..choices).map(|_| Delta::default()).collect();
    let mut held = call.budget().empty_charge(Purpose::Sequences);
    while let Some(HeldDelta { delta, charge }) = reply.next().await.transpose()? {
        held.merge(charge);
        choices[delta.choice].append(delta);
    }
    Ok((choices, held))
}

async fn send_whole(
    call: Call,
    charges: RequestCharges,
    mut writer: Box<dyn ReplyWriter>,
    reply: Reply,
    choices: usize,
) -> Result<HttpResponse, ApiError> {
    let (choices, held) = collect_whole(&call, reply, choices).await?;
    if choices.len() <= SMALL_REPLY_CHOICES && !choices.iter().any(|choice| writer.is_large(choice)) {
        return Ok(respond_with(&call, written(|output| writer.whole(choices, output)), charges));
    }
    respond(call, charges, move |output| writer.whole(choices, output).map(|()| drop(held))).await
}

struct EventStream {
    call: Call,
    reply: Reply,
    /// The writer is shared with a blocking thread while that thread writes a large delta.
    writer: Arc<Mutex<Box<dyn ReplyWriter>>>,
    writing: Option<Writing<()>>,
    /// The charge for the deltas that the writer keeps until the stream ends, if it keeps them.
    kept: Option<Charge>,
    last_sent: Instant,
    _charges: RequestCharges,
}

impl EventStream {
    fn respond(self, served: Arc<WeightVersion>) -> HttpResponse {
        let opening = Bytes::from(written(|output| self.writer.lock().opening(served, output)));
        let opening = if opening.is_empty() { None } else { Some(opening) };
        let events = stream::unfold(Some(self), |stream| async move {
            let mut stream = stream?;
            let end = match stream.next().await {
                Ok(Some(bytes)) => {
                    stream.last_sent = Instant::now();
                    return Some((bytes, Some(stream)));
                }
                Ok(None) => written(|output| stream.writer.lock().closing(output)),
                Err(error) => {
                    stream.call.caller.failed_midway(&error);
                    written(|output| stream.writer.lock().failure(&error, output))
                }
            };
            (!end.is_empty()).then(|| (end.into(), None))
        });
        let mut response = HttpResponse::Ok();
        response.content_type("text/event-stream").insert_header(CacheControl(vec![CacheDirective::NoCache]));
        response.streaming(stream::iter(opening).chain(events).map(Ok::<_, Infallible>))
    }

    /// Returns the stream's next bytes, or `None` once every choice has finished.
    async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        loop {
            if let Some(writing) = &mut self.writing {
                match writing.next().await? {
                    Written::Piece(chunk) => return Ok(Some(chunk)),
                    Written::Done(()) => self.writing = None,
                }
            }
            let keep_alive_at = self.last_sent + KEEP_ALIVE_INTERVAL;
            let Ok(next) = tokio::time::timeout_at(keep_alive_at.into(), self.reply.next()).await else {
                return Ok(Some(Bytes::from_static(KEEP_ALIVE)));
            };
            let Some(HeldDelta { delta, charge }) = next.transpose()? else { return Ok(None) };
            // A delta that the writer keeps stays charged until the stream ends. Any other is freed once it is written.
            let charge = match &mut self.kept {
                Some(kept) => {
                    kept.merge(charge);
                    None
                }
                None => Some(charge),
            };
            let is_large = self.writer.lock().is_large(&delta);
            let writer = Arc::clone(&self.writer);
            let write = move |output: &mut Output| writer.lock().events(delta, output).map(|()| drop(charge));
            if is_large {
                self.writing = Some(Writing::start(&self.call, write));
            } else {
                let bytes = written(write);
                if !bytes.is_empty() {
                    return Ok(Some(bytes.into()));
                }
            }
        }
    }
}
