//! Drives the scheduler: sends one step at a time to the executor, and each result on to its request.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use actix::{Actor, ActorContext, Context, Handler, Message, Recipient};
use crossbeam_channel::Sender;

use super::events::Failure;
use super::request::GenerationRequest;
use super::step::{Joining, Order, Progress, StepDone};
use crate::scheduler::{NewSequence, Scheduler, SequenceId};
use crate::telemetry::{Metrics, Timeline};

#[derive(Message)]
#[rtype(result = "()")]
pub struct Submit {
    pub request: Arc<GenerationRequest>,
    /// One for each choice.
    pub sequences: Range<u64>,
    pub updates: Recipient<Update>,
}

/// Ends those of these sequences that still run or wait.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Abandon(pub Range<u64>);

#[derive(Message)]
#[rtype(result = "()")]
pub struct Update {
    pub choice: usize,
    pub outcome: Result<Progress, Failure>,
}

struct Tracked {
    request: Arc<GenerationRequest>,
    choice: usize,
    updates: Recipient<Update>,
    timeline: Timeline,
}

pub struct SchedulerActor {
    scheduler: Scheduler,
    executor: Sender<Order>,
    stepping: bool,
    sequences: HashMap<SequenceId, Tracked>,
    metrics: Arc<Metrics>,
}

impl SchedulerActor {
    pub fn new(scheduler: Scheduler, executor: Sender<Order>, metrics: Arc<Metrics>) -> Self {
        Self { scheduler, executor, stepping: false, sequences: HashMap::new(), metrics }
    }

    fn step_if_idle(&mut self, context: &mut Context<Self>) {
        if let Some(plan) = (!self.stepping).then(|| self.scheduler.plan()).flatten() {
            let now = Instant::now();
            let mut joining = Vec::new();
            for &(id, cached_tokens) in &plan.started {
                let tracked = self.sequences.get_mut(&id).expect("planned sequences are tracked");
                self.metrics.requests.started(&mut tracked.timeline, now, cached_tokens);
                joining.push(Joining {
                    id,
                    request: Arc::clone(&tracked.request),
                    choice: tracked.choice,
                    cached_tokens,
                });
            }
            self.metrics.queue.preempted(plan.preempted);
            self.stepping = true;
            if self.executor.send(Order::Step { joining, plan }).is_err() {
                context.stop();
            }
        }
        let load = self.scheduler.load();
        self.metrics.queue.set(load.running, load.waiting, load.pages_in_use);
    }

    fn end(&mut self, id: SequenceId, reason: &str) {
        let Some(tracked) = self.sequences.remove(&id) else { return };
        self.scheduler.remove(id);
        self.executor.send(Order::Forget(id)).ok();
        self.metrics.requests.ended(&tracked.timeline, Instant::now(), reason);
    }
}

impl Actor for SchedulerActor {
    type Context = Context<Self>;
}

/// However the actor ends, a panic included, no request is left waiting.
impl Drop for SchedulerActor {
    fn drop(&mut self) {
        for Tracked { choice, updates, .. } in self.sequences.values() {
            updates.do_send(Update { choice: *choice, outcome: Err(Failure::new("the engine has stopped")) });
        }
    }
}

impl Handler<Submit> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, Submit { request, sequences, updates }: Submit, context: &mut Context<Self>) {
        for (choice, id) in sequences.map(SequenceId).enumerate() {
            let (prompt, max_tokens) = (request.prompt_of(choice).to_vec(), request.max_tokens_of(choice));
            let timeline = Timeline::new(request.arrived, prompt.len(), max_tokens);
            self.sequences
                .insert(id, Tracked { request: Arc::clone(&request), choice, updates: updates.clone(), timeline });
            let scores_prompt = request.prompt_logprobs.is_some();
            self.scheduler.add(NewSequence { id, prompt, max_tokens, scope: request.cache_scope, scores_prompt });
        }
        self.step_if_idle(context);
    }
}

impl Handler<Abandon> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, Abandon(sequences): Abandon, context: &mut Context<Self>) {
        sequences.for_each(|id| self.end(SequenceId(id), "abort"));
        self.step_if_idle(context);
    }
}

impl Handler<StepDone> for SchedulerActor {
    type Result = ();

    fn handle(&mut self, StepDone(outcomes): StepDone, context: &mut Context<Self>) {
        let now = Instant::now();
        let mut updates = Vec::new();
        for (id, outcome) in outcomes {
            // It may have been abandoned while the step ran.
            let Some(tracked) = self.sequences.get_mut(&id) else { continue };
            let (recipient, choice) = (tracked.updates.clone(), tracked.choice);
            match &outcome {
                Ok(progress) => {
                    let tokens: Vec<u32> = progress.emitted.iter().map(|token| token.id).collect();
                    self.scheduler.advance(id, &tokens);
                    self.metrics.requests.emitted(&mut tracked.timeline, now, tokens.len());
                    progress.finish.iter().for_each(|finish| self.end(id, finish.reason()));
                }
                Err(failure) => {
                    tracing::error!(request = tracked.request.id, "{failure}");
                    self.end(id, "error");
                }
            }
            updates.push((recipient, Update { choice, outcome }));
        }
        // The model starts its next step before any text is made.
        self.stepping = false;
        self.step_if_idle(context);
        updates.into_iter().for_each(|(recipient, update)| recipient.do_send(update));
    }
}
