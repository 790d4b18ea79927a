//! The second pass over the input. It parses and tokenizes lines while the engine runs earlier ones, and hands them
//! over in windows, each sorted so that lines with a common prefix are neighbours.

use std::io::{BufReader, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_channel::Sender;

use super::error::{Error, LineError, file_error};
use super::output_line::Answer;
use super::plan::Plan;
use super::request_line::Post;
use crate::api::{ApiError, Service};
use crate::batch_lines::{Line, LineProblem, LineReader, Members};
use crate::host;
use crate::offline::ParsedRequest;

/// The engine is idle until the first window is ready, so that one is small. Each later one is twice the last.
const FIRST_WINDOW_LINES: usize = 256;
const MAX_WINDOW_LINES: usize = 2048;
/// A window takes at most the memory for requests divided by this. Two windows exist at a time.
const WINDOW_MEMORY_DIVISOR: usize = 8;
/// The token ids, stop strings and names that a request keeps take at most this many times their size in the line.
const KEPT_PER_LINE_BYTE: usize = 4;

pub enum Work {
    Run {
        path: &'static str,
        parsed: ParsedRequest,
    },
    /// The line has its answer without the model.
    Answered(Box<Answer>),
}

/// A line that is parsed and waits for its turn.
pub struct Job {
    pub number: usize,
    pub custom_id: Option<String>,
    pub work: Work,
    line_bytes: usize,
}

impl Job {
    /// Returns the memory that the job takes in a window.
    fn waiting_bytes(&self) -> usize {
        let of_line = KEPT_PER_LINE_BYTE * self.line_bytes;
        let Work::Run { parsed, .. } = &self.work else { return of_line };
        let request = parsed.request();
        of_line + request.queued_bytes() + request.grammar.as_ref().map_or(0, |grammar| grammar.sequence_bytes())
    }

    /// Returns the most memory that the job takes until its line is written.
    pub fn peak_bytes(&self) -> usize {
        let Work::Run { parsed, .. } = &self.work else { return self.waiting_bytes() };
        let request = parsed.request();
        self.waiting_bytes() + request.prepared_bytes() + request.peak_bytes(true)
    }

    /// Returns a key that sorts by adapter and then by prompt, since each adapter has its own cached pages.
    fn prefix_key(&self) -> Option<(Option<u128>, Arc<[u32]>)> {
        let Work::Run { parsed, .. } = &self.work else { return None };
        let request = parsed.request();
        Some((request.applied_adapter().map(|adapter| adapter.digest), Arc::clone(request.prompt_of(0))))
    }
}

pub struct Reader<'a> {
    pub plan: &'a Plan,
    pub service: &'a Arc<Service>,
    pub memory_bytes: usize,
    pub stop: &'a AtomicBool,
}

impl Reader<'_> {
    /// Sends every line that isn't done, unless the run stops first. Windows go in the file's order, so sorting never
    /// delays a line by more than its own window.
    pub fn send_windows(self, windows: Sender<Vec<Job>>) -> Result<(), Error> {
        host::lower_thread_priority();
        let input_error = |error: std::io::Error| file_error(&self.plan.path, error);
        let mut file = &self.plan.file;
        file.rewind().map_err(input_error)?;
        let mut input = LineReader::of_input(BufReader::new(file));
        let mut remaining = self.plan.lines.iter().filter(|planned| !planned.is_done).peekable();
        let mut window_lines = FIRST_WINDOW_LINES;
        while remaining.peek().is_some() {
            let mut window = Vec::new();
            let mut window_bytes = 0;
            for planned in remaining.by_ref().take(window_lines) {
                if self.stop.load(Ordering::Relaxed) {
                    return Ok(());
                }
                let line = input.skip_to(planned.number).map_err(input_error)?;
                let Some(line) = line.filter(|line| line.number == planned.number && line.digest == planned.digest)
                else {
                    return Err(file_error(&self.plan.path, format!("line {} changed during the run", planned.number)));
                };
                let job = self.job_of(line);
                window_bytes += job.waiting_bytes();
                window.push(job);
                if window_bytes >= self.memory_bytes / WINDOW_MEMORY_DIVISOR {
                    break;
                }
            }
            window.sort_by_cached_key(Job::prefix_key);
            if windows.send(window).is_err() {
                break;
            }
            window_lines = (2 * window_lines).min(MAX_WINDOW_LINES);
        }
        Ok(())
    }

    fn job_of(&self, Line { number, text, .. }: Line) -> Job {
        let line_bytes = text.as_ref().map_or(0, String::len);
        let mut custom_id = None;
        let work: Result<Work, LineProblem> = text.and_then(|text| {
            let members = Members::parse(&text)?;
            custom_id = Some(members.custom_id()?);
            Ok(self.work_of(Post::of(&members)?))
        });
        let work = work.unwrap_or_else(|LineProblem { code, predicate }| {
            Work::Answered(Box::new(Answer::NoRequest(LineError::new(number, code, predicate))))
        });
        Job { number, custom_id, work, line_bytes }
    }

    fn work_of(&self, Post { path, body }: Post) -> Work {
        let read = || ParsedRequest::read(self.service, path, body.as_bytes(), self.memory_bytes);
        // A panic fails only its own line, as in the server. Otherwise no run could ever get past that line.
        let result = catch_unwind(AssertUnwindSafe(read));
        match result.unwrap_or_else(|_| Err(ApiError::internal("reading it panicked"))) {
            Ok(parsed) => Work::Run { path, parsed },
            Err(error) => Work::Answered(Box::new(Answer::Error { path, error })),
        }
    }
}
