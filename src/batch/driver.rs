//! Steps the engine, and submits further lines as earlier ones are written.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_channel::{Receiver, Sender, TryRecvError};

use super::error::Error;
use super::output_line::{Answer, OutputLine};
use super::reader::{Job, Work};
use super::writer::Ended;
use crate::offline::{Outcome, Runner};

/// This many lines fill a step of a GPU's default token budget, even if each is decoding.
const MAX_OPEN_LINES: usize = 2048;
/// Open lines get this share of the memory for requests. The rest is for the reader's windows and for cached grammars.
const OPEN_MEMORY_SHARE: f64 = 0.625;

/// What the driver keeps of a line while the engine has its request.
pub struct Submitted {
    number: usize,
    custom_id: Option<String>,
    path: &'static str,
    reserved_bytes: usize,
}

/// A line is open from when it leaves its window until it is written. So a slow disk holds back the engine, and
/// replies never pile up.
pub struct Driver {
    runner: Runner<Submitted>,
    /// The jobs of the current window that aren't open yet.
    window: VecDeque<Job>,
    windows: Receiver<Vec<Job>>,
    ended: Sender<Ended>,
    written: Receiver<usize>,
    open_lines: usize,
    open_bytes: usize,
    max_open_bytes: usize,
}

impl Driver {
    pub fn new(
        runner: Runner<Submitted>,
        memory_bytes: usize,
        windows: Receiver<Vec<Job>>,
        ended: Sender<Ended>,
        written: Receiver<usize>,
    ) -> Self {
        let max_open_bytes = (memory_bytes as f64 * OPEN_MEMORY_SHARE) as usize;
        Self { runner, window: VecDeque::new(), windows, ended, written, open_lines: 0, open_bytes: 0, max_open_bytes }
    }

    /// Runs until every window is done, `stop` is set or the writer has failed. The writer reports its own error.
    pub fn run(mut self, stop: &AtomicBool) -> Result<(), Error> {
        while !stop.load(Ordering::Relaxed) {
            match self.written.try_recv() {
                Ok(reserved_bytes) => {
                    self.close_line(reserved_bytes);
                    continue;
                }
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => break,
            }
            self.open_what_fits();
            if self.runner.open_requests() > 0 {
                self.step()?;
            } else if self.window.is_empty() {
                let Ok(window) = self.windows.recv() else { break };
                self.window = window.into();
            } else {
                // The next job doesn't fit beside the lines that the writer still has.
                let Ok(reserved_bytes) = self.written.recv() else { break };
                self.close_line(reserved_bytes);
            }
        }
        Ok(())
    }

    /// Opens jobs strictly in order, so that small ones can't keep a large one waiting.
    fn open_what_fits(&mut self) {
        while self.open_lines < MAX_OPEN_LINES {
            if self.window.is_empty() {
                self.window = self.windows.try_recv().unwrap_or_default().into();
            }
            let Some(job) = self.window.pop_front() else { return };
            let reserved_bytes = job.peak_bytes();
            // Reading a request has checked that it fits in memory alone.
            if self.open_lines > 0 && self.open_bytes + reserved_bytes > self.max_open_bytes {
                self.window.push_front(job);
                return;
            }
            self.open_line(job, reserved_bytes);
        }
    }

    fn open_line(&mut self, Job { number, custom_id, work, .. }: Job, reserved_bytes: usize) {
        self.open_lines += 1;
        self.open_bytes += reserved_bytes;
        match work {
            Work::Run { path, parsed } => {
                self.runner.submit(Submitted { number, custom_id, path, reserved_bytes }, parsed);
            }
            Work::Answered(answer) => self.end_line(OutputLine { number, custom_id, answer: *answer }, reserved_bytes),
        }
    }

    fn step(&mut self) -> Result<(), Error> {
        let outcomes = self.runner.step().map_err(|cause| format!("{cause}; run the same command to go on"))?;
        for Outcome { tag, result } in outcomes {
            let Submitted { number, custom_id, path, reserved_bytes } = tag;
            let answer = match result {
                Ok(finished) => Answer::Reply(finished),
                Err(error) => Answer::Error { path, error },
            };
            self.end_line(OutputLine { number, custom_id, answer }, reserved_bytes);
        }
        Ok(())
    }

    fn end_line(&self, line: OutputLine, reserved_bytes: usize) {
        // If the writer has failed, `run` learns that from `written` before the next step.
        self.ended.send(Ended { line, reserved_bytes }).ok();
    }

    fn close_line(&mut self, reserved_bytes: usize) {
        self.open_lines -= 1;
        self.open_bytes -= reserved_bytes;
    }
}
