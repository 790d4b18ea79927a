//! One actor for each request: it turns the steps' tokens into deltas, and withdraws the request when the client leaves.

use std::ops::Range;
use std::sync::Arc;

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Message};
use tokio::sync::mpsc;

use super::events::{Delta, Failure};
use super::request::GenerationRequest;
use super::scheduler_actor::{Abandon, SchedulerActor, Submit, Update};
use super::step::Progress;
use super::transcript::Transcript;
use crate::sampling::TokenLogprobs;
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
    /// Held for the first delta.
    prompt_logprobs: Vec<TokenLogprobs>,
    has_begun: bool,
    has_sent: bool,
}

struct RequestActor {
    request: Arc<GenerationRequest>,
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
        let generated = progress.emitted.iter().filter_map(|token| token.logprobs.as_ref());
        self.cells += progress.prompt_logprobs.iter().chain(generated).map(TokenLogprobs::cells).sum::<usize>();
        if self.cells > request.max_logprob_cells {
            return Err(Failure::TooManyCells(request.max_logprob_cells));
        }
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
                choice.transcript.echo(prompt, &choice.prompt_logprobs, &self.token_bytes);
            }
        }
        let pieces = choice.transcript.push(&mut progress, &self.token_bytes);
        self.unfinished -= usize::from(progress.finish.is_some());
        Ok((!pieces.is_empty() || progress.finish.is_some()).then(|| Delta {
            choice: index,
            is_first: !std::mem::replace(&mut choice.has_sent, true),
            prompt_logprobs: std::mem::take(&mut choice.prompt_logprobs),
            pieces,
            finish: progress.finish,
            usage: progress.usage,
        }))
    }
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
        let Some(event) = outcome.and_then(|progress| self.absorb(choice, progress)).transpose() else { return };
        if event.is_err() || self.unfinished == 0 {
            context.stop();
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
