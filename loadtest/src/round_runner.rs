//! Prepares each side, and runs their rounds in turn.

use std::thread;
use std::time::Instant;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::answers::Failure;
use crate::client::Client;
use crate::figure_names::FULL_STEP;
use crate::job::{Job, Jobs};
use crate::prompts;
use crate::round::{Round, Side};
use crate::scenario::{Kind, Route, Scenario, parse_toml};
use crate::scrape::Scrape;

/// Capacity is measured on this many requests at once.
const CAPACITY_REQUESTS: usize = 64;
/// A tenant's speed on an idle server is measured on this many requests, sent one after another.
const ALONE_REQUESTS: usize = 5;

pub struct RoundRunner(ChaCha8Rng);

impl RoundRunner {
    pub fn new(seed: u32) -> Self {
        Self(ChaCha8Rng::seed_from_u64(seed.into()))
    }

    /// Warms the server with one request, and measures what the scenario's rates and thresholds refer to.
    pub fn prepare<'a>(
        &mut self,
        name: &'a str,
        scenario: &'a Scenario,
        client: &'a Client,
    ) -> Result<Side<'a>, String> {
        let accounts = client.accounts.assign(&scenario.tenants).map_err(|cause| format!("{name}: {cause}"))?;
        let rates = scenario.tenants.iter().map(|tenant| tenant.rate).collect();
        let mut side =
            Side { name, scenario, client, accounts, rates, full_step: None, token_seconds_alone: Vec::new() };
        let _server = client.start_server()?;
        self.calibrate(&mut side).map_err(|failure| side.explain(&failure))?;
        Ok(side)
    }

    fn calibrate(&mut self, side: &mut Side) -> Result<(), Failure> {
        for (index, tenant) in side.scenario.tenants.iter().enumerate() {
            let mut jobs = side.jobs(index, self.0.random());
            warm_up(side, index, &mut jobs)?;
            let alone =
                side.scenario.needs(&format!("{}.slowdown", tenant.name)).then(|| time_alone(side, index, &mut jobs));
            side.token_seconds_alone.push(alone.transpose()?);
            if let Some(factor) = tenant.times_capacity {
                let start = Instant::now();
                let shared = &*side;
                let answered = thread::scope(|scope| {
                    let send = |job| scope.spawn(move || shared.send(index, &job, start).is_ok());
                    let requests: Vec<_> = jobs.take(CAPACITY_REQUESTS).map(send).collect();
                    requests.into_iter().filter_map(|request| request.join().ok()).filter(|&answered| answered).count()
                });
                side.rates[index] = Some(factor * answered.max(1) as f64 / start.elapsed().as_secs_f64());
            }
        }
        if side.scenario.needs(FULL_STEP) {
            side.full_step = self.time_full_step(side)?;
        }
        Ok(())
    }

    fn time_full_step(&mut self, side: &Side) -> Result<Option<f64>, Failure> {
        let Some(rows) = Scrape::take(side.client, &[], Instant::now()).sum("verirow_step_budget_rows", &[]) else {
            return Ok(None);
        };
        let kind = Kind {
            route: Route::Completions,
            ..parse_toml("prompt = ''\nrequest.max_tokens = 1").expect("a valid kind")
        };
        let prompt = prompts::words((rows as usize - 1).clamp(1, side.client.context / 2), &mut self.0);
        let answer = side.send(
            0,
            &Job {
                kind: &kind,
                prompt,
                further_turns: Vec::new(),
                seed: 0,
                due: Default::default(),
                leave_after: None,
                cache_salt: None,
            },
            Instant::now(),
        )?;
        Ok(answer.arrivals.first().map(|seconds| seconds * rows / answer.computed_prompt_tokens as f64))
    }

    /// Runs `count` rounds, and returns those of each side. Sides take turns going first, so that a drift in the
    /// machine's speed favours none.
    pub fn alternate<'a>(&mut self, sides: &[Side<'a>], count: usize) -> Result<Vec<Vec<Round<'a>>>, String> {
        let mut rounds: Vec<Vec<Round>> = sides.iter().map(|_| Vec::new()).collect();
        for round in 0..count {
            let seeds: [u64; 2] = self.0.random();
            for index in (0..sides.len()).map(|turn| (turn + round) % sides.len()) {
                // Two different servers get the same prompts. Sides that share a server don't, since it would cache
                // them.
                let seed = seeds[if sides[index].client.url == sides[0].client.url { index } else { 0 }];
                let side = &sides[index];
                let server = sides[index].client.start_server()?;
                if server.is_some() {
                    warm_up(side, 0, &mut side.jobs(0, !seed)).map_err(|failure| side.explain(&failure))?;
                }
                let label = format!("{}, round {} of {count}", side.name, round + 1);
                rounds[index].push(side.run(seed, &label));
            }
        }
        Ok(rounds)
    }
}

fn warm_up(side: &Side, tenant: usize, jobs: &mut Jobs) -> Result<(), Failure> {
    // We skip the warm-up if the request is oversized or sized to fill the context, since that takes too long.
    let first_turn = jobs.next().and_then(|job| job.turns().next());
    let job = first_turn.filter(|job| job.kind.fill.is_none() && !job.kind.oversized);
    match job.map(|job| side.send(tenant, &job, Instant::now())) {
        Some(Err(failure)) if failure != Failure::Left => Err(failure),
        _ => Ok(()),
    }
}

/// Returns the seconds that a tenant's requests take for each generated token, their prompts included.
fn time_alone(side: &Side, tenant: usize, jobs: &mut Jobs) -> Result<f64, Failure> {
    let start = Instant::now();
    let answers =
        jobs.take(ALONE_REQUESTS).map(|job| side.send(tenant, &job, start).map(|answer| answer.generated_tokens));
    let tokens = answers.sum::<Result<u64, _>>()?;
    Ok(start.elapsed().as_secs_f64() / tokens as f64)
}
