//! Runs a scenario against an OpenAI-compatible server, or against two in turn for a ratio.

mod answers;
mod client;
mod prompts;
mod report;
mod round;
mod scenario;

use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use client::Client;
use report::Report;
use round::Side;
use scenario::Scenario;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run scenarios and print what was measured
    Run(RunArguments),
    /// List the built-in scenarios
    List,
    /// Print a built-in scenario's file, to copy and edit
    Show { name: String },
}

#[derive(Args)]
struct RunArguments {
    /// Built-in names or TOML files
    #[arg(required = true, value_name = "SCENARIO")]
    scenarios: Vec<String>,

    /// The server, with or without /v1
    #[arg(long, default_value = "http://127.0.0.1:8000")]
    url: String,

    /// A second server: the two take turns on the same prompts, and the ratio is printed
    #[arg(long, value_name = "URL")]
    peer: Option<String>,

    /// A second scenario: the two take turns, and the ratio is printed
    #[arg(long, value_name = "SCENARIO")]
    against: Option<String>,

    /// The model to ask for [default: the first that each server lists]
    #[arg(long)]
    model: Option<String>,

    /// Sent to --url as a bearer token
    #[arg(long, env = "VERIROW_API_KEY", hide_env_values = true)]
    api_key: Option<String>,

    /// Sent to --peer as a bearer token
    #[arg(long, requires = "peer")]
    peer_api_key: Option<String>,

    /// Measured rounds; figures are medians over them
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,

    /// Picks the prompts [default: random, so that a second run finds nothing cached]
    #[arg(long)]
    seed: Option<u32>,

    /// Print one JSON object for each scenario instead of a table
    #[arg(long)]
    json: bool,
}

fn run(arguments: RunArguments) -> Result<(), String> {
    let scenarios: Vec<_> = arguments.scenarios.iter().map(|name| Scenario::load(name)).collect::<Result<_, _>>()?;
    let against =
        arguments.against.as_deref().map(|name| Scenario::load(name).map(|loaded| (name, loaded))).transpose()?;
    let servers = [Some((arguments.url, arguments.api_key)), arguments.peer.map(|url| (url, arguments.peer_api_key))];
    let connect = |(url, key): (String, _)| Client::connect(&url, key, arguments.model.clone());
    let clients: Vec<_> = servers.into_iter().flatten().map(connect).collect::<Result<_, _>>()?;
    let seed = arguments.seed.unwrap_or_else(rand::random);
    let mut prompts = prompts::Prompts::new(seed);
    let mut failures = 0;
    for (name, scenario) in arguments.scenarios.iter().zip(&scenarios) {
        let mut sides = vec![Side { name, scenario, client: &clients[0] }];
        if clients.len() > 1 || against.is_some() {
            let (name, scenario) = against.as_ref().map_or((name.as_str(), scenario), |(name, other)| (name, other));
            sides.push(Side { name, scenario, client: &clients[clients.len() - 1] });
        }
        if sides.iter().any(|side| side.scenario.measure != scenario.measure) {
            return Err(format!("{name} and the scenario of --against measure different things"));
        }
        let report = Report::new(&sides, seed, &round::alternate(&sides, &mut prompts, arguments.rounds)?);
        println!("{}", if arguments.json { report.json() } else { report.table() });
        failures += report.failures();
    }
    if failures == 0 { Ok(()) } else { Err(format!("{failures} requests failed")) }
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run(arguments) => run(arguments),
        Command::Show { name } => scenario::built_in(&name).map(|text| print!("{text}")),
        Command::List => scenario::BUILT_IN.iter().try_for_each(|(name, _)| {
            Scenario::load(name).map(|scenario| println!("{name:16} {}", scenario.description))
        }),
    };
    if let Err(error) = &outcome {
        eprintln!("error: {error}");
    }
    ExitCode::from(u8::from(outcome.is_err()))
}
