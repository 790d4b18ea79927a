//! Drives the dispatcher: sends steps to the executor's thread, and each result on to its request.

mod backpressure;
mod orders;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorContext, AsyncContext, Context, Handler, Message, Recipient};
pub use backpressure::Backpressure;
use crossbeam_channel::Sender;
use orders::Orders;
use parking_lot::Mutex;

use super::controls::{EngineStatus, Pause};
use super::error::RequestError;
use super::executor_thread::{ExecutorCommand, ExecutorEvent, StepResults, StopCause};
use crate::engine::{Dispatcher, Finish, Load, Progress, SequenceId, StepInput, TenantId, ValidRequest};
use crate::server::budget::{Charge, Shortage};
use crate::server::telemetry::{EndReason, Metrics, Timeline};
use crate::server::tenant::{Tenant, Ticket};

const WATCH_INTERVAL: Duration = Duration::from_millis(500);

/// A request that has been charged to its tenant's account.
#[derive(Clone)]
pub struct AcceptedRequest {
    pub request: Arc<ValidRequest>,
    pub ticket: Arc<Ticket>,
    pub arrived: Instant,
    pub first_sequence: SequenceId,
    /// No part of the reply is freed before its end.
    pub is_kept_whole: bool,
    pub _charges: Arc<[Charge]>,
}

impl AcceptedRequest {
    pub fn sequences(&self) -> impl Iterator<Item = SequenceId> {
        (0..self.request.choices()).map(|choice| self.first_sequence.of_choice(choice))
    }
}

#[derive(Message)]
#[rtype(result = "()")]
pub struct Submission {
    pub accepted: AcceptedRequest,
    pub updates: Recipient<Update>,
}

impl Submission {
    fn fail(&self, error: RequestError) {
        self.updates.do_send(Update { choice: 0, result: Err(error), charge: None });
    }
}

/// However the scheduler lets go of a request, a panic or an unread mailbox included, the request hears of it.
impl Drop for Submission {
    fn drop(&mut self) {
        self.fail(RequestError::EngineStopped);
    }
}

/// Ends any of these sequences that are still running or waiting.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Abandon(pub Vec<SequenceId>);

/// Fails every request, now and later, because the server is going down.
#[derive(Message)]
#[rtype(result = "()")]
pub struct ShutDown;

#[derive(Message)]
#[rtype(result = "()")]
pub struct Update {
    pub choice: usize,
    pub result: Result<Progress, RequestError>,
    /// Pays for what the progress adds to the reply.
    pub charge: Option<Charge>,
}

/// Memory was freed while a sequence was waiting for some.
#[derive(Message)]
#[rtype(result = "()")]
pub struct MemoryFreed;

struct Tracked {
    submission: Arc<Submission>,
    choice: usize,
    timeline: Timeline,
}

pub struct SchedulerActor {
    dispatcher: Dispatcher,
    backpressure: Backpressure,
    executor: Sender<ExecutorCommand>,
    /// Counts the steps that the executor was sent, and hasn't reported on.
    steps_under_way: usize,
    /// The time at which the executor could begin the first of them.
    step_began: Instant,
    /// The sequences that the second of them starts, each with its cached tokens.
    starting: Vec<(SequenceId, usize)>,
    /// No step followed the last one.
    is_resting: bool,
    step_timeout: Duration,
    plans_ahead: bool,
    shut_down: bool,
    orders: Orders,
    sequences: HashMap<SequenceId, Tracked>,
    /// This map holds only the tenants that have sequences.
    tenants: HashMap<TenantId, Arc<Tenant>>,
    metrics: Arc<Metrics>,
}

impl SchedulerActor {
    pub fn new(
        dispatcher: Dispatcher,
        backpressure: Backpressure,
        executor: Sender<ExecutorCommand>,
        step_timeout: Duration,
        plans_ahead: bool,
        status: Arc<Mutex<EngineStatus>>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let ((sequences, tenants), orders) = (Default::default(), Orders::new(status));
        Self {
            dispatcher,
            backpressure,
            executor,
            steps_under_way: 0,
            step_began: Instant::now(),
            starting: Vec::new(),
            is_resting: true,
            step_timeout,
            plans_ahead,
            shut_down: false,
            orders,
            sequences,
            tenants,
            metrics,
        }
    }

