//! The thread that runs the executor, and keeps a step's faults from spreading.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use actix::{Message, Recipient};
use crossbeam_channel::{Receiver, Sender};
use tokio::sync::oneshot;

use super::accounting::StepAccounts;
use super::controls::ControlOutcome;
use crate::backend::{self, Backend};
use crate::engine::{
    Executor, Failure, LogitDump, NewWeights, Progress, SequenceId, StepCost, StepInput, TenantId, run_step,
};

pub enum ExecutorCommand {
    Step(StepInput),
    /// Steps begin again, after a time without requests or a pause.
    Wake,
    Forget(SequenceId),
    ForgetTenant(TenantId),
    Swap(WeightSwap),
}

pub struct WeightSwap {
    pub weights: NewWeights,
    /// Counts the requests that were in flight.
    pub requests: usize,
    /// No step has run since then.
    pub began: Instant,
    pub done: oneshot::Sender<ControlOutcome>,
}

#[derive(Default)]
pub struct StepResults {
    /// There is an entry for each sequence in the step's plan, but one that ended since may be left out.
    pub results: Vec<(SequenceId, Result<Progress, Failure>)>,
    pub cost: StepCost,
}

impl StepResults {
    fn ended(&self) -> Vec<SequenceId> {
        let goes_on = |result: &Result<Progress, _>| result.as_ref().is_ok_and(|progress| progress.finish.is_none());
        self.results.iter().filter(|(_, result)| !goes_on(result)).map(|(id, _)| *id).collect()
    }
}

/// What the executor's thread reports to the scheduler's actor.
#[derive(Message)]
#[rtype(result = "()")]
pub enum ExecutorEvent {
    StepDone(StepResults),
    /// The thread takes no more commands.
    Stopped(StopCause),
}

#[derive(Debug, thiserror::Error)]
pub enum StopCause {
    #[error("the model failed its first pass")]
    FirstPassFailed,
    #[error("a step failed, and the model no longer computes what it did at start-up")]
    Corrupted,
    #[error("the executor panicked outside a step")]
    Panicked,
    #[error("a step took longer than --step-timeout")]
    Hung,
}

pub struct ExecutorThread<B: Backend> {
    pub executor: Executor<B>,
    pub dump: Option<LogitDump>,
    pub accounts: StepAccounts,
}

impl<B: Backend> ExecutorThread<B> {
    /// Starts the thread. It ends when the returned sender is dropped, or when the model can't be trusted any more.
    pub fn spawn(mut self, events: Recipient<ExecutorEvent>) -> Sender<ExecutorCommand> {
        let (sender, commands) = crossbeam_channel::unbounded();
        let serve = move || {
            let served = catch_unwind(AssertUnwindSafe(|| self.serve(&commands, &events)));
            if let Err(cause) = served.unwrap_or(Err(StopCause::Panicked)) {
                events.do_send(ExecutorEvent::Stopped(cause));
            }
        };
        std::thread::Builder::new().name("executor".to_owned()).spawn(serve).expect("a thread for the executor");
        sender
    }

    fn serve(
        &mut self,
        commands: &Receiver<ExecutorCommand>,
        events: &Recipient<ExecutorEvent>,
    ) -> Result<(), StopCause> {
        let mut healthy = self.probe().ok_or(StopCause::FirstPassFailed)?;
        for command in commands {
            match command {
                ExecutorCommand::Wake => self.executor.discard_traffic(),
                ExecutorCommand::Forget(id) => self.executor.forget(id),
                ExecutorCommand::ForgetTenant(tenant) => self.executor.forget_tenant(tenant),
                ExecutorCommand::Swap(WeightSwap { mut weights, requests, began, done }) => {
                    self.executor.swap_weights(&mut weights);
                    healthy = std::mem::take(&mut weights.probe);
                    self.accounts.metrics.training.swap_time.record(began.elapsed());
                    done.send(ControlOutcome { requests, _unused: Some(weights) }).ok();
                }
                ExecutorCommand::Step(input) if !self.executor.has_work_in(&input) => {
                    events.do_send(ExecutorEvent::StepDone(StepResults::default()));
                }
                ExecutorCommand::Step(input) => {
                    let results = self.guarded_step(input, &healthy)?;
                    let ended = results.ended();
                    events.do_send(ExecutorEvent::StepDone(results));
                    // The next step may have been planned with them in it.
                    ended.into_iter().for_each(|id| self.executor.forget(id));
                }
            }
        }
        Ok(())
    }

    fn probe(&mut self) -> Option<Vec<u8>> {
        catch_unwind(AssertUnwindSafe(|| self.executor.probe())).ok()?.ok()
    }

    /// Runs a step. If it fails, so do its sequences, and the model must still give the `healthy` logits. The cache
    /// publishes pages only for work that succeeded, so a failed step leaves it sound.
    fn guarded_step(&mut self, input: StepInput, healthy: &[u8]) -> Result<StepResults, StopCause> {
        let ids = input.sequence_ids();
        let failure = match catch_unwind(AssertUnwindSafe(|| self.step(input))) {
            Ok(Ok(results)) => return Ok(results),
            Ok(Err(error)) => Failure::Backend(Arc::new(error)),
            Err(_) => Failure::Panic,
        };
        self.accounts.metrics.server.failed_steps.increment(1);
        if self.probe().as_deref() != Some(healthy) {
            return Err(StopCause::Corrupted);
        }
        Ok(StepResults {
            results: ids.into_iter().map(|id| (id, Err(failure.clone()))).collect(),
            cost: StepCost::default(),
        })
    }

    fn step(&mut self, input: StepInput) -> backend::Result<StepResults> {
        let (mut output, times) = run_step(&mut self.executor, input)?;
        if let Some(dump) = &self.dump {
            dump.write_step(&mut self.executor, &mut output)?;
        }
        self.accounts.record(&output, &times);
        if !output.scored_prompts {
            self.accounts.metrics.drafts.set_step_costs(|rows| self.executor.expected_step_seconds(rows));
        }
        let results = output.sequences.into_iter().map(|sequence| (sequence.id, sequence.result)).collect();
        Ok(StepResults { results, cost: times.cost })
    }
}
