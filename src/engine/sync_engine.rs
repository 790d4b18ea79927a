//! Drives both halves of an engine on the calling thread.

use std::collections::HashMap;
use std::sync::Arc;

use super::cache::CacheEvent;
use super::control::{
    Command, CommandId, CommandOutcome, EngineCore, Event, Pause, Paused, SequenceEvent, UpdateError, Updater,
};
use super::ids::SequenceId;
use super::info::ModelInfo;
use super::load::open_base_model;
use super::request::ValidRequest;
use super::scheduler::Load;
use super::step::{EngineDead, Executor, ExecutorReply, ExecutorRequest, StepOutcome};
use super::version::WeightVersion;
use crate::backend::{self, HostLogits};
use crate::checkpoint::Checkpoint;

pub struct EngineParts {
    pub info: Arc<ModelInfo>,
    pub core: EngineCore,
    pub executor: Box<dyn Executor>,
    /// It is `None` unless the model was loaded to take updates.
    pub updater: Option<Updater>,
}

pub struct StepReport {
    /// The number of tokens that went through the model.
    pub rows: usize,
    /// What happened to each sequence since the last report, in order.
    pub sequences: Vec<SequenceEvent>,
}

/// An engine as a library. Submit requests, and call [`Self::step`] until it returns `None`.
///
/// A command such as a pause or an update takes effect before its method returns. What it does to sequences is in the
/// next step's report.
pub struct Engine {
    parts: EngineParts,
    death: Option<EngineDead>,
    next_sequence: SequenceId,
    unreported: Vec<SequenceEvent>,
    outcomes: HashMap<CommandId, CommandOutcome>,
}

impl Engine {
    pub(super) fn new(parts: EngineParts) -> Self {
        Self { parts, death: None, next_sequence: SequenceId(0), unreported: Vec::new(), outcomes: HashMap::new() }
    }

    /// Returns the model's information, which is needed to make a request and to read its reply.
    pub fn info(&self) -> &Arc<ModelInfo> {
        &self.parts.info
    }

    /// Returns the version of the weights that the next step will have.
    pub fn version(&self) -> &Arc<WeightVersion> {
        self.parts.core.version()
    }

    /// Queues a request, and returns the id of its first choice. The ids of the others follow it.
    pub fn submit(&mut self, request: Arc<ValidRequest>) -> Result<SequenceId, Paused> {
        let first = self.next_sequence;
        self.parts.core.submit(first, &request)?;
        self.next_sequence = first.of_choice(request.choices());
        Ok(first)
    }

    /// See [`EngineCore::start_cache_events`].
    pub fn start_cache_events(&mut self) {
        self.parts.core.start_cache_events();
    }

    /// Returns the changes of the prefix cache since the last call.
    pub fn take_cache_events(&mut self) -> Vec<CacheEvent> {
        self.parts.core.take_cache_events()
    }

    /// Ends a sequence whose reply nobody wants. It is in no further report.
    pub fn cancel(&mut self, id: SequenceId) {
        self.parts.core.cancel(id);
        self.unreported.retain(|event| event.id != id);
    }

    /// Cancels the `count` choices of the request whose first sequence is `first`.
    pub fn cancel_choices(&mut self, first: SequenceId, count: usize) {
        for choice in 0..count {
            self.cancel(first.of_choice(choice));
        }
    }

    /// Runs one step. Returns `None` if there is nothing to run or to report, because the engine is idle or paused.
    ///
    /// A step that panics or fails ends its own sequences, and the engine goes on. An error means that it can't.
    pub fn step(&mut self) -> Result<Option<StepReport>, EngineDead> {
        if let Some(cause) = self.death {
            return Err(cause);
        }
        while self.parts.core.schedule() {}
        let mut rows = None;
        while rows.is_none()
            && let Some(request) = self.parts.core.next_executor_request()
        {
            rows = self.execute(request)?;
        }
        if rows.is_none() && self.unreported.is_empty() {
            return Ok(None);
        }
        Ok(Some(StepReport { rows: rows.unwrap_or(0), sequences: std::mem::take(&mut self.unreported) }))
    }

