//! Each request has an actor, which turns the tokens from each step into deltas. The actor cancels the request if the
//! client disconnects.

use std::sync::Arc;

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, Message};
use tokio::sync::mpsc;

use super::error::RequestError;
use super::scheduler_actor::{Abandon, AcceptedRequest, SchedulerActor, Submission, Update};
use crate::budget::{Charge, Purpose};
use crate::engine::{Delta, Progress, ReplyBuilder, SizedDelta};
use crate::server::tenant::Activity;
use crate::text::TokenBytes;

pub struct HeldDelta {
    pub delta: Delta,
    /// The memory charge for `delta`. Drop it once the delta is written.
    pub charge: Charge,
}

/// The deltas of all of a request's choices. Dropping it cancels the request.
pub struct Reply {
    events: mpsc::UnboundedReceiver<Result<HeldDelta, RequestError>>,
    actor: Addr<RequestActor>,
    activity: Activity,
}

impl Reply {
    pub(super) fn start(
        accepted: AcceptedRequest,
        scheduler: Addr<SchedulerActor>,
        token_bytes: Arc<TokenBytes>,
    ) -> Self {
        // The channel is unbounded, so a slow reader never stalls a step. Unread deltas are charged to the tenant, and
        // the scheduler holds the request back when memory runs short.
        let (sender, events) = mpsc::unbounded_channel();
        let activity = accepted.permit.tenant.activity.clone();
        let actor = RequestActor {
            builder: ReplyBuilder::new(Arc::clone(&accepted.request), token_bytes),
            unsent: accepted.permit.budget.empty_charge(Purpose::Sequences),
            accepted,
            scheduler,
            events: sender,
        };
        Self { events, actor: actor.start(), activity }
    }

    /// Returns the next delta, or `None` once every choice has finished. An error ends the whole request.
    pub async fn next(&mut self) -> Option<Result<HeldDelta, RequestError>> {
        let next = self.events.recv().await;
        self.activity.note();
        next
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
    accepted: AcceptedRequest,
    scheduler: Addr<SchedulerActor>,
    builder: ReplyBuilder,
    /// The charge for the output that `builder` holds and has not yet put into a delta.
    unsent: Charge,
    events: mpsc::UnboundedSender<Result<HeldDelta, RequestError>>,
}

impl RequestActor {
    /// Adds a step's progress to the reply. Returns a delta, or `None` if no output is ready to send yet.
    fn absorb(
        &mut self,
        choice: usize,
        progress: Progress,
        charge: Option<Charge>,
    ) -> Result<Option<HeldDelta>, RequestError> {
        if let Some(charge) = charge {
            self.unsent.merge(charge);
        }
        let sized = self.builder.push(choice, progress)?;
        // Every choice was charged for the prompt's logprobs and echoed text, but the builder keeps only one copy. So
        // the charge is reset to what is really held.
        let delta_bytes = sized.as_ref().map_or(0, |sized| sized.bytes);
        self.unsent.force_to(self.builder.held_bytes() + delta_bytes);
        Ok(sized.map(|SizedDelta { delta, bytes }| HeldDelta { delta, charge: self.unsent.split(bytes) }))
    }
}

impl Actor for RequestActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.scheduler.do_send(Submission { accepted: self.accepted.clone(), updates: context.address().recipient() });
    }
}

/// If the actor ends early for any reason, including a panic, its sequences are cancelled. The client gets an error, so
/// it can't mistake a partial reply for a complete one.
impl Drop for RequestActor {
    fn drop(&mut self) {
        if !self.builder.is_finished() {
            self.scheduler.do_send(Abandon(self.accepted.sequences().collect()));
            self.events.send(Err(RequestError::Unfinished)).ok();
        }
    }
}

impl Handler<Update> for RequestActor {
    type Result = ();

    fn handle(&mut self, Update { choice, result, charge }: Update, context: &mut Context<Self>) {
        if context.state().stopping() {
            return;
        }
        let absorbed = result.and_then(|progress| self.absorb(choice, progress, charge));
        let Some(event) = absorbed.transpose() else { return };
        let permit = &self.accepted.permit;
        if event.is_err() || self.builder.is_finished() {
            // The permit is released before the client is told that the request has ended. Otherwise the client's next
            // request could be refused because this one still counts against the tenant's limits.
            permit.leave();
            context.stop();
        }
        if let Err(error) = &event
            && error.is_server_fault()
        {
            tracing::error!(request_id = permit.request_id, tenant = permit.tenant.name, "{error}");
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