    fn send_steps(&mut self) {
        if self.steps_under_way == 0 {
            self.carry_out_orders();
            self.metrics.queue.preempted(self.backpressure.hold(&mut self.dispatcher));
        }
        self.release_sequences();
        self.forget_ended();
        while let Some(input) = self.plan_step() {
            self.send_step(input);
        }
        self.is_resting = self.steps_under_way == 0;
        let scheduler = &self.dispatcher.scheduler;
        self.metrics.queue.set(scheduler.load());
        self.tenants.retain(|&id, tenant| {
            let load = scheduler.load_of(id);
            tenant.metrics.set_load(load);
            load != Load::default()
        });
    }

    fn forget_ended(&mut self) {
        // A send fails only if the executor has stopped, and it says so itself.
        self.dispatcher.take_ended().for_each(|id| _ = self.executor.send(ExecutorCommand::Forget(id)));
    }

    fn release_sequences(&mut self) {
        loop {
            let outgrown = self.backpressure.release(&mut self.dispatcher);
            if outgrown.is_empty() {
                return;
            }
            for id in outgrown {
                self.sequences[&id].submission.fail(Shortage::Grammar.into());
                self.dispatcher.end(id);
                self.untrack(id, EndReason::Error);
            }
        }
    }

    fn plan_step(&mut self) -> Option<StepInput> {
        let plan = match self.steps_under_way {
            _ if self.orders.pause == Some(Pause::Frozen) => return None,
            0 => Dispatcher::next_step,
            // An order is carried out, and a sequence is held back, only once no step is under way.
            1 if self.plans_ahead && !self.orders.are_pending() && self.backpressure.covers_next_step() => {
                Dispatcher::step_ahead
            }
            _ => return None,
        };
        for tenant in self.tenants.values() {
            self.dispatcher.scheduler.set_limits(tenant.id, tenant.limits());
            self.dispatcher.scheduler.charge_time(tenant.id, tenant.threads.take_machine_time());
        }
        plan(&mut self.dispatcher)
    }

    fn send_step(&mut self, input: StepInput) {
        self.starting.extend(&input.plan.started);
        self.metrics.queue.preempted(input.plan.preempted);
        if self.steps_under_way == 0 {
            self.begin_step(Instant::now());
        } else {
            self.metrics.steps.planned_ahead.increment(1);
        }
        self.steps_under_way += 1;
        if std::mem::take(&mut self.is_resting) {
            self.executor.send(ExecutorCommand::Wake).ok();
        }
        self.executor.send(ExecutorCommand::Step(input)).ok();
    }

    /// Notes that the executor has come to the last step that it was sent.
    fn begin_step(&mut self, now: Instant) {
        self.step_began = now;
        for (id, cached_tokens) in self.starting.drain(..) {
            let Some(Tracked { submission, timeline, .. }) = self.sequences.get_mut(&id) else { continue };
            let ticket = &submission.accepted.ticket;
            ticket.start(now);
            self.metrics.requests.started(&ticket.tenant.metrics, timeline, now, cached_tokens);
        }
    }

