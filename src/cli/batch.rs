//! `verirow batch`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Args;
use tokio::signal::unix::{SignalKind, signal};

use super::Error;
use super::offline::OfflineArguments;
use crate::api::ResponseStore;
use crate::batch::{Batch, Shard};

#[derive(Args)]
#[command(
    after_help = "The exit status is 0 if every line succeeded, 1 if any failed, and 2 if the run didn't finish."
)]
pub struct BatchArguments {
    /// JSON Lines of {"custom_id": ..., "method": "POST", "url": ..., "body": ...}
    #[arg(value_name = "FILE")]
    input: PathBuf,

    /// The file for the replies; if an earlier run left it unfinished, this run goes on from there
    #[arg(long, short, env = "VERIROW_OUTPUT", value_name = "FILE")]
    output: PathBuf,

    /// Run only part I of N of the input, with I from 0; each part needs its own output
    #[arg(long, env = "VERIROW_SHARD", value_name = "I/N", default_value = "0/1")]
    shard: Shard,

    #[command(flatten)]
    engine: OfflineArguments,
}

pub fn run(arguments: BatchArguments) -> Result<ExitCode, Error> {
    // The files are checked first, so that a mistake is reported before any download.
    let batch = Batch::open(&arguments.input, &arguments.output, arguments.shard)?;
    // No line can know another's response id, so a stored response would only take memory.
    let runner = arguments.engine.load_with_store(false, ResponseStore::KeepingNone)?;
    let memory_bytes = arguments.engine.bytes_for_requests(runner.engine.info());
    let stop = flag_of_stop_signals()?;
    let tally = batch.run(runner, memory_bytes, &stop)?;
    if tally.remaining() > 0 {
        let left = tally.remaining();
        return Err(format!("stopped with {left} of {} lines left; run the same command to go on", tally.lines).into());
    }
    writeln!(io::stdout(), "{tally}")
        .map_err(|error| format!("the output is complete, but the counts could not be printed: {error}"))?;
    Ok(if tally.failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns a flag that SIGINT or SIGTERM sets, so that the finished replies are written before the process ends. A
/// second signal ends the process at once.
fn flag_of_stop_signals() -> io::Result<Arc<AtomicBool>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut interrupt = runtime.block_on(async { signal(SignalKind::interrupt()) })?;
    let mut terminate = runtime.block_on(async { signal(SignalKind::terminate()) })?;
    let stop = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&stop);
    let watch = async move {
        for _ in 0..2 {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            flag.store(true, Ordering::Relaxed);
        }
    };
    std::thread::Builder::new().name("signals".to_owned()).spawn(move || {
        runtime.block_on(watch);
        std::process::exit(2)
    })?;
    Ok(stop)
}
