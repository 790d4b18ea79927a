//! The `verirow` command.

mod audit;
mod batch;
mod checkpoint;
mod compare;
mod compute;
mod logging;
mod memory;
mod offline;
mod replies;
mod serve;
mod speculation;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::TypedValueParser;
use clap::error::ErrorKind;
use clap::{Parser, Subcommand};
use logging::LogFormat;
pub use offline::OfflineArguments;

use crate::log_queue;

type Error = Box<dyn std::error::Error>;

/// An LLM inference server with exact, reproducible token probabilities.
#[derive(Parser)]
#[command(name = "verirow", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    /// How logs are written to standard error
    #[arg(
        long,
        env = "VERIROW_LOG_FORMAT",
        global = true,
        default_value = "text",
        value_name = "FORMAT",
        display_order = 100
    )]
    log_format: LogFormat,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over an OpenAI-compatible API
    Serve(Box<serve::ServeArguments>),
    /// Run a file of requests in OpenAI's Batch format, without a server
    Batch(Box<batch::BatchArguments>),
    /// Measure how far a candidate model's probabilities are from a reference's, on your texts
    Compare(Box<compare::CompareArguments>),
    /// Check that recorded replies are exactly those that a model gives to their requests
    Audit(Box<audit::AuditArguments>),
}

/// Runs the command line of this process.
pub fn run() -> ExitCode {
    run_with(std::env::args_os().collect())
}

/// Runs a command line, whose first word is the program's name. A process may call this only once.
pub fn run_with(command_line: Vec<OsString>) -> ExitCode {
    let arguments = match Arguments::try_parse_from(command_line) {
        Ok(arguments) => arguments,
        Err(help) if !help.use_stderr() || help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            help.exit()
        }
        Err(error) => {
            eprintln!("{}", one_line(&error.to_string()));
            return ExitCode::from(2);
        }
    };
    logging::init(arguments.log_format);

    let (outcome, on_error) = match arguments.command {
        Command::Serve(arguments) => (serve::run(*arguments).map(|()| ExitCode::SUCCESS), ExitCode::FAILURE),
        Command::Compare(arguments) => (compare::run(*arguments).map(|()| ExitCode::SUCCESS), ExitCode::FAILURE),
        // These commands exit with 1 when a line of their file fails, so their errors exit with 2.
        Command::Batch(arguments) => (batch::run(*arguments), ExitCode::from(2)),
        Command::Audit(arguments) => (audit::run(*arguments), ExitCode::from(2)),
    };
    log_queue::finish(outcome.as_ref().err().map(|error| format!("error: {error}")));
    outcome.unwrap_or(on_error)
}

/// Returns a usage error and its tips on one line, without the usage text.
pub fn one_line(message: &str) -> String {
    let cause = message.lines().take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    cause.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ")
}

fn seconds(least: u64) -> impl TypedValueParser<Value = Duration> {
    count(least, 1 << 24).map(|seconds| Duration::from_secs(seconds as u64))
}

/// Returns a parser of counts whose error states the range.
fn count(least: u64, most: u64) -> clap::builder::RangedU64ValueParser<usize> {
    clap::builder::RangedU64ValueParser::new().range(least..=most)
}
