//! `verirow batch`: runs a file of requests in OpenAI's Batch format, and resumes after any interruption.
//!
//! A first pass over the input makes a [`Plan`], and the output says which of its lines are done. Three threads then
//! run the others. The reader parses and sorts them a window at a time, the driver steps the engine, and the writer
//! appends each reply as it ends.

mod driver;
mod error;
mod output;
mod output_line;
mod plan;
mod progress;
mod reader;
mod request_line;
mod shard;
mod state;
mod tally;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use driver::{Driver, Submitted};
use error::Error;
use output::OutputFile;
use plan::Plan;
use reader::Reader;
pub use shard::Shard;
use tally::Tally;

use crate::offline::Runner;

/// A run whose input is checked and whose output is locked. Making one needs no model.
pub struct Batch {
    plan: Plan,
    output: OutputFile,
    tally: Tally,
}

impl Batch {
    pub fn open(input: &Path, output: &Path, shard: Shard) -> Result<Self, Error> {
        let mut plan = Plan::of_file(input, shard)?;
        let mut output = OutputFile::lock(output, &plan)?;
        let tally = output.mark_done_lines(&mut plan)?;
        Ok(Self { plan, output, tally })
    }

    /// Runs the lines that aren't done, until none is left or `stop` is set. Requests may take `memory_bytes` in all.
    pub fn run(self, runner: Runner<Submitted>, memory_bytes: usize, stop: &AtomicBool) -> Result<Tally, Error> {
        let Self { plan, output, tally } = self;
        let service = Arc::clone(&runner.service);
        let appender = output.begin(&plan, &service)?;
        let reader = Reader { plan: &plan, service: &service, memory_bytes, stop };
        // The channel has no room, so the reader stays only one window ahead.
        let (window_sender, windows) = crossbeam_channel::bounded(0);
        let (ended_sender, ended) = crossbeam_channel::unbounded();
        let (written_sender, written) = crossbeam_channel::unbounded();
        std::thread::scope(|scope| {
            let reading = scope.spawn(move || reader.send_windows(window_sender));
            let writing = scope.spawn(move || writer::write_lines(appender, tally, ended, written_sender));
            let driven = Driver::new(runner, memory_bytes, windows, ended_sender, written).run(stop);
            // If the driver ended early, nobody wants the rest of the reader's window.
            stop.store(true, Ordering::Relaxed);
            let read = reading.join().map_err(|_| "reading the input panicked")?;
            let tally = writing.join().map_err(|_| "writing the output panicked")??;
            read?;
            driven?;
            Ok::<_, Error>(tally)
        })
    }
}
