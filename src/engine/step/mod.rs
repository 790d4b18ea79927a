//! The half of the engine that runs the model. A step is three calls on the [`ModelExecutor`]: prepare, launch and
//! collect.

mod data;
mod division;
mod dump;
mod executor;
mod guarded;
mod images;
mod pooling;
mod prompt_scoring;
mod protocol;
mod sequence;
mod timing;

pub use data::{StartedSequence, StepInput, StepOutput};
pub use executor::ModelExecutor;
pub use guarded::GuardedExecutor;
pub use protocol::{EngineDead, Executor, ExecutorReply, ExecutorRequest, StepOutcome};
pub use timing::StepTimes;
