//! A deadline for unit tests whose work may block, so that they fail and never hang.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

/// The timeout is generous, because it only has to end a test that hangs.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// Runs `work` on its own thread, and panics if it doesn't finish within [`TIMEOUT`].
pub fn with_timeout<T: Send + 'static>(what: &str, work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, result) = mpsc::channel();
    std::thread::spawn(move || sender.send(work()).ok());
    match result.recv_timeout(TIMEOUT) {
        Ok(result) => result,
        Err(RecvTimeoutError::Timeout) => panic!("gave up waiting for {what}"),
        Err(RecvTimeoutError::Disconnected) => panic!("{what} panicked"),
    }
}
