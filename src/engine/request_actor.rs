//! One actor for each request: it turns the steps' tokens into deltas, and withdraws the request when the client leaves.

use std::ops::Range;
use std::sync::Arc;

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Message};
use tokio::sync::mpsc;

use super::call_splitter::CallSplitter;
use super::events::{Delta, Failure};
use super::request::GenerationRequest;
use super::scheduler_actor::{Abandon, SchedulerActor, Submission, Submit, Update};
use super::step::Progress;
use super::transcript::Transcript;
use crate::sampling::TokenLogprobs;
use crate::tenant::Ticket;
use crate::text::TokenBytes;

/// About what a token and a logprob take in memory until they are written.
const TOKEN_BYTES: usize = 200;
const CELL_BYTES: usize = 12;

/// The deltas of all of a request's choices. Dropping it cancels the request.
pub struct Reply {
    events: mpsc::UnboundedReceiver<Result<Delta, Failure>>,
    actor: Addr<RequestActor>,
}

impl Reply {
    pub(super) fn start(
        request: Arc<GenerationRequest>,
        ticket: Arc<Ticket>,
        first_sequence: u64,
        scheduler: Addr<SchedulerActor>,
        token_bytes: Arc<TokenBytes>,
    ) -> Self {
        // Unbounded, so that a slow reader never stalls a step; the ticket bounds what piles up.
        let (sender, events) = mpsc::unbounded_channel();
        let choices = request.choices();
        let actor = RequestActor {
            request,
            ticket,
            sequences: first_sequence..first_sequence + choices as u64,
            scheduler,
            token_bytes,
            choices: (0..choices).map(|_| Choice::default()).collect(),
            cells: 0,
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

#[derive(Default)]
struct Choice {
    transcript: Transcript,
    splitter: CallSplitter,
    /// Held for the first delta.
    prompt_logprobs: Vec<TokenLogprobs>,
    held_bytes: usize,
    has_begun: bool,
    has_sent: bool,
}

struct RequestActor {
    request: Arc<GenerationRequest>,
    ticket: Arc<Ticket>,
    sequences: Range<u64>,
    scheduler: Addr<SchedulerActor>,
    token_bytes: Arc<TokenBytes>,
    choices: Vec<Choice>,
    /// Logprobs received so far.
    cells: usize,
    unfinished: usize,
    events: mpsc::UnboundedSender<Result<Delta, Failure>>,
}

impl RequestActor {
    /// None while there is nothing final to send.
    fn absorb(&mut self, index: usize, mut progress: Progress) -> Result<Option<Delta>, Failure> {
        let (request, choice) = (&self.request, &mut self.choices[index]);
        let cells: usize = progress.records().map(TokenLogprobs::cells).sum();
        self.cells += cells;
        if self.cells > request.max_logprob_cells {
            return Err(Failure::TooManyCells(request.max_logprob_cells));
        }
        let bytes = (progress.emitted.len() + progress.prompt_logprobs.len()) * TOKEN_BYTES + cells * CELL_BYTES;
        self.ticket.hold(bytes)?;
        choice.held_bytes += bytes;
        choice.prompt_logprobs.append(&mut progress.prompt_logprobs);
        if progress.emitted.is_empty() && progress.finish.is_none() {
            return Ok(None);
        }
        if !std::mem::replace(&mut choice.has_begun, true) {
            let prompt = &request.prompts[index / request.choices_per_prompt];
            if request.prompt_logprobs.is_some() && choice.prompt_logprobs.len() != prompt.tokens.len() - 1 {
                return Err(Failure::new("the prompt's logprob records don't match its tokens"));
            }
            if request.output.echo {
                self.ticket.hold(prompt.tokens.len() * TOKEN_BYTES)?;
                choice.held_bytes += prompt.tokens.len() * TOKEN_BYTES;
                choice.transcript.echo(prompt, &choice.prompt_logprobs, &self.token_bytes);
            }
        }
        let (mut pieces, mut calls) = (choice.transcript.push(&mut progress, &self.token_bytes), Vec::new());
        if let Some(reader) = &request.output.calls {
            (pieces, calls) = choice.splitter.push(reader, pieces, progress.finish.is_some(), &self.token_bytes);
        }
        self.unfinished -= usize::from(progress.finish.is_some());
        Ok((!pieces.is_empty() || !calls.is_empty() || progress.finish.is_some()).then(|| Delta {
            choice: index,
            is_first: !std::mem::replace(&mut choice.has_sent, true),
            prompt_logprobs: std::mem::take(&mut choice.prompt_logprobs),
            pieces,
            calls,
            call_count: choice.splitter.call_count,
            finish: progress.finish,
            usage: progress.usage,
            held_bytes: std::mem::take(&mut choice.held_bytes),
        }))
    }
}

impl Actor for RequestActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        let (request, ticket) = (Arc::clone(&self.request), Arc::clone(&self.ticket));
        let submission = Submission { request, ticket, updates: context.address().recipient() };
        self.scheduler.do_send(Submit(submission, self.sequences.clone()));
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
        if context.state().stopping() {
            return;
        }
        let Some(event) = outcome.and_then(|progress| self.absorb(choice, progress)).transpose() else { return };
        if event.is_err() || self.unfinished == 0 {
            // Before the client hears, so that its next request finds the place free.
            self.ticket.leave();
            context.stop();
        }
        if let Err(Failure::Internal(cause)) = &event {
            tracing::error!(request_id = self.ticket.request_id, tenant = self.ticket.tenant.name, "{cause}");
        }
        self.events.send(event).ok();
    }
}

impl Handler<ClientLeft> for RequestActor {
    type Result = ();

    fn handle(&mut self, _: ClientLeft, context: &mut Context<Self>) {
        context.stop();
    }
}
