//! Rounds of requests: closed loop, bounded in count and time.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::answers::Sample;
use crate::client::Client;
use crate::prompts::Prompts;
use crate::scenario::Scenario;

/// A scenario on a server.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub name: &'a str,
    pub scenario: &'a Scenario,
    pub client: &'a Client,
}

pub struct Round {
    pub outcomes: Vec<Result<Sample, String>>,
    pub wall: Duration,
}

fn run(Side { scenario, client, .. }: Side, prompts: &[String]) -> Round {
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

/// Each side's rounds, after one request to warm it. Sides take turns going first, so that a drift in the machine's
/// speed favours none.
pub fn alternate(sides: &[Side], prompts: &mut Prompts, count: u32) -> Result<Vec<Vec<Round>>, String> {
    for &side in sides {
        let warm_up = run(side, &prompts.make(&side.scenario.prompt, 1)).outcomes.remove(0);
        warm_up.map_err(|cause| format!("{}: {}: {cause}", side.name, side.client.url))?;
    }
    let mut rounds: Vec<Vec<Round>> = sides.iter().map(|_| Vec::new()).collect();
    for round in 0..count as usize {
        eprintln!("{}: round {} of {count}", sides[0].name, round + 1);
        let mut make = |side: &Side| prompts.make(&side.scenario.prompt, side.scenario.requests.get());
        let first = make(&sides[0]);
        // Two servers get the same prompts. One server would find them in its cache the second time.
        let is_peer = |side: &Side| side.name == sides[0].name && side.client.url != sides[0].client.url;
        let second = sides.get(1).filter(|side| !is_peer(side)).map_or_else(|| first.clone(), make);
        for index in (0..sides.len()).map(|turn| (turn + round) % sides.len()) {
            rounds[index].push(run(sides[index], [&first, &second][index]));
        }
    }
    Ok(rounds)
}
