//! Runs a scenario against an OpenAI-compatible server, or against two in turn for a ratio.

mod accounts;
mod answers;
mod built_in;
mod checks;
mod client;
mod figure_names;
mod figures;
mod job;
mod page;
mod plots;
mod prompts;
mod report;
mod round;
mod round_runner;
mod scenario;
mod scrape;
mod server_process;
mod sweep_plot;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use accounts::Accounts;
use clap::{Args, Parser, Subcommand};
use client::Client;
use page::Page;
use report::Report;
use round_runner::RoundRunner;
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
    Run(Box<RunArguments>),
    /// List the built-in scenarios
    List,
    /// Print a built-in scenario's file, to copy and edit
    Show { name: String },
    /// Print an SVG of the ratios in sweeps that were run with --peer and --json
    Plot {
        /// One JSON file per line of the plot; the file's name labels the line
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
}

#[derive(Args)]
struct RunArguments {
    /// Built-in names or TOML files
    #[arg(required = true, value_name = "SCENARIO")]
    scenarios: Vec<String>,

    /// The server, with or without /v1
    #[arg(long, default_value = "http://127.0.0.1:8000")]
    url: String,

    /// Where the server's metrics are [default: /metrics at --url]
    #[arg(long, value_name = "URL")]
    metrics_url: Option<String>,

    /// A second server: the two take turns on the same prompts, and the ratio is printed
    #[arg(long, value_name = "URL")]
    peer: Option<String>,

    /// Start the server at --url with this command for each round, and stop it afterwards
    #[arg(long, value_name = "COMMAND")]
    command: Option<String>,

    /// The same for --peer
    #[arg(long, value_name = "COMMAND", requires = "peer")]
    peer_command: Option<String>,

    /// A second scenario: the two take turns, and the ratio is printed
    #[arg(long, value_name = "SCENARIO")]
    against: Option<String>,

    /// The model to ask for [default: the first that each server lists]
    #[arg(long)]
    model: Option<String>,

    /// Sent to --url as a bearer token
    #[arg(long, env = "VERIROW_API_KEY", hide_env_values = true)]
    api_key: Option<String>,

    /// The server's tenants file, for a key for each of a scenario's tenants
    #[arg(long, value_name = "FILE")]
    tenants: Option<PathBuf>,

    /// A tenant of the server and its key; may be repeated
    #[arg(long, value_name = "NAME=KEY")]
    key: Vec<String>,

    /// Sent to --peer as a bearer token
    #[arg(long, requires = "peer")]
    peer_api_key: Option<String>,

    /// Measured rounds [default: the scenario's, or 1]
    #[arg(long, value_name = "N")]
    rounds: Option<NonZeroUsize>,

    /// Stop sending after this long in each round
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    seconds: Option<u32>,

    /// The requests of each tenant in each round
    #[arg(long, value_name = "N")]
    requests: Option<NonZeroUsize>,

    /// Run at each of these multiples of the streams and requests [default: the scenario's sweep]
    #[arg(long, value_name = "N,N", value_delimiter = ',', conflicts_with = "against")]
    sweep: Vec<NonZeroUsize>,

    /// Picks the prompts [default: random, so that a second run finds nothing cached]
    #[arg(long)]
    seed: Option<u32>,

    /// Print one JSON object for each scenario instead of a table
    #[arg(long)]
    json: bool,

    /// Also write a page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl RunArguments {
    fn load<'a>(&self, name: &'a str) -> Result<Vec<(&'a str, Scenario)>, String> {
        let mut scenario = Scenario::load(name)?;
        if let Some(seconds) = self.seconds.map(f64::from) {
            scenario.max_seconds += (seconds - scenario.seconds.unwrap_or(0.0)).max(0.0);
            scenario.seconds = Some(seconds);
        }
        scenario.tenants.iter_mut().for_each(|tenant| tenant.requests = self.requests.unwrap_or(tenant.requests));
        if !self.sweep.is_empty() || self.against.is_some() {
            scenario.sweep.clone_from(&self.sweep);
        }
        let points = scenario.points().map_err(|cause| format!("{name}: {cause}"))?;
        Ok(points.into_iter().map(|point| (name, point)).collect())
    }

    fn write(&self, page: &Page) -> Result<(), String> {
        let Some(path) = &self.html else { return Ok(()) };
        std::fs::write(path, page.render()).map_err(|error| format!("--html {}: {error}", path.display()))
    }
}