    /// Counts the running and the waiting sequences, and the pages that they hold.
    pub fn load(&self) -> Load {
        self.parts.core.scheduler.load()
    }

    /// Brings the last step's logits to the host.
    pub fn host_logits(&mut self) -> backend::Result<HostLogits<'_>> {
        self.parts.executor.host_logits()
    }

    /// Stops all steps, or only the admission of requests, until [`Self::resume`].
    pub fn pause(&mut self, pause: Pause) -> Result<(), EngineDead> {
        self.run_command(Command::Pause(pause)).map(drop)
    }

    /// Ends a pause.
    pub fn resume(&mut self) -> Result<(), EngineDead> {
        self.run_command(Command::Resume).map(drop)
    }

    /// Serves the checkpoint's weights from the next step on. Running sequences are computed again, and then go on.
    pub fn update_weights(&mut self, checkpoint: &Checkpoint, label: Option<String>) -> Result<(), UpdateError> {
        let update = self.updater()?.load_weights(checkpoint, label)?;
        self.run_command(Command::UpdateWeights { update, aborts: false })?;
        Ok(())
    }

    /// Loads the weights that the engine started with again, from the same source.
    pub fn reload_first_weights(&mut self) -> Result<(), UpdateError> {
        let checkpoint = open_base_model(&self.info().source)?;
        let label = self.info().first_version.label.clone();
        self.update_weights(&checkpoint, Some(label))
    }

    /// Loads an adapter under `name`, in place of any other. Requests find it in [`ModelInfo::adapters`].
    pub fn load_adapter(&mut self, name: &str, checkpoint: &Checkpoint) -> Result<(), UpdateError> {
        let updater = self.updater()?;
        let adapter = updater.load_adapter(name, checkpoint, true)?;
        updater.adapters().insert(adapter);
        Ok(())
    }

    /// Carries out any command, such as an abort or a reset of the prefix cache.
    pub fn run_command(&mut self, command: Command) -> Result<CommandOutcome, EngineDead> {
        if let Some(cause) = self.death {
            return Err(cause);
        }
        let id = self.parts.core.enqueue(command);
        loop {
            self.parts.core.run_commands();
            self.collect_events();
            if let Some(outcome) = self.outcomes.remove(&id) {
                return Ok(outcome);
            }
            // The command waits for a step that is in flight, for a swap of weights, or for the requests to finish.
            match self.parts.core.next_executor_request() {
                Some(request) => _ = self.execute(request)?,
                None => assert!(self.parts.core.schedule(), "a command waits only while there is work"),
            }
        }
    }

    fn updater(&mut self) -> Result<&mut Updater, UpdateError> {
        self.parts.updater.as_mut().ok_or(UpdateError::TakesNoUpdates)
    }

    /// Passes a request to the executor, and its reply to the core. If it was a step, returns the step's rows.
    fn execute(&mut self, request: ExecutorRequest) -> Result<Option<usize>, EngineDead> {
        let reply = self.parts.executor.execute(request).inspect_err(|&cause| self.death = Some(cause))?;
        let Some(reply) = reply else { return Ok(None) };
        let rows = match &reply {
            ExecutorReply::Step(StepOutcome::Ran { output, .. }) => Some(output.rows()),
            ExecutorReply::Step(_) => Some(0),
            ExecutorReply::WeightsSwapped { .. } => None,
        };
        self.parts.core.handle_reply(reply);
        self.collect_events();
        Ok(rows)
    }

    fn collect_events(&mut self) {
        while let Some(event) = self.parts.core.next_event() {
            match event {
                Event::Sequence(event) => self.unreported.push(event),
                Event::CommandDone(id, outcome) => drop(self.outcomes.insert(id, outcome)),
            }
        }
    }
}
