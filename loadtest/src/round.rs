//! Runs one round of a scenario, up to its request count and time limit, and scrapes the server's metrics meanwhile.

use std::io::IsTerminal;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand::seq::IteratorRandom;
use rand_chacha::ChaCha8Rng;

use crate::accounts::Account;
use crate::answers::{Answer, Failure};
use crate::client::Client;
use crate::job::{Job, Jobs};
use crate::scenario::Scenario;
use crate::scrape::{CACHE_USAGE, Scrape};

const TICK: Duration = Duration::from_millis(500);
const TICKS_PER_LOG_LINE: usize = 20;
/// After a round, we wait up to this many ticks for the server to notice disconnected clients and free its KV cache.
const SETTLING_TICKS: usize = 60;

/// One side of a comparison, which is a scenario on a server.
pub struct Side<'a> {
    pub name: &'a str,
    pub scenario: &'a Scenario,
    pub client: &'a Client,
    /// The account of each of the scenario's tenants.
    pub accounts: Vec<&'a Account>,
    /// Requests per second, for each tenant that has Poisson arrivals.
    pub rates: Vec<Option<f64>>,
    /// The duration in seconds of a step that uses the whole token budget, if that was measured.
    pub full_step: Option<f64>,
    /// Each tenant's seconds per generated token on an idle server, if that was measured.
    pub token_seconds_alone: Vec<Option<f64>>,
}

/// One request and its outcome. Times are in seconds from the round's start.
pub struct Sample<'a> {
    pub tenant: usize,
    pub job: Job<'a>,
    pub sent: f64,
    pub ended: f64,
    pub outcome: Result<Answer, Failure>,
}

#[derive(Default)]
pub struct Round<'a> {
    pub samples: Vec<Sample<'a>>,
    /// Readings of the metrics, from before the first request to after the last. A server without metrics leaves the
    /// list empty.
    pub scrapes: Vec<Scrape>,
    pub replayed: usize,
}

struct Running<'a, 's> {
    side: &'s Side<'a>,
    start: Instant,
    samples: Mutex<Vec<Sample<'a>>>,
    in_flight: AtomicUsize,
    /// The number of streams that still have work: first those of bystanders, and then those of the other tenants.
    streams: [AtomicUsize; 2],
}

impl<'a> Side<'a> {
    pub fn jobs(&self, tenant: usize, seed: u64) -> Jobs<'a> {
        let scenario = self.scenario;
        let seed = seed.wrapping_add(tenant as u64);
        Jobs::new(scenario, &scenario.tenants[tenant], self.rates[tenant], self.client.context, seed)
    }

    pub fn send(&self, tenant: usize, job: &Job, start: Instant) -> Result<Answer, Failure> {
        self.client.send(
            job,
            self.accounts[tenant].key.as_deref(),
            start + Duration::from_secs_f64(self.scenario.max_seconds),
        )
    }

    pub fn explain(&self, failure: &Failure) -> String {
        format!("{}: {}: {}", self.name, self.client.shown_url(), failure.label())
    }

    pub fn run(&self, seed: u64, label: &str) -> Round<'a> {
        let tenants = &self.scenario.tenants;
        let before = Scrape::take(self.client, &self.accounts, Instant::now());
        let mut scrapes = if before.took.is_finite() { vec![before] } else { Vec::new() };
        let queue = |tenant: usize| Mutex::new(self.jobs(tenant, seed).take(tenants[tenant].requests.get()));
        let queues: Vec<_> = (0..tenants.len()).map(queue).collect();
        let streams = |tenant: usize| tenants[tenant].streams.min(tenants[tenant].requests).get();
        let count =
            |bystander| (0..tenants.len()).filter(|&index| tenants[index].bystander == bystander).map(streams).sum();
        let running = Running {
            side: self,
            start: Instant::now(),
            samples: Mutex::default(),
            in_flight: AtomicUsize::new(0),
            streams: [true, false].map(|bystander| AtomicUsize::new(count(bystander))),
        };
        thread::scope(|scope| {
            for (tenant, queue) in queues.iter().enumerate() {
                let running = &running;
                let next = move || queue.lock().expect("making a job doesn't panic").next();
                for _ in 0..streams(tenant) {
                    scope.spawn(move || running.stream(tenant, next));
                }
            }
            running.watch(label, &mut scrapes);
        });
        let settling_ticks = if scrapes.is_empty() { 0 } else { SETTLING_TICKS };
        for _ in 0..settling_ticks {
            scrapes.push(Scrape::take(self.client, &self.accounts, running.start));
            if scrapes[scrapes.len() - 1].sum(CACHE_USAGE, &[]).is_none_or(|usage| usage == 0.0) {
                break;
            }
            thread::sleep(TICK);
        }
        let mut samples = running.samples.into_inner().expect("no stream panics");
        Round { replayed: self.replay(&mut samples, seed), samples, scrapes }
    }

    /// Resends some answered requests, one at a time. A request fails if its second answer isn't bit-identical.
    fn replay(&self, samples: &mut [Sample], seed: u64) -> usize {
        let answered = samples.iter_mut().filter(|sample| sample.outcome.is_ok());
        let mut chosen = answered.sample(&mut ChaCha8Rng::seed_from_u64(seed), self.scenario.replay);
        for sample in &mut chosen {
            let cache_salt = Some(format!("replay-{seed}-{}", sample.sent));
            match self.send(sample.tenant, &Job { leave_after: None, cache_salt, ..sample.job.clone() }, Instant::now())
            {
                Ok(again) if sample.outcome.as_ref().is_ok_and(|first| first.digest == again.digest) => {}
                Ok(_) => sample.outcome = Err(Failure::Wrong("replayed alone, it gave other bits".to_owned())),
                Err(failure) => sample.outcome = Err(Failure::Broken(format!("replayed alone: {}", failure.label()))),
            }
        }
        chosen.len()
    }
}

