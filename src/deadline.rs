//! A deadline for unit tests whose work may block, so that they fail and never hang.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

/// This is no measure of speed. It only ends a test that would hang.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// Runs `work` on a thread of its own.
pub fn with_timeout<T: Send + 'static>(what: &str, work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, result) = mpsc::channel();
    std::thread::spawn(move || sender.send(work()).ok());
    match result.recv_timeout(TIMEOUT) {
        Ok(result) => result,
        Err(RecvTimeoutError::Timeout) => panic!("gave up waiting for {what}"),
        Err(RecvTimeoutError::Disconnected) => panic!("{what} panicked"),
    }
}
