//! Generates a tenant's requests from a seed.

use std::time::Duration;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::prompts;
use crate::scenario::{Kind, Scenario, Tenant, WORDS_MARK};

#[derive(Clone)]
pub struct Job<'a> {
    pub kind: &'a Kind,
    pub prompt: String,
    /// The user's messages after `prompt`.
    pub further_turns: Vec<String>,
    pub seed: u32,
    /// The time at which the request is to be sent, counted from the round's start.
    pub due: Duration,
    pub leave_after: Option<Duration>,
    /// A fresh salt bypasses the prefix cache, so the server recomputes a prompt that it has seen before.
    pub cache_salt: Option<String>,
}

impl Job<'_> {
    /// Yields the requests of the job's conversation, in order.
    pub fn turns(&self) -> impl Iterator<Item = Self> {
        (0..=self.further_turns.len())
            .map(|turn| Self { further_turns: self.further_turns[..turn].to_vec(), ..self.clone() })
    }

    /// Returns the chat. Its assistant always says the same, so that every server gets the same prompts.
    pub fn messages(&self) -> Value {
        let user = |text| json!({"role": "user", "content": text});
        let turn = |text| [json!({"role": "assistant", "content": "I will look that up."}), user(text)];
        [user(&self.prompt)].into_iter().chain(self.further_turns.iter().flat_map(turn)).collect()
    }
}

pub struct Jobs<'a> {
    kinds: Vec<&'a Kind>,
    context: usize,
    rate: Option<f64>,
    due_seconds: f64,
    /// The first job of the current group, and the number of jobs that are still to repeat it.
    group: Option<(Job<'a>, usize)>,
    random: ChaCha8Rng,
}

impl<'a> Jobs<'a> {
    /// Returns an endless iterator of jobs. `context` is the server's context length, in tokens.
    pub fn new(scenario: &'a Scenario, tenant: &Tenant, rate: Option<f64>, context: usize, seed: u64) -> Self {
        let kinds = scenario.kinds.iter().filter(|kind| tenant.sends(kind)).collect();
        Self {
            kinds,
            context,
            rate,
            due_seconds: tenant.start_after,
            group: None,
            random: ChaCha8Rng::seed_from_u64(seed),
        }
    }
}

impl<'a> Iterator for Jobs<'a> {
    type Item = Job<'a>;

    fn next(&mut self) -> Option<Job<'a>> {
        let random = &mut self.random;
        // We clear the top bit, because some servers take the highest values to mean no seed.
        let seed = |random: &mut ChaCha8Rng| random.random::<u32>() >> 1;
        if let Some((first, left @ 1..)) = &mut self.group {
            *left -= 1;
            return Some(Job { seed: seed(random), ..first.clone() });
        }
        let kind = *self.kinds.choose_weighted(random, |kind| kind.weight).ok()?;
        let count = kind.fill.map_or(kind.words, |share| (share * self.context as f64) as usize);
        let gap = -(1.0 - random.random::<f64>()).ln();
        self.due_seconds += self.rate.map_or(0.0, |rate| gap / rate);
        let job = Job {
            kind,
            prompt: kind.prompt.replace(WORDS_MARK, &prompts::words(count, random)),
            further_turns: (0..kind.further_turns).map(|_| prompts::words(kind.turn_words, random)).collect(),
            seed: seed(random),
            due: Duration::from_secs_f64(self.due_seconds),
            leave_after: kind.leave_within.map(|most| Duration::from_secs_f64(most * random.random::<f64>())),
            cache_salt: kind.cold.then(|| format!("cold-{:x}", random.random::<u64>())),
        };
        self.group = kind.group.map(|size| (job.clone(), size.get() - 1));
        Some(job)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_shares_its_prompt_and_each_turn_extends_the_one_before() {
        let scenario = Scenario::load("rollout-group").unwrap();
        let jobs = Vec::from_iter(Jobs::new(&scenario, &scenario.tenants[0], None, 0, 1).take(32));
        assert!(jobs.chunk_by(|a, b| a.prompt == b.prompt && a.seed != b.seed).map(<[_]>::len).eq([16, 16]));

        let scenario = Scenario::load("agents").unwrap();
        let job = Jobs::new(&scenario, &scenario.tenants[0], None, 0, 1).next().unwrap();
        let chats = Vec::from_iter(job.turns().map(|turn| turn.messages().as_array().unwrap().clone()));
        assert!(chats.iter().map(Vec::len).eq([1, 3, 5, 7]));
        assert!(chats.windows(2).all(|pair| pair[1].starts_with(&pair[0])));
    }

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
