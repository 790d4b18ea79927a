//! Drives the scheduler: sends one step at a time to the executor, and each result on to its request.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorContext, AsyncContext, Context, Handler, Message, Recipient};
use crossbeam_channel::Sender;

use super::events::Failure;
use super::request::GenerationRequest;
use super::step::{ExecutorNews, Joining, Order, Progress};
use crate::scheduler::{Load, NewSequence, Plan, Scheduler, SequenceId, TenantId};
use crate::telemetry::{Metrics, Timeline};
use crate::tenant::{Tenant, Ticket};

const WATCH_INTERVAL: Duration = Duration::from_millis(500);

pub struct Submission {
    pub request: Arc<GenerationRequest>,
    pub ticket: Arc<Ticket>,
    pub updates: Recipient<Update>,
}

/// However the scheduler lets go of a request, a panic or an unread mailbox included, the request hears of it.
impl Drop for Submission {
    fn drop(&mut self) {
        self.updates.do_send(Update { choice: 0, outcome: Err(Failure::new("the engine has stopped")) });
    }
}

/// With a sequence for each choice.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Submit(pub Submission, pub Range<u64>);

/// Ends those of these sequences that still run or wait.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Abandon(pub Range<u64>);

/// Fails every request, now and later, because the server is going down.
#[derive(Message)]
#[rtype(result = "()")]
pub struct ShutDown;

#[derive(Message)]
#[rtype(result = "()")]
pub struct Update {
    pub choice: usize,
    pub outcome: Result<Progress, Failure>,
}

struct Tracked {
    submission: Arc<Submission>,
    choice: usize,
    timeline: Timeline,
}

pub struct SchedulerActor {
    scheduler: Scheduler,
    executor: Sender<Order>,
    step_began: Option<Instant>,
    step_timeout: Duration,
    shut_down: bool,
    sequences: HashMap<SequenceId, Tracked>,
    /// Those that have sequences.
    tenants: HashMap<TenantId, Arc<Tenant>>,
    metrics: Arc<Metrics>,
}

impl SchedulerActor {
    pub fn new(scheduler: Scheduler, executor: Sender<Order>, step_timeout: Duration, metrics: Arc<Metrics>) -> Self {
        let (sequences, tenants) = Default::default();
        Self { scheduler, executor, step_began: None, step_timeout, shut_down: false, sequences, tenants, metrics }
    }

    fn step_if_idle(&mut self) {
        if self.step_began.is_none() {
            self.tenants.values().for_each(|tenant| self.scheduler.set_terms(tenant.id, tenant.terms()));
            if let Some(plan) = self.scheduler.plan() {
                self.begin_step(plan);
            }
        }
        let load = self.scheduler.load();
        self.metrics.queue.set(load.running, load.waiting, load.pages_in_use);
        self.tenants.retain(|&id, tenant| {
            let load = self.scheduler.load_of(id);
            tenant.metrics.set_load(load.running, load.waiting, load.pages_in_use);
            load != Load::default()
        });
    }

    fn begin_step(&mut self, plan: Plan) {
        let now = Instant::now();
        let mut joining = Vec::new();
        for &(id, cached_tokens) in &plan.started {
            let Tracked { submission, choice, timeline } =
                self.sequences.get_mut(&id).expect("planned sequences are tracked");
            let (request, tenant) = (Arc::clone(&submission.request), Arc::clone(&submission.ticket.tenant));
            submission.ticket.start(now);
            self.metrics.requests.started(&tenant.metrics, timeline, now, cached_tokens);
            joining.push(Joining { id, request, tenant, choice: *choice, cached_tokens });
        }
        self.metrics.queue.preempted(plan.preempted);
        self.step_began = Some(now);
        // An executor that has stopped says so itself.
        self.executor.send(Order::Step { joining, plan }).ok();
    }

