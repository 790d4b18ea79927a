//! Times a few runs and keeps the fastest, which was the least disturbed.

use std::time::{Duration, Instant};

const LEAST_RUNS: usize = 3;
const LEAST_TIME: Duration = Duration::from_millis(400);

pub fn best_seconds(mut work: impl FnMut()) -> f64 {
    let first = Instant::now();
    let mut best = f64::MAX;
    let mut runs = 0;
    while runs < LEAST_RUNS || first.elapsed() < LEAST_TIME {
        let start = Instant::now();
        work();
        best = best.min(start.elapsed().as_secs_f64());
        runs += 1;
    }
    best
}
