//! Carries out the core's requests, and recovers from a step that panics or fails.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;

use super::data::StepInput;
use super::dump::LogitDump;
use super::executor::ModelExecutor;
use super::protocol::{EngineDead, Executor, ExecutorReply, ExecutorRequest, StepOutcome};
use super::timing::run_step;
use crate::backend::{self, Backend, HostLogits};
use crate::engine::ids::SequenceId;
use crate::engine::output::Failure;

pub struct GuardedExecutor<B: Backend> {
    model: ModelExecutor<B>,
    dump: Option<LogitDump>,
    /// The health probe's logits, as recorded when the served weights were loaded.
    healthy_logits: Vec<u8>,
    /// These sequences ended in the last step. They are dropped before the next request, so that the step's reply
    /// doesn't wait for that.
    ended: Vec<SequenceId>,
}

impl<B: Backend> GuardedExecutor<B> {
    pub(in crate::engine) fn new(model: ModelExecutor<B>, dump_folder: Option<PathBuf>) -> Self {
        let dump = dump_folder.map(|folder| LogitDump { folder, layout: model.layout() });
        Self { model, dump, healthy_logits: Vec::new(), ended: Vec::new() }
    }

    fn handle(&mut self, request: ExecutorRequest) -> Result<Option<ExecutorReply>, EngineDead> {
        // With async scheduling, the next step may still list these sequences.
        for id in self.ended.drain(..) {
            self.model.forget(id);
        }
        match request {
            ExecutorRequest::RecordProbe => self.healthy_logits = self.probe().ok_or(EngineDead::FirstPassFailed)?,
            ExecutorRequest::Wake => self.model.discard_traffic(),
            ExecutorRequest::Forget(id) => self.model.forget(id),
            ExecutorRequest::ForgetTenant(tenant) => self.model.forget_tenant(tenant),
            ExecutorRequest::Step(input) => return Ok(Some(ExecutorReply::Step(self.guarded_step(input)?))),
            ExecutorRequest::SwapWeights(mut weights) => {
                self.model.swap_weights(&mut weights);
                self.healthy_logits = std::mem::take(&mut weights.probe);
                return Ok(Some(ExecutorReply::WeightsSwapped { old: weights }));
            }
        }
        Ok(None)
    }

    fn probe(&mut self) -> Option<Vec<u8>> {
        catch_unwind(AssertUnwindSafe(|| self.model.probe())).ok()?.ok()
    }

    /// Runs a step. If the step fails, its sequences fail, and the engine continues only if the health probe still
    /// gives the same logits. The prefix cache takes pages only from successful steps, so it stays valid.
    fn guarded_step(&mut self, input: StepInput) -> Result<StepOutcome, EngineDead> {
        if !self.model.has_work_in(&input) {
            return Ok(StepOutcome::Skipped);
        }
        let sequences = input.sequence_ids();
        let failure = match catch_unwind(AssertUnwindSafe(|| self.step(input))) {
            Ok(Ok(outcome)) => return Ok(outcome),
            Ok(Err(error)) => Failure::Backend(Arc::new(error)),
            Err(_) => Failure::Panic,
        };
        if self.probe().as_ref() != Some(&self.healthy_logits) {
            return Err(EngineDead::Corrupted);
        }
        self.ended.clone_from(&sequences);
        Ok(StepOutcome::Failed { sequences, failure })
    }

    fn step(&mut self, input: StepInput) -> backend::Result<StepOutcome> {
        let (mut output, times) = run_step(&mut self.model, input)?;
        if let Some(dump) = &self.dump {
            dump.write_step(&mut self.model, &mut output)?;
        }
        for sequence in &output.sequences {
            let goes_on = sequence.result.as_ref().is_ok_and(|progress| progress.finish.is_none());
            if !goes_on {
                self.ended.push(sequence.id);
            }
        }
        Ok(StepOutcome::Ran { output, times })
    }
}

impl<B: Backend> Executor for GuardedExecutor<B> {
    fn execute(&mut self, request: ExecutorRequest) -> Result<Option<ExecutorReply>, EngineDead> {
        let handled = catch_unwind(AssertUnwindSafe(|| self.handle(request)));
        handled.unwrap_or(Err(EngineDead::Panicked))
    }

    fn drafter_names(&self) -> Vec<&'static str> {
        self.model.drafter_names()
    }

    fn expected_step_seconds(&self, rows: usize) -> f64 {
        self.model.expected_step_seconds(rows)
    }

    fn host_logits(&mut self) -> backend::Result<HostLogits<'_>> {
        self.model.host_logits()
    }
}
