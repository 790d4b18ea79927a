//! Serves a generating route, streamed or whole.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use actix_web::http::header::{CacheControl, CacheDirective};
use actix_web::{HttpResponse, web};
use futures_util::StreamExt;

use super::call::Call;
use crate::engine::Delta;
use crate::server::actors::{HeldDelta, Reply};
use crate::server::wire::{ApiError, Format, ReplyWriter, UsageReporting, parse_body};

/// A chunk that holds more than this is written off the async threads.
const LARGE_DELTA_BYTES: usize = 32 << 10;

pub async fn generate<F: Format>(call: Call, payload: web::Payload) -> Result<HttpResponse, ApiError> {
    let (arrived, ticket) = (Instant::now(), Arc::clone(&call.caller.ticket));
    let (bytes, tenant) = (call.read_body(payload).await?, ticket.tenant.id);
    ticket.enqueue()?;
    let parse = call.off_thread(bytes.len(), move |service| {
        parse_body(service, &bytes, |body| F::parse(service, tenant, body.read()?))
    });
    let parsed = parse.await?;
    if let Some(grammar) = &parsed.request.grammar {
        call.runtime.metrics.server.grammars[usize::from(grammar.was_cached)].increment(1);
    }
    let (stream, choices) = (parsed.stream, parsed.request.choices());
    let reply = call.runtime.engine.submit(Arc::clone(&parsed.request), ticket, arrived)?;
    let writer = ReplyWriter::new(call.service.clone().into_inner(), parsed);
    match stream {
        Some(usage) => Ok(send_stream(call, writer, reply, usage)),
        None => send_whole(call, writer, reply, choices).await,
    }
}

async fn send_whole<F: Format>(
    call: Call,
    writer: ReplyWriter<F>,
    mut reply: Reply,
    choices: usize,
) -> Result<HttpResponse, ApiError> {
    let (mut choices, mut held_bytes): (Vec<_>, _) = ((0..choices).map(|_| Delta::default()).collect(), 0);
    while let Some(HeldDelta { delta, bytes }) = reply.next().await.transpose()? {
        held_bytes += bytes;
        choices[delta.choice].append(delta);
    }
    let json = call.off_thread(held_bytes, move |_| Ok(writer.whole(choices))).await?;
    call.caller.ticket.release(held_bytes);
    call.respond(json)
}

fn send_stream<F: Format>(call: Call, writer: ReplyWriter<F>, reply: Reply, usage: UsageReporting) -> HttpResponse {
    let events = futures_util::stream::unfold(Some((writer, call, reply)), move |state| async move {
        let (writer, call, mut reply) = state?;
        let written = match reply.next().await {
            Some(Ok(held)) => write_events(&call, writer, held, usage).await,
            Some(Err(error)) => Err(error.into()),
            None => return Some((writer.closing_events(usage), None)),
        };
        Some(match written {
            Ok((text, writer)) => (text, Some((writer, call, reply))),
            Err(error) => {
                call.caller.failed_midway(&error);
                (ReplyWriter::<F>::error_events(&error), None)
            }
        })
    });
    let mut response = HttpResponse::Ok();
    response.content_type("text/event-stream").insert_header(CacheControl(vec![CacheDirective::NoCache]));
    response.streaming(events.map(|text| Ok::<_, Infallible>(web::Bytes::from(text))))
}

/// Returns the server-sent events for a delta. The writer may have to move to another thread, so it is taken and given
/// back.
async fn write_events<F: Format>(
    call: &Call,
    mut writer: ReplyWriter<F>,
    HeldDelta { delta, bytes }: HeldDelta,
    usage: UsageReporting,
) -> Result<(String, ReplyWriter<F>), ApiError> {
    let write = move || (writer.events(delta, usage), writer);
    let written = if bytes > LARGE_DELTA_BYTES { call.off_thread(bytes, |_| Ok(write())).await? } else { write() };
    call.caller.ticket.release(bytes);
    Ok(written)
}