fn run(arguments: &RunArguments) -> Result<(), String> {
    // We write the page up front, so that it lists the scenarios that didn't run however the run ends. This also
    // reports an unwritable path early.
    let mut page = Page::new(arguments.scenarios.clone());
    arguments.write(&page)?;
    match run_scenarios(arguments, &mut page) {
        Ok(failed) if failed.is_empty() => Ok(()),
        Ok(failed) => Err(format!("failed: {}", failed.join(", "))),
        Err(error) => {
            page.error = Some(error.clone());
            arguments.write(&page)?;
            Err(format!("{error}\nnot run: {}", page.not_run().join(", ")))
        }
    }
}

/// Returns the scenarios that failed.
fn run_scenarios<'a>(arguments: &'a RunArguments, page: &mut Page) -> Result<Vec<&'a str>, String> {
    let scenarios: Vec<Vec<_>> =
        arguments.scenarios.iter().map(|name| arguments.load(name)).collect::<Result<_, _>>()?;
    let against = arguments.against.as_ref().map(|name| arguments.load(name)).transpose()?;
    let scenarios = scenarios.concat();
    let against = against.and_then(|mut points| points.pop());
    let title = |(name, scenario): &(&str, Scenario)| match scenario.sweep[..] {
        [] => (*name).to_owned(),
        _ => format!("{name} with {} at once", scenario.streams()),
    };
    page.planned = scenarios.iter().map(title).collect();
    arguments.write(page)?;
    if let Some((name, _)) =
        scenarios.iter().find(|(_, one)| against.iter().any(|(_, other)| one.measure != other.measure))
    {
        return Err(format!("{name} and the scenario of --against measure different things"));
    }
    let accounts = Accounts::named(&arguments.key, arguments.tenants.as_deref())?;
    let accounts = accounts.unwrap_or_else(|| Accounts::sole(arguments.api_key.clone()));
    let client = Client::connect(
        &arguments.url,
        arguments.metrics_url.clone(),
        arguments.command.clone(),
        accounts,
        arguments.model.clone(),
    )?;
    let connect = |url| {
        Client::connect(
            url,
            None,
            arguments.peer_command.clone(),
            Accounts::sole(arguments.peer_api_key.clone()),
            arguments.model.clone(),
        )
    };
    let peer = arguments.peer.as_deref().map(connect).transpose()?;
    rlimit::increase_nofile_limit(1 << 16).ok();

    let seed = arguments.seed.unwrap_or_else(rand::random);
    let mut runner = RoundRunner::new(seed);
    let mut failed = Vec::new();
    for first @ (name, scenario) in &scenarios {
        let mut sides = vec![runner.prepare(name, scenario, &client)?];
        if peer.is_some() || against.is_some() {
            let (name, scenario) = against.as_ref().unwrap_or(first);
            sides.push(runner.prepare(name, scenario, peer.as_ref().unwrap_or(&client))?);
        }
        let rounds = runner.alternate(&sides, arguments.rounds.or(scenario.rounds).map_or(1, usize::from))?;
        let report = Report::new(&sides, seed, &rounds);
        page.add(&report, &sides, &rounds);
        let written = arguments.write(page);
        println!("{}", if arguments.json { report.json() } else { report.table() });
        written?;
        if !report.passed {
            failed.push(*name);
        }
    }
    Ok(failed)
}

/// Runs a command line, whose first word is the program's name.
pub fn run_with(command_line: Vec<OsString>) -> ExitCode {
    let outcome = match Arguments::parse_from(command_line).command {
        Command::Run(arguments) => run(&arguments),
        Command::Show { name } => built_in::text(&name).map(|text| print!("{text}")),
        Command::Plot { files } => sweep_plot::svg(&files).map(|svg| println!("{svg}")),
        Command::List => built_in::SCENARIOS.iter().try_for_each(|(name, _)| {
            Scenario::load(name).map(|scenario| println!("{name:18} {}", scenario.description))
        }),
    };
    if let Err(error) = &outcome {
        eprintln!("error: {error}");
    }
    ExitCode::from(u8::from(outcome.is_err()))
}
