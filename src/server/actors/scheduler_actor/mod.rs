//! The actor that drives the engine core. It forwards the core's requests to the executor thread, and the core's events
//! to the request actors. It also adds what only a server needs: backpressure, tenant accounting, metrics and a step
//! timeout.

mod backpressure;
mod messages;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorContext, AsyncContext, Context, Handler};
pub use backpressure::Backpressure;
use crossbeam_channel::Sender;
pub use messages::{Abandon, AcceptedRequest, RoomFreed, ShutDown, Submission, Update};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::controls::{EngineStatus, RunCommand};
use super::error::RequestError;
use super::executor_thread::ExecutorEvent;
use crate::budget::Shortage;
use crate::engine::{
    CommandId, CommandOutcome, EngineCore, Event, ExecutorReply, ExecutorRequest, Finish, Load, SequenceEvent,
    SequenceId, StepInput, TenantId,
};
use crate::server::kv_events::EventPublisher;
use crate::server::telemetry::{EndReason, Metrics, Timeline};
use crate::server::tenant::Tenant;

const WATCH_INTERVAL: Duration = Duration::from_millis(500);

struct Tracked {
    submission: Arc<Submission>,
    choice: usize,
    timeline: Timeline,
}

pub struct SchedulerActor {
    core: EngineCore,
    backpressure: Backpressure,
    executor: Sender<ExecutorRequest>,
    /// The time at which the executor could begin the first of the steps in flight.
    step_began: Instant,
    /// The new sequences in the second step in flight, each with its number of cached tokens. They count as started
    /// once the executor reaches that step.
    starting: Vec<(SequenceId, usize)>,
    step_timeout: Duration,
    /// When the core last began to run its queued commands. The duration of a weight swap is measured from this time.
    commands_began: Instant,
    swap_began: Instant,
    shut_down: bool,
    awaited_commands: HashMap<CommandId, oneshot::Sender<CommandOutcome>>,
    status: Arc<Mutex<EngineStatus>>,
    sequences: HashMap<SequenceId, Tracked>,
    /// This map holds only the tenants that have sequences.
    tenants: HashMap<TenantId, Arc<Tenant>>,
    /// These updates are sent only after the next step has gone to the executor, so that the model doesn't wait for
    /// detokenization.
    unsent: Vec<(Arc<Submission>, Update)>,
    publisher: Option<EventPublisher>,
    metrics: Arc<Metrics>,
}

impl SchedulerActor {
    pub fn new(
        core: EngineCore,
        backpressure: Backpressure,
        executor: Sender<ExecutorRequest>,
        step_timeout: Duration,
        status: Arc<Mutex<EngineStatus>>,
        publisher: Option<EventPublisher>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let now = Instant::now();
        Self {
            core,
            backpressure,
            executor,
            step_began: now,
            starting: Vec::new(),
            step_timeout,
            commands_began: now,
            swap_began: now,
            shut_down: false,
            awaited_commands: HashMap::new(),
            status,
            sequences: HashMap::new(),
            tenants: HashMap::new(),
            unsent: Vec::new(),
            publisher,
            metrics,
        }
    }

    /// Runs queued commands, schedules as many steps as possible and sends the pending updates. Every handler that
    /// gives the core more to do ends by calling this.
    fn drive(&mut self) {
        if self.core.steps_in_flight() == 0 {
            self.commands_began = Instant::now();
            self.core.run_commands();
            self.take_events();
            let held_back = self.backpressure.hold(&mut self.core);
            self.metrics.queue.preempted(held_back);
        }
        self.release_sequences();
        self.forward_to_executor();
        while self.schedule() {
            self.forward_to_executor();
        }
        self.publish_load();
        if let Some(publisher) = &mut self.publisher {
            publisher.publish(self.core.take_cache_events());
        }
        for (submission, update) in self.unsent.drain(..) {
            submission.updates.do_send(update);
        }
    }