    fn finish_step(&mut self, StepResults { results, cost }: StepResults) {
        let now = Instant::now();
        self.dispatcher.scheduler.charge_step(&cost);
        let mut updates = Vec::new();
        for (id, result) in results {
            // The sequence may have been abandoned while the step ran.
            let Some(tracked) = self.sequences.get_mut(&id) else { continue };
            let (submission, choice) = (Arc::clone(&tracked.submission), tracked.choice);
            self.dispatcher.advance(id, &result);
            let (ticket, tokens) =
                (&submission.accepted.ticket, result.as_ref().map_or(0, |progress| progress.emitted.len()));
            ticket.pay_for_generated(tokens, now);
            self.metrics.requests.emitted(&ticket.tenant.metrics, &mut tracked.timeline, now, tokens);
            let charge = result.as_ref().ok().map(|progress| self.backpressure.advance(id, progress));
            match result.as_ref().map(|progress| &progress.finish) {
                Ok(None) => {}
                Ok(Some(Finish::Length)) => self.untrack(id, EndReason::Length),
                Ok(Some(_)) => self.untrack(id, EndReason::Stop),
                Err(_) => self.untrack(id, EndReason::Error),
            }
            updates.push((submission, Update { choice, result: result.map_err(RequestError::Failed), charge }));
        }
        // An abort must reach a request after its last tokens. Otherwise the model starts its next step before any text
        // is made.
        let deliver = |updates: &mut Vec<(Arc<Submission>, Update)>| {
            updates.drain(..).for_each(|(submission, update)| submission.updates.do_send(update));
        };
        if self.orders.are_pending() {
            deliver(&mut updates);
        }
        self.steps_under_way -= 1;
        if self.steps_under_way > 0 {
            self.begin_step(now);
        }
        self.send_steps();
        self.metrics.steps.scheduling.record(now.elapsed());
        deliver(&mut updates);
    }

    fn untrack(&mut self, id: SequenceId, reason: EndReason) {
        self.backpressure.remove(id);
        if let Some(tracked) = self.sequences.remove(&id) {
            self.metrics.requests.ended(&tracked.timeline, Instant::now(), reason);
        }
    }

    fn give_up(cause: StopCause, context: &mut Context<Self>) {
        tracing::error!("the engine has stopped: {cause}");
        context.terminate();
    }
}

impl Actor for SchedulerActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(WATCH_INTERVAL, |actor, context| {
            if actor.steps_under_way > 0 && actor.step_began.elapsed() > actor.step_timeout {
                Self::give_up(StopCause::Hung, context);
            }
        });
    }
}

impl Handler<Submission> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, submission: Submission, _: &mut Context<Self>) {
        if self.shut_down {
            return submission.fail(RequestError::ShuttingDown);
        }
        if self.orders.pause == Some(Pause::Closed) {
            return submission.fail(RequestError::Paused);
        }
        let submission = Arc::new(submission);
        let AcceptedRequest { request, ticket, arrived, .. } = &submission.accepted;
        if self.tenants.insert(ticket.tenant.id, Arc::clone(&ticket.tenant)).is_none() {
            // Work from a time when the tenant had no sequences may be long past, so only its last moments count.
            ticket.tenant.threads.forget_time_beyond(arrived.elapsed());
        }
        for (choice, id) in submission.accepted.sequences().enumerate() {
            let timeline = Timeline::new(*arrived, request.prompt_of(choice).len(), request.max_tokens_of(choice));
            self.sequences.insert(id, Tracked { submission: Arc::clone(&submission), choice, timeline });
        }
        self.backpressure.submit(&submission.accepted, &mut self.dispatcher);
        self.send_steps();
    }
}

impl Handler<Abandon> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, Abandon(sequences): Abandon, _: &mut Context<Self>) {
        for id in sequences {
            self.dispatcher.end(id);
            self.untrack(id, EndReason::Abort);
        }
        self.send_steps();
    }
}

impl Handler<MemoryFreed> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, _: MemoryFreed, _: &mut Context<Self>) {
        self.send_steps();
    }
}

impl Handler<ShutDown> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, _: ShutDown, _: &mut Context<Self>) {
        self.shut_down = true;
        self.sequences.values().for_each(|tracked| tracked.submission.fail(RequestError::ShuttingDown));
    }
}

impl Handler<ExecutorEvent> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, event: ExecutorEvent, context: &mut Context<Self>) {
        match event {
            ExecutorEvent::StepDone(results) => self.finish_step(results),
            ExecutorEvent::Stopped(cause) => Self::give_up(cause, context),
        }
    }
}