    fn finish_step(&mut self, outcomes: Vec<(SequenceId, Result<Progress, Failure>)>) {
        let now = Instant::now();
        let mut updates = Vec::new();
        for (id, outcome) in outcomes {
            // It may have been abandoned while the step ran.
            let Some(tracked) = self.sequences.get_mut(&id) else { continue };
            let (submission, choice) = (Arc::clone(&tracked.submission), tracked.choice);
            let ticket = &submission.ticket;
            match &outcome {
                Ok(progress) => {
                    let tokens: Vec<u32> = progress.emitted.iter().map(|token| token.id).collect();
                    self.scheduler.advance(id, &tokens);
                    self.scheduler.charge_drafts(id, progress.draft_rows);
                    ticket.pay_for_generated(tokens.len(), now);
                    self.metrics.requests.emitted(&ticket.tenant.metrics, &mut tracked.timeline, now, tokens.len());
                    progress.finish.iter().for_each(|finish| self.end(id, finish.reason()));
                }
                Err(_) => self.end(id, "error"),
            }
            updates.push((submission, Update { choice, outcome }));
        }
        // The model starts its next step before any text is made.
        self.step_began = None;
        self.step_if_idle();
        self.metrics.steps.scheduling.record(now.elapsed());
        updates.into_iter().for_each(|(submission, update)| submission.updates.do_send(update));
    }

    fn end(&mut self, id: SequenceId, reason: &str) {
        let Some(tracked) = self.sequences.remove(&id) else { return };
        self.scheduler.remove(id);
        self.executor.send(Order::Forget(id)).ok();
        self.metrics.requests.ended(&tracked.timeline, Instant::now(), reason);
    }

    fn give_up(cause: &str, context: &mut Context<Self>) {
        tracing::error!("the engine has stopped: {cause}");
        context.terminate();
    }
}

impl Actor for SchedulerActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(WATCH_INTERVAL, |actor, context| {
            if actor.step_began.is_some_and(|began| began.elapsed() > actor.step_timeout) {
                Self::give_up("a step took longer than --step-timeout", context);
            }
        });
    }
}

impl Handler<Submit> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, Submit(submission, sequences): Submit, _: &mut Context<Self>) {
        if self.shut_down {
            return submission.updates.do_send(Update { choice: 0, outcome: Err(Failure::ShuttingDown) });
        }
        let submission = Arc::new(submission);
        let (request, tenant) = (&submission.request, &submission.ticket.tenant);
        self.tenants.entry(tenant.id).or_insert_with(|| Arc::clone(tenant));
        for (choice, id) in sequences.map(SequenceId).enumerate() {
            let (prompt, max_tokens) = (Arc::clone(request.prompt_of(choice)), request.max_tokens_of(choice));
            let timeline = Timeline::new(request.arrived, prompt.len(), max_tokens);
            self.sequences.insert(id, Tracked { submission: Arc::clone(&submission), choice, timeline });
            self.scheduler.add(NewSequence {
                id,
                tenant: tenant.id,
                priority: request.priority,
                prompt,
                max_tokens,
                scope: request.cache_scope,
                scores_prompt: request.prompt_logprobs.is_some(),
            });
        }
        self.step_if_idle();
    }
}

impl Handler<Abandon> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, Abandon(sequences): Abandon, _: &mut Context<Self>) {
        sequences.for_each(|id| self.end(SequenceId(id), "abort"));
        self.step_if_idle();
    }
}

impl Handler<ShutDown> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, _: ShutDown, _: &mut Context<Self>) {
        self.shut_down = true;
        for Tracked { submission, choice, .. } in self.sequences.values() {
            submission.updates.do_send(Update { choice: *choice, outcome: Err(Failure::ShuttingDown) });
        }
    }
}

impl Handler<ExecutorNews> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, news: ExecutorNews, context: &mut Context<Self>) {
        match news {
            ExecutorNews::StepDone(outcomes) => self.finish_step(outcomes),
            ExecutorNews::Stopped(cause) => Self::give_up(cause, context),
        }
    }
}