impl<'a> Running<'a, '_> {
    fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    fn stream(&self, tenant: usize, next: impl Fn() -> Option<Job<'a>>) {
        let scenario = self.side.scenario;
        let is_bystander = scenario.tenants[tenant].bystander;
        let is_over = || {
            self.now() > scenario.seconds.unwrap_or(scenario.max_seconds)
                || (is_bystander && self.streams[1].load(SeqCst) == 0)
        };
        for job in std::iter::from_fn(next).flat_map(|job| Vec::from_iter(job.turns())) {
            while let Some(wait) = job.due.checked_sub(self.start.elapsed()).filter(|_| !is_over()) {
                thread::sleep(wait.min(4 * TICK));
            }
            if is_over() {
                break;
            }
            self.in_flight.fetch_add(1, SeqCst);
            let sent = self.now();
            let outcome = self.side.send(tenant, &job, self.start);
            self.in_flight.fetch_sub(1, SeqCst);
            self.samples.lock().expect("no stream panics").push(Sample {
                tenant,
                job,
                sent,
                ended: self.now(),
                outcome,
            });
        }
        self.streams[usize::from(!is_bystander)].fetch_sub(1, SeqCst);
    }

    /// Shows progress and reads the server's metrics, until every stream has ended.
    fn watch(&self, label: &str, scrapes: &mut Vec<Scrape>) {
        let is_terminal = std::io::stderr().is_terminal();
        for tick in (0..).take_while(|_| self.streams.iter().any(|streams| streams.load(SeqCst) > 0)) {
            let (ended, answered) = {
                let samples = self.samples.lock().expect("no stream panics");
                (samples.len(), samples.iter().filter(|sample| sample.outcome.is_ok()).count())
            };
            let seconds = self.now();
            let in_flight = self.in_flight.load(SeqCst);
            let line = format!(
                "{label}: {seconds:.0} s, {in_flight} in flight, {answered} answered, {} not",
                ended - answered
            );
            if is_terminal {
                eprint!("\r\x1b[K{line}");
            } else if tick % TICKS_PER_LOG_LINE == 0 {
                eprintln!("{line}");
            }
            thread::sleep(TICK);
            if !scrapes.is_empty() {
                scrapes.push(Scrape::take(self.side.client, &self.side.accounts, self.start));
            }
        }
        if is_terminal {
            eprint!("\r\x1b[K");
        }
    }
}