    fn release_sequences(&mut self) {
        loop {
            let outgrown = self.backpressure.release(&mut self.core);
            if outgrown.is_empty() {
                return;
            }
            for id in outgrown {
                self.sequences[&id].submission.fail(Shortage::Grammar.into());
                self.core.cancel(id);
                self.untrack(id, EndReason::Error);
            }
        }
    }

    fn schedule(&mut self) -> bool {
        // A sequence can be held back only between steps, so no step may be added while one is short of memory.
        let has_memory = self.core.steps_in_flight() == 0 || self.backpressure.covers_next_step();
        if !has_memory || !self.core.may_schedule() {
            return false;
        }
        for tenant in self.tenants.values() {
            self.core.scheduler.set_limits(tenant.id, tenant.limits());
            self.core.scheduler.charge_time(tenant.id, tenant.threads.take_machine_time());
        }
        self.core.schedule()
    }

    fn forward_to_executor(&mut self) {
        while let Some(request) = self.core.next_executor_request() {
            match &request {
                ExecutorRequest::Step(input) => self.note_scheduled(input),
                ExecutorRequest::SwapWeights(_) => self.swap_began = self.commands_began,
                _ => {}
            }
            // A send fails only if the executor has stopped, and its thread reports that itself.
            self.executor.send(request).ok();
        }
    }

    fn note_scheduled(&mut self, input: &StepInput) {
        self.starting.extend(&input.plan.started);
        self.metrics.queue.preempted(input.plan.preempted);
        if self.core.steps_in_flight() == 1 {
            self.begin_step(Instant::now());
        } else {
            self.metrics.steps.planned_ahead.increment(1);
        }
    }

    /// Records that the executor has begun the most recently scheduled step.
    fn begin_step(&mut self, now: Instant) {
        self.step_began = now;
        for (id, cached_tokens) in self.starting.drain(..) {
            let Some(Tracked { submission, timeline, .. }) = self.sequences.get_mut(&id) else { continue };
            let permit = &submission.accepted.permit;
            permit.start(now);
            self.metrics.requests.started(&permit.tenant.metrics, timeline, now, cached_tokens);
        }
    }

    fn take_events(&mut self) {
        let now = Instant::now();
        while let Some(event) = self.core.next_event() {
            match event {
                Event::Sequence(event) => self.take_sequence_event(event, now),
                Event::CommandDone(id, outcome) => {
                    // The status is published first, because the command's sender may read it as soon as it has the
                    // outcome.
                    self.publish_status();
                    let done = self.awaited_commands.remove(&id).expect("a command completes once");
                    done.send(outcome).ok();
                }
            }
        }
    }

    fn take_sequence_event(&mut self, SequenceEvent { id, result }: SequenceEvent, now: Instant) {
        let Tracked { submission, choice, timeline } = self.sequences.get_mut(&id).expect("a live sequence is tracked");
        let submission = Arc::clone(submission);
        let choice = *choice;
        let end_reason = match result.as_ref().map(|progress| &progress.finish) {
            Ok(None) => None,
            Ok(Some(Finish::Abort)) => Some(EndReason::Abort),
            Ok(Some(Finish::Length)) => Some(EndReason::Length),
            Ok(Some(_)) => Some(EndReason::Stop),
            Err(_) => Some(EndReason::Error),
        };
        let mut charge = None;
        if let Ok(progress) = &result
            && progress.finish != Some(Finish::Abort)
        {
            let permit = &submission.accepted.permit;
            let tokens = progress.emitted.len();
            permit.pay_for_generated(tokens, now);
            self.metrics.requests.emitted(&permit.tenant.metrics, timeline, now, tokens);
            charge = Some(self.backpressure.advance(id, progress));
        }
        if let Some(reason) = end_reason {
            self.untrack(id, reason);
        }
        self.unsent.push((submission, Update { choice, result: result.map_err(RequestError::Failed), charge }));
    }

