//! Serves a generating route, streamed or whole.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use actix_web::http::header::{CacheControl, CacheDirective};
use actix_web::{HttpResponse, web};
use futures_util::StreamExt;

use super::call::{Call, RequestCharges};
use super::writing::{Output, Writing, Written, respond};
use crate::engine::Delta;
use crate::server::actors::{HeldDelta, Reply};
use crate::server::budget::Purpose;
use crate::server::wire::{ApiError, Format, ReplyWriter, UsageReporting};

pub async fn generate<F: Format>(call: Call, payload: web::Payload) -> Result<HttpResponse, ApiError> {
    let (arrived, ticket) = (Instant::now(), Arc::clone(&call.caller.ticket));
    let body = call.read_body(payload).await?;
    ticket.enqueue()?;
    let (parsed, charges) = call.parse(body, |body| F::parse(body.parsing, body.read()?)).await?;
    if let Some(grammar) = &parsed.request.grammar {
        call.runtime.metrics.server.grammars[usize::from(grammar.compile_time.is_none())].increment(1);
        ticket.tenant.threads.add_time(grammar.compile_time.unwrap_or_default());
    }
    let (stream, choices) = (parsed.stream, parsed.request.choices());
    let reply = call.runtime.engine.submit(Arc::clone(&parsed.request), ticket, arrived, stream.is_none())?;
    let writer = ReplyWriter::new(call.service.clone().into_inner(), parsed);
    match stream {
        Some(usage) => Ok(EventStream { call, reply, usage, _charges: charges }.respond(writer)),
        None => send_whole(call, charges, writer, reply, choices).await,
    }
}

async fn send_whole<F: Format>(
    call: Call,
    charges: RequestCharges,
    writer: ReplyWriter<F>,
    mut reply: Reply,
    choices: usize,
) -> Result<HttpResponse, ApiError> {
    let mut choices: Vec<_> = (0..choices).map(|_| Delta::default()).collect();
    let mut held = call.budget().empty_charge(Purpose::Queue);
    while let Some(HeldDelta { delta, charge }) = reply.next().await.transpose()? {
        held.merge(charge);
        choices[delta.choice].append(delta);
    }
    respond(call, charges, move |output| writer.whole(choices, output).map(|()| drop(held))).await
}

struct EventStream {
    call: Call,
    reply: Reply,
    usage: UsageReporting,
    _charges: RequestCharges,
}

enum Stage<F> {
    Waiting(ReplyWriter<F>),
    /// A large delta is being written, and the writer comes back afterwards.
    Writing(Writing<ReplyWriter<F>>),
}

impl EventStream {
    fn respond<F: Format>(self, writer: ReplyWriter<F>) -> HttpResponse {
        let events = futures_util::stream::unfold(Some((self, Stage::Waiting(writer))), |state| async move {
            let (mut stream, stage) = state?;
            let (bytes, stage) = stream.next(stage).await.unwrap_or_else(|error| {
                stream.call.caller.failed_midway(&error);
                (ReplyWriter::<F>::error_events(&error).into(), None)
            });
            Some((bytes, stage.map(|stage| (stream, stage))))
        });
        let mut response = HttpResponse::Ok();
        response.content_type("text/event-stream").insert_header(CacheControl(vec![CacheDirective::NoCache]));
        response.streaming(events.map(Ok::<_, Infallible>))
    }

    /// Returns the stream's next bytes, and the stage after them unless they are the last.
    async fn next<F: Format>(&mut self, mut stage: Stage<F>) -> Result<(web::Bytes, Option<Stage<F>>), ApiError> {
        let usage = self.usage;
        loop {
            stage = match stage {
                Stage::Writing(mut writing) => match writing.next().await? {
                    Written::Piece(piece) => return Ok((piece, Some(Stage::Writing(writing)))),
                    Written::Done(writer) => Stage::Waiting(writer),
                },
                Stage::Waiting(mut writer) => match self.reply.next().await.transpose()? {
                    None => return Ok((writer.closing_events(usage).into(), None)),
                    Some(HeldDelta { delta, charge }) if writer.is_large(&delta) => {
                        let write = move |output: &mut Output| {
                            let _charge = charge;
                            writer.events(delta, usage, output).map(|()| writer)
                        };
                        Stage::Writing(Writing::start(&self.call, write)?)
                    }
                    Some(HeldDelta { delta, .. }) => {
                        let mut bytes = Vec::new();
                        writer.events(delta, usage, &mut bytes).map_err(ApiError::internal)?;
                        return Ok((bytes.into(), Some(Stage::Waiting(writer))));
                    }
                },
            };
        }
    }
}
