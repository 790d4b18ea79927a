//! A server that the load tester starts and stops itself.

use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// The timeout is long because the server may have to download its model first.
const START_TIMEOUT: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(100);

/// A running server, which is killed when this is dropped.
pub struct ServerProcess(Child);

impl ServerProcess {
    /// Runs `command`, and waits until `is_ready` returns true.
    pub fn start(command: &str, is_ready: impl Fn() -> bool) -> Result<Self, String> {
        if is_ready() {
            return Err(format!("a server already answers where `{command}` is to"));
        }
        // With `exec`, the process that is killed is the server and not its shell.
        let child = Command::new("sh")
            .args(["-c", &format!("exec env {command}")])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .spawn();
        let mut server = Self(child.map_err(|error| format!("`{command}`: {error}"))?);
        let start = Instant::now();
        while !is_ready() {
            if let Ok(Some(status)) = server.0.try_wait() {
                return Err(format!("`{command}` ended with {status}"));
            }
            if start.elapsed() > START_TIMEOUT {
                return Err(format!("`{command}` didn't answer within {} s", START_TIMEOUT.as_secs()));
            }
            sleep(POLL);
        }
        Ok(server)
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}
