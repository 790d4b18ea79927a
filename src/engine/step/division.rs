//! Divides a step's time among its sequences.
//!
//! Every forward pass takes a base time to read the weights, whatever its batch. No sequence is charged for that time.
//! The rest of the step's time is charged to the sequences that caused it.

use std::time::Duration;

use super::data::{SequenceOutput, StepOutput};

/// A pass with at most this many rows takes about the base time.
const FEW_ROWS: usize = 4;
/// If such a pass is slower than the estimated base time, the estimate rises by this fraction of the difference.
const BASE_RATE: f64 = 0.1;

pub struct TimeDivider {
    doubling_position: usize,
    base: Option<Duration>,
}

impl TimeDivider {
    pub fn new(doubling_position: usize) -> Self {
        Self { doubling_position, base: None }
    }

    pub fn base(&self) -> Duration {
        self.base.unwrap_or_default()
    }

    pub fn record_pass(&mut self, rows: usize, time: Duration) {
        self.base = match self.base {
            known if rows == 0 => known,
            Some(base) if rows <= FEW_ROWS && time > base => Some(base + (time - base).mul_f64(BASE_RATE)),
            known => Some(known.map_or(time, |base| base.min(time))),
        };
    }

    /// Returns the time to charge to each sequence. `draft` is the time spent drafting, and `model` is the time from
    /// the launch to the end of the step.
    pub fn divide(&mut self, output: &StepOutput, draft: Duration, model: Duration) -> Vec<Duration> {
        let sequences = &output.sequences;
        let total = |time: fn(&SequenceOutput) -> Duration| sequences.iter().map(time).sum::<Duration>();
        let search = total(|one| one.work.search_time);
        let scoring = total(|one| one.work.scoring_time);
        let sample =
            (output.sample_times.sample + output.sample_times.logprobs).saturating_sub(output.prompt_logprob_time);
        let pass = model.saturating_sub(sample + scoring);
        self.record_pass(output.rows(), pass);

        let mut times: Vec<_> = sequences.iter().map(|one| one.work.search_time + one.work.scoring_time).collect();
        let mut spread = |time: Duration, weight: &dyn Fn(&SequenceOutput) -> f64| {
            let all: f64 = sequences.iter().map(weight).sum();
            if all > 0.0 {
                for (own, sequence) in times.iter_mut().zip(sequences) {
                    *own += time.mul_f64(weight(sequence) / all);
                }
            }
        };
        spread(draft.saturating_sub(search), &|one| f64::from(one.work.may_draft));
        spread(sample, &|one| one.work.sample_time.as_secs_f64());
        // Attention makes a row cost more, the later its position.
        spread(pass.saturating_sub(self.base()), &|one| {
            one.rows as f64 * (self.doubling_position + one.work.first_position + one.rows / 2) as f64
        });
        times
    }
}
