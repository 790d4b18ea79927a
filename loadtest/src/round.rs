//! Rounds of requests: closed loop, bounded in count and time.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::client::{Client, Sample};
use crate::prompts::Prompts;
use crate::scenario::Scenario;

pub struct Round {
    pub outcomes: Vec<Result<Sample, String>>,
    pub wall: Duration,
}

fn run(scenario: &Scenario, client: &Client, prompts: &[String]) -> Round {
    let start = Instant::now();
    let deadline = start + Duration::from_secs(scenario.max_seconds.into());
    let queue = Mutex::new(prompts.iter());
    let next = || queue.lock().expect("taking a prompt doesn't panic").next();
    let stream = || std::iter::from_fn(next).map(|prompt| client.send(scenario, prompt, deadline)).collect::<Vec<_>>();
    let outcomes = std::thread::scope(|scope| {
        let streams: Vec<_> = (0..scenario.streams.get().min(prompts.len())).map(|_| scope.spawn(stream)).collect();
        streams.into_iter().flat_map(|stream| stream.join().expect("a stream doesn't panic")).collect()
    });
    Round { outcomes, wall: start.elapsed() }
}

/// Each client's rounds, after one request to warm it. Clients get the same prompts, and take turns going first so
/// that a drift in the machine's speed favours none.
pub fn alternate(
    name: &str,
    scenario: &Scenario,
    clients: &[Client],
    prompts: &mut Prompts,
    count: u32,
) -> Result<Vec<Vec<Round>>, String> {
    let warm_up = prompts.make(&scenario.prompt, 1);
    for client in clients {
        run(scenario, client, &warm_up)
            .outcomes
            .remove(0)
            .map_err(|cause| format!("{name}: {}: {cause}", client.url))?;
    }
    let mut rounds: Vec<Vec<Round>> = clients.iter().map(|_| Vec::new()).collect();
    for round in 0..count as usize {
        eprintln!("{name}: round {} of {count}", round + 1);
        let prompts = prompts.make(&scenario.prompt, scenario.requests.get());
        for index in (0..clients.len()).map(|turn| (turn + round) % clients.len()) {
            rounds[index].push(run(scenario, &clients[index], &prompts));
        }
    }
    Ok(rounds)
}
