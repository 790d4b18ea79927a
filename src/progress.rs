//! Shows the progress of long tasks: as a bar on a terminal, and otherwise as a log line at every 10%.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicU64, Ordering};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A progress display, whose bar disappears when it is dropped.
pub struct Progress {
    bar: ProgressBar,
    tenths_logged: AtomicU64,
}

impl Progress {
    pub fn of_bytes(task: &str, total: u64) -> Self {
        Self::new(task, total, "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")
    }

    pub fn of_tokens(task: &str, total: u64) -> Self {
        Self::new(task, total, "{msg} {wide_bar} {human_pos}/{human_len} tokens {eta}")
    }

    fn new(task: &str, total: u64, template: &str) -> Self {
        let bar = ProgressBar::new(total).with_style(ProgressStyle::with_template(template).expect("a valid template"));
        let bar = bar.with_message(task.to_owned()).with_finish(ProgressFinish::AndClear);
        Self { bar, tenths_logged: AtomicU64::new(0) }
    }

    /// Takes the bar off the terminal while `write` runs.
    pub fn suspend<T>(&self, write: impl FnOnce() -> T) -> T {
        self.bar.suspend(write)
    }

    pub fn advance_to(&self, done: u64) {
        self.bar.set_position(done);
        let tenths = (done * 10).checked_div(self.bar.length().unwrap_or(0)).unwrap_or(0);
        if self.tenths_logged.fetch_max(tenths, Ordering::Relaxed) < tenths && !std::io::stderr().is_terminal() {
            tracing::info!("{}: {}%", self.bar.message(), tenths * 10);
        }
    }
}
