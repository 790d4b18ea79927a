//! Keeps the engine's warnings until the caller takes them. The engine's threads never call into an interpreter.

use std::io::{self, Write};

use parking_lot::Mutex;
use tracing::Level;

/// Further warnings are dropped until the caller takes these.
const MAX_KEPT: usize = 1024;

static KEPT: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// The subscriber writes each event with one call.
struct Keeper;

impl Write for Keeper {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let mut kept = KEPT.lock();
        if kept.len() < MAX_KEPT {
            kept.push(String::from_utf8_lossy(event).trim().to_owned());
        }
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts to keep warnings. Any later call does nothing.
pub(super) fn keep() {
    let format = tracing_subscriber::fmt().without_time().with_level(false).with_target(false).with_ansi(false);
    let subscriber = format.with_max_level(Level::WARN).with_writer(|| Keeper).finish();
    tracing::subscriber::set_global_default(subscriber).ok();
}

/// Returns the warnings of all this process's models since the last call.
pub fn take_warnings() -> Vec<String> {
    std::mem::take(&mut *KEPT.lock())
}
