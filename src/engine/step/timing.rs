//! Runs and times the parts of a step.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::data::{StepInput, StepOutput};
use super::executor::ModelExecutor;
use crate::backend::{self, Backend};
use crate::engine::scheduler::StepCost;
use crate::sampling::SampleTimes;

#[derive(Default)]
pub struct StepTimes {
    /// The time in the vision tower.
    pub encode: Duration,
    pub draft: Duration,
    pub forward: Duration,
    /// This includes setting up the samplers and grammars of the sequences that start.
    pub sample: Duration,
    pub logprobs: Duration,
    pub cost: StepCost,
}

/// Runs a whole step, and tells the executor what it cost.
pub fn run_step<B: Backend>(
    executor: &mut ModelExecutor<B>,
    input: StepInput,
) -> backend::Result<(StepOutput, StepTimes)> {
    let mut tenants: HashMap<_, Duration> = HashMap::new();
    for started in input.started {
        let tenant = started.request.tenant;
        let start = Instant::now();
        executor.add_sequence(started, &input.version);
        *tenants.entry(tenant).or_default() += start.elapsed();
    }
    let setup = tenants.values().sum::<Duration>();
    let mut encode = Duration::ZERO;
    let mut encoded_tiles = 0;
    for work in &input.plan.work {
        let start = Instant::now();
        if let Some((tenant, tiles)) = executor.encode_images(work)? {
            let time = start.elapsed();
            *tenants.entry(tenant).or_default() += time;
            encode += time;
            encoded_tiles += tiles;
        }
    }
    let start = Instant::now();
    let prepared = executor.prepare(input.plan);
    let launched_at = Instant::now();
    let launched = executor.launch(prepared);
    let output = StepOutput { encoded_tiles, ..executor.collect(launched, &input.version)? };
    let draft = launched_at - start;
    let model_time = launched_at.elapsed();

    // Scoring takes time that a step's count of rows doesn't explain.
    if !output.scored_prompts && output.rows() > 0 {
        executor.record_step_time(output.rows(), model_time);
    }
    let own_times = executor.time_divider.divide(&output, draft, model_time);
    for (sequence, time) in output.sequences.iter().zip(own_times) {
        *tenants.entry(sequence.tenant).or_default() += time;
    }
    let SampleTimes { sample, logprobs } = output.sample_times;
    let forward = model_time.saturating_sub(sample + logprobs);
    let cost = StepCost { base: executor.time_divider.base(), tenants };
    Ok((output, StepTimes { encode, draft, forward, sample: sample + setup, logprobs, cost }))
}
