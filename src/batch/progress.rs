//! Shows how far a run is: as a bar on a terminal, and otherwise as a log line at regular times. A run may take days,
//! so a line at every 10%, as other commands write, would leave its log silent for hours.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use super::tally::Tally;

const LOG_INTERVAL: Duration = Duration::from_secs(30);

pub struct BatchProgress {
    /// It is `None` if standard error is no terminal.
    bar: Option<ProgressBar>,
    started: Instant,
    last_logged: Instant,
    /// The lines of earlier runs say nothing about this run's speed.
    done_at_start: usize,
}

impl BatchProgress {
    pub fn start(tally: &Tally) -> Self {
        tracing::info!("{} of {} lines are left to run", tally.remaining(), tally.lines);
        let bar = std::io::stderr().is_terminal().then(|| {
            let style = ProgressStyle::with_template("{wide_bar} {msg}").expect("a valid template");
            ProgressBar::new(tally.lines as u64).with_style(style).with_finish(ProgressFinish::AndClear)
        });
        Self { bar, started: Instant::now(), last_logged: Instant::now(), done_at_start: tally.done() }
    }

    pub fn show(&mut self, tally: &Tally) {
        if let Some(bar) = &self.bar {
            bar.set_position(tally.done() as u64);
            bar.set_message(self.status(tally));
        } else if self.last_logged.elapsed() >= LOG_INTERVAL {
            tracing::info!("{}", self.status(tally));
            self.last_logged = Instant::now();
        }
    }

    fn status(&self, tally: &Tally) -> String {
        let counts = format!("{}/{} lines, {} failed", tally.done(), tally.lines, tally.failed);
        let lines_per_second = (tally.done() - self.done_at_start) as f64 / self.started.elapsed().as_secs_f64();
        match Duration::try_from_secs_f64(tally.remaining() as f64 / lines_per_second) {
            Ok(left) => format!("{counts}, {lines_per_second:.2} lines/s, {} left", HumanDuration(left)),
            // There is no speed until a line has ended.
            Err(_) => counts,
        }
    }
}
