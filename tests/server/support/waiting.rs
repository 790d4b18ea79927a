//! Waits that have a deadline, and say what they waited for, so that a test fails and never hangs.

use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

/// This deadline is no measure of speed. It only ends a test that would hang.
pub const TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub fn give_up(what: &str) -> ! {
    panic!("gave up waiting for {what}")
}

fn poll<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    while start.elapsed() < TIMEOUT {
        if let Some(found) = attempt() {
            return Some(found);
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    None
}

/// Repeats `attempt` until it gives something.
pub fn wait_for<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    poll(attempt).unwrap_or_else(|| give_up(what))
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Waits for a process to exit, and kills it if it outlasts the deadline.
pub fn exit_status(what: &str, child: &mut Child) -> ExitStatus {
    poll(|| child.try_wait().unwrap()).unwrap_or_else(|| {
        child.kill().ok();
        give_up(&format!("{what} to exit"))
    })
}

/// Runs a command to its end. What it prints goes to files, which can't fill up as a pipe can.
pub fn output_of(command: &mut Command) -> Output {
    let [stdout, stderr] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    command.stdin(Stdio::null()).stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
    let status = exit_status(&format!("{command:?}"), &mut command.spawn().unwrap());
    Output { status, stdout: std::fs::read(stdout).unwrap(), stderr: std::fs::read(stderr).unwrap() }
}
