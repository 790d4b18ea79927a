//! Writes the log to standard error. The server adds a bounded queue, so that no thread blocks if nobody reads the log.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};

const QUEUED_LINES: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// A fatal error is the only record of why the process ended, so we wait longer for a slow reader to take it.
const LAST_LINE_TIMEOUT: Duration = Duration::from_secs(10);

static QUEUE: OnceLock<NonBlocking> = OnceLock::new();
static FLUSH_GUARD: Mutex<Option<WorkerGuard>> = Mutex::new(None);

pub fn writer() -> Box<dyn Write> {
    match QUEUE.get() {
        Some(queue) => Box::new(queue.clone()),
        None => Box::new(io::stderr()),
    }
}

/// Starts sending log lines through the queue. Lines that don't fit are dropped and counted.
pub fn start() {
    QUEUE.get_or_init(|| {
        let builder = NonBlockingBuilder::default().buffered_lines_limit(QUEUED_LINES).thread_name("log");
        let (queue, guard) = builder.finish(io::stderr());
        *FLUSH_GUARD.lock() = Some(guard);
        queue
    });
}

/// Writes the queued lines and then `last_line`, but gives up if standard error isn't read.
pub fn finish(last_line: Option<String>) {
    let timeout = if last_line.is_some() { LAST_LINE_TIMEOUT } else { FLUSH_TIMEOUT };
    let (finished, wait) = crossbeam_channel::bounded::<()>(0);
    std::thread::spawn(move || {
        drop(FLUSH_GUARD.lock().take());
        if let Some(line) = last_line {
            writeln!(io::stderr(), "{line}").ok();
        }
        drop(finished);
    });
    wait.recv_timeout(timeout).ok();
}

pub fn dropped_lines() -> u64 {
    QUEUE.get().map_or(0, |queue| queue.error_counter().dropped_lines() as u64)
}
