//! Calls a step's three parts with a clock around each.

use std::time::{Duration, Instant};

use super::data::{StepInput, StepOutput};
use super::executor::Executor;
use crate::backend::{self, Backend};
use crate::sampling::DecideTimes;

pub struct StepTimes {
    pub draft: Duration,
    pub forward: Duration,
    pub sample: Duration,
    pub logprobs: Duration,
}

/// Runs a whole step, and tells the executor what it cost.
pub fn run_step<B: Backend>(executor: &mut Executor<B>, input: StepInput) -> backend::Result<(StepOutput, StepTimes)> {
    executor.add_sequences(input.started);
    let start = Instant::now();
    let prepared = executor.prepare(input.plan);
    let launched_at = Instant::now();
    let launched = executor.launch(prepared);
    let output = executor.collect(launched)?;
    let model_time = launched_at.elapsed();

    // Scoring takes time that a step's count of rows doesn't explain.
    if !output.scored_prompts {
        executor.record_step_time(output.rows(), model_time);
    }
    let DecideTimes { sample, logprobs } = output.decide_times;
    let forward = model_time.saturating_sub(sample + logprobs);
    Ok((output, StepTimes { draft: launched_at - start, forward, sample, logprobs }))
}
