//! The messages between the engine's core and its executor.

use super::data::{StepInput, StepOutput};
use super::timing::StepTimes;
use crate::backend::{self, HostLogits};
use crate::engine::ids::{SequenceId, TenantId};
use crate::engine::load::NewWeights;
use crate::engine::output::Failure;

pub enum ExecutorRequest {
    /// Runs a fixed input through the model and keeps its logits, against which the model is checked after a fault.
    RecordProbe,
    /// Says that steps begin again, so that the idle time before them isn't counted as a gap between steps.
    Wake,
    Step(StepInput),
    /// Drops the state of a sequence that has ended.
    Forget(SequenceId),
    ForgetTenant(TenantId),
    SwapWeights(NewWeights),
}

pub enum ExecutorReply {
    Step(StepOutcome),
    WeightsSwapped { old: NewWeights },
}

#[expect(clippy::large_enum_variant, reason = "Nearly every outcome is the large one.")]
pub enum StepOutcome {
    /// A sequence that has ended since the step was scheduled is left out of `output`.
    Ran { output: StepOutput, times: StepTimes },
    /// The step panicked or the back end failed, and the model is still sound. A sequence may be listed twice.
    Failed { sequences: Vec<SequenceId>, failure: Failure },
    /// All the step's sequences ended after it was scheduled.
    Skipped,
}

/// Says why an engine can't go on.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum EngineDead {
    #[error("the model failed its first pass")]
    FirstPassFailed,
    #[error("a step failed, and the model no longer computes what it did at start-up")]
    Corrupted,
    #[error("the executor panicked outside a step")]
    Panicked,
}

/// Runs a model on a back end whose type it hides.
pub trait Executor: Send {
    /// Carries out a request. Only a step and a weight swap have a reply. After an error, don't call this again.
    fn execute(&mut self, request: ExecutorRequest) -> Result<Option<ExecutorReply>, EngineDead>;

    /// Returns the drafters' names, in the order of the indices in a step's output.
    fn drafter_names(&self) -> Vec<&'static str>;

    /// Estimates the seconds that a step of `rows` takes, from the steps so far.
    fn expected_step_seconds(&self, rows: usize) -> f64;

    /// Brings the last step's logits to the host.
    fn host_logits(&mut self) -> backend::Result<HostLogits<'_>>;
}
