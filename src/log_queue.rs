//! Standard error behind a bounded queue. If nobody reads it, lines are dropped and counted, and no thread waits.

use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crossbeam_channel::{Sender, bounded};

const QUEUED_LINES: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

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
        let (waiter, written) = bounded(0);
        if QUEUE.send_timeout(Message::Flush(waiter), FLUSH_TIMEOUT).is_ok() {
            written.recv_timeout(FLUSH_TIMEOUT).ok();
        }
        Ok(())
    }
}

pub fn dropped_lines() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}
