//! Generates a tenant's requests from a seed.

use std::time::Duration;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::prompts;
use crate::scenario::{Kind, Scenario, Tenant, WORDS_MARK};

#[derive(Clone)]
pub struct Job<'a> {
    pub kind: &'a Kind,
    pub prompt: String,
    pub seed: u32,
    /// The time at which the request is to be sent, counted from the round's start.
    pub due: Duration,
    pub leave_after: Option<Duration>,
    /// A fresh salt bypasses the prefix cache, so the server recomputes a prompt that it has seen before.
    pub cache_salt: Option<String>,
}

pub struct Jobs<'a> {
    kinds: Vec<&'a Kind>,
    context: usize,
    rate: Option<f64>,
    due_seconds: f64,
    random: ChaCha8Rng,
}

impl<'a> Jobs<'a> {
    /// Returns an endless iterator of jobs. `context` is the server's context length, in tokens.
    pub fn new(scenario: &'a Scenario, tenant: &Tenant, rate: Option<f64>, context: usize, seed: u64) -> Self {
        let kinds = scenario.kinds.iter().filter(|kind| tenant.sends(kind)).collect();
        Self { kinds, context, rate, due_seconds: tenant.start_after, random: ChaCha8Rng::seed_from_u64(seed) }
    }
}

impl<'a> Iterator for Jobs<'a> {
    type Item = Job<'a>;

    fn next(&mut self) -> Option<Job<'a>> {
        let random = &mut self.random;
        let kind = *self.kinds.choose_weighted(random, |kind| kind.weight).ok()?;
        let count = kind.fill.map_or(kind.words, |share| (share * self.context as f64) as usize);
        let gap = -(1.0 - random.random::<f64>()).ln();
        self.due_seconds += self.rate.map_or(0.0, |rate| gap / rate);
        Some(Job {
            kind,
            prompt: kind.prompt.replace(WORDS_MARK, &prompts::words(count, random)),
            // We clear the top bit, because some servers take the highest values to mean no seed.
            seed: random.random::<u32>() >> 1,
            due: Duration::from_secs_f64(self.due_seconds),
            leave_after: kind.leave_within.map(|most| Duration::from_secs_f64(most * random.random::<f64>())),
            cache_salt: kind.cold.then(|| format!("cold-{:x}", random.random::<u64>())),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrivals_are_poisson_kinds_follow_their_weights_and_a_seed_repeats() {
        let scenario = Scenario::load("mixed").unwrap();
        let jobs =
            |seed| Jobs::new(&scenario, &scenario.tenants[0], Some(10.0), 0, seed).take(8000).collect::<Vec<_>>();
        let first = jobs(1);
        assert!((first[7999].due.as_secs_f64() / 800.0 - 1.0).abs() < 0.04);
        let long_gaps = first.windows(2).filter(|pair| (pair[1].due - pair[0].due).as_secs_f64() > 0.1).count();
        assert!((long_gaps as f64 / 8000.0 - (-1.0_f64).exp()).abs() < 0.02);
        assert!((1850..2150).contains(&first.iter().filter(|job| job.kind.name == "greedy").count()));
        assert!(jobs(1)[99].prompt == first[99].prompt && jobs(2)[99].prompt != first[99].prompt);
    }
}
