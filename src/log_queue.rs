//! Standard error behind a bounded queue. If nobody reads it, lines are dropped and counted, and no thread waits.

use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, bounded};

const QUEUED_LINES: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// A fatal error is the only account of why the process ended, so it waits longer for a slow reader.
const LAST_LINE_TIMEOUT: Duration = Duration::from_secs(10);

enum Message {
    Line(Vec<u8>),
    /// Dropping the sender tells its owner that the lines before it are written.
    Flush(Sender<()>),
}

static DROPPED: AtomicU64 = AtomicU64::new(0);
static QUEUE: LazyLock<Sender<Message>> = LazyLock::new(|| {
    let (sender, messages) = bounded(QUEUED_LINES);
    let write = |message| match message {
        Message::Line(line) if io::stderr().write_all(&line).is_err() => _ = DROPPED.fetch_add(1, Ordering::Relaxed),
        Message::Line(_) => {}
        Message::Flush(waiter) => drop(waiter),
    };
    let thread = std::thread::Builder::new().name("log".to_owned());
    thread.spawn(move || messages.into_iter().for_each(write)).expect("a thread for the log");
    sender
});

/// Each write must be a whole line.
pub struct LogQueue;

impl Write for LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if QUEUE.try_send(Message::Line(line.to_vec())).is_err() {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    /// Waits a short while for the queued lines to be written.
    fn flush(&mut self) -> io::Result<()> {
        flush_by(Instant::now() + FLUSH_TIMEOUT);
        Ok(())
    }
}

fn flush_by(deadline: Instant) {
    let (waiter, written) = bounded(0);
    if QUEUE.send_deadline(Message::Flush(waiter), deadline).is_ok() {
        written.recv_deadline(deadline).ok();
    }
}

/// Writes the line with which the process ends. Unlike any other, it waits for room in the queue.
pub fn write_last_line(line: String) {
    let deadline = Instant::now() + LAST_LINE_TIMEOUT;
    QUEUE.send_deadline(Message::Line(line.into()), deadline).ok();
    flush_by(deadline);
}

pub fn dropped_lines() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}
