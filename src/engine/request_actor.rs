//! One actor for each request: it turns the steps' tokens into deltas, and withdraws the request when the client leaves.

use std::ops::Range;
use std::sync::Arc;

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Message};
use tokio::sync::mpsc;

use super::events::{Delta, Failure};
use super::request::GenerationRequest;
use super::scheduler_actor::{Abandon, SchedulerActor, Submit, Update};
use super::transcript::Transcript;
use crate::text::TokenBytes;

/// The deltas of all of a request's choices. Dropping it cancels the request.
pub struct Reply {
    events: mpsc::UnboundedReceiver<Result<Delta, Failure>>,
    actor: Addr<RequestActor>,
}

impl Reply {
    pub(super) fn start(
        request: Arc<GenerationRequest>,
        first_sequence: u64,
        scheduler: Addr<SchedulerActor>,
        token_bytes: Arc<TokenBytes>,
    ) -> Self {
        // Unbounded, so that a slow reader never stalls a step; `max_tokens` bounds what piles up.
        let (sender, events) = mpsc::unbounded_channel();
        let choices = request.choices();
        let actor = RequestActor {
            request,
            sequences: first_sequence..first_sequence + choices as u64,
            scheduler,
            token_bytes,
            transcripts: (0..choices).map(|_| Transcript::default()).collect(),
            unfinished: choices,
            events: sender,
        };
        Self { events, actor: actor.start() }
    }

    /// None once every choice has finished. A failure ends the whole request.
    pub async fn next(&mut self) -> Option<Result<Delta, Failure>> {
        self.events.recv().await
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.actor.do_send(ClientLeft);
    }
}

#[derive(Message)]
#[rtype(result = "()")]
struct ClientLeft;

struct RequestActor {
    request: Arc<GenerationRequest>,
    sequences: Range<u64>,
    scheduler: Addr<SchedulerActor>,
    token_bytes: Arc<TokenBytes>,
    transcripts: Vec<Transcript>,
    unfinished: usize,
    events: mpsc::UnboundedSender<Result<Delta, Failure>>,
}

impl Actor for RequestActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        let updates = context.address().recipient();
        self.scheduler.do_send(Submit {
            request: Arc::clone(&self.request),
            sequences: self.sequences.clone(),
            updates,
        });
        if !self.scheduler.connected() {
            context.stop();
        }
    }
}

/// However the actor ends, a panic included, its sequences stop and an unfinished reply doesn't pass for a whole one.
impl Drop for RequestActor {
    fn drop(&mut self) {
        if self.unfinished > 0 {
            self.scheduler.do_send(Abandon(self.sequences.clone()));
            self.events.send(Err(Failure::new("the request ended before its reply was whole"))).ok();
        }
    }
}

impl Handler<Update> for RequestActor {
    type Result = ();

    fn handle(&mut self, Update { choice, outcome }: Update, context: &mut Context<Self>) {
        let event = outcome.map(|mut progress| {
            let pieces = self.transcripts[choice].push(&mut progress, &self.token_bytes);
            self.unfinished -= usize::from(progress.finish.is_some());
            Delta { choice, pieces, finish: progress.finish, usage: progress.usage }
        });
        if event.is_err() || self.unfinished == 0 {
            context.stop();
        }
        if !event.as_ref().is_ok_and(|delta| delta.pieces.is_empty() && delta.finish.is_none()) {
            self.events.send(event).ok();
        }
    }
}

impl Handler<ClientLeft> for RequestActor {
    type Result = ();

    fn handle(&mut self, _: ClientLeft, context: &mut Context<Self>) {
        context.stop();
    }
}