    fn untrack(&mut self, id: SequenceId, reason: EndReason) {
        self.backpressure.remove(id);
        if let Some(tracked) = self.sequences.remove(&id) {
            self.metrics.requests.ended(&tracked.timeline, Instant::now(), reason);
        }
    }

    fn publish_load(&mut self) {
        let scheduler = &self.core.scheduler;
        self.metrics.queue.set(scheduler.load());
        self.tenants.retain(|&id, tenant| {
            let load = scheduler.load_of(id);
            tenant.set_load(load);
            load != Load::default()
        });
    }

    fn publish_status(&self) {
        let status = EngineStatus { pause: self.core.pause(), version: Arc::clone(self.core.version()) };
        self.metrics.training.paused.set(u8::from(status.pause.is_some()));
        self.metrics.training.version.set(status.version.number as f64);
        *self.status.lock() = status;
    }

    fn stop(cause: impl std::fmt::Display, context: &mut Context<Self>) {
        tracing::error!("the engine has stopped: {cause}");
        context.terminate();
    }
}

impl Actor for SchedulerActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(WATCH_INTERVAL, |actor, context| {
            if actor.core.steps_in_flight() > 0 && actor.step_began.elapsed() > actor.step_timeout {
                Self::stop("a step took longer than --step-timeout", context);
            }
        });
        self.drive();
    }
}

impl Handler<Submission> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, submission: Submission, _: &mut Context<Self>) {
        if self.shut_down {
            return submission.fail(RequestError::ShuttingDown);
        }
        let submission = Arc::new(submission);
        let AcceptedRequest { request, permit, arrived, first_sequence, .. } = &submission.accepted;
        if self.core.submit(*first_sequence, request).is_err() {
            return submission.fail(RequestError::Paused);
        }
        if self.tenants.insert(permit.tenant.id, Arc::clone(&permit.tenant)).is_none() {
            // CPU time that the tenant used while it had no sequences may be long past. So the unbilled time is capped
            // at the time since this request arrived.
            permit.tenant.threads.forget_time_beyond(arrived.elapsed());
        }
        for (choice, id) in submission.accepted.sequences().enumerate() {
            let timeline = Timeline::new(*arrived, request, choice);
            self.sequences.insert(id, Tracked { submission: Arc::clone(&submission), choice, timeline });
        }
        self.backpressure.add(&submission.accepted, &mut self.core);
        self.drive();
    }
}

impl Handler<Abandon> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, Abandon(sequences): Abandon, _: &mut Context<Self>) {
        for id in sequences {
            self.core.cancel(id);
            self.untrack(id, EndReason::Abort);
        }
        self.drive();
    }
}

impl Handler<RunCommand> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, RunCommand { command, done }: RunCommand, _: &mut Context<Self>) {
        let id = self.core.enqueue(command);
        self.awaited_commands.insert(id, done);
        self.drive();
    }
}

impl Handler<RoomFreed> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, _: RoomFreed, _: &mut Context<Self>) {
        self.drive();
    }
}

impl Handler<ShutDown> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, _: ShutDown, _: &mut Context<Self>) {
        self.shut_down = true;
        for tracked in self.sequences.values() {
            tracked.submission.fail(RequestError::ShuttingDown);
        }
    }
}

impl Handler<ExecutorEvent> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, ExecutorEvent(reply): ExecutorEvent, context: &mut Context<Self>) {
        let reply = match reply {
            Ok(reply) => reply,
            Err(cause) => return Self::stop(cause, context),
        };
        let now = Instant::now();
        if matches!(reply, ExecutorReply::WeightsSwapped { .. }) {
            self.metrics.training.swap_time.record(now - self.swap_began);
            self.core.handle_reply(reply);
            return self.take_events();
        }
        self.core.handle_reply(reply);
        self.take_events();
        if self.core.steps_in_flight() > 0 {
            self.begin_step(now);
        }
        self.drive();
        self.metrics.steps.scheduling.record(now.elapsed());
    }
}
