//! The half of the engine that runs the model. A step is three calls on the [`Executor`]: prepare, launch and collect.

mod data;
mod division;
mod executor;
mod prompt_scoring;
mod sequence;
mod timing;

pub use data::{StartedSequence, StepInput, StepOutput};
pub use executor::Executor;
pub use sequence::SequenceState;
pub use timing::{StepTimes, run_step};
