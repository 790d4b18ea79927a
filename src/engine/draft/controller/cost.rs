//! Predicts how long a model's pass takes from its number of rows, by fitting a curve to the passes that were timed.
//!
//! Up to some number of rows, the knee, a pass takes as long as reading the weights; past it, time grows with the rows.
//! Each of many possible knees follows the timings with a floor of its own, and the one that has lately predicted them
//! best is believed. So a change in the machine's speed scales the whole curve, where a table of times by row count
//! would go stale in parts and show false slopes.

/// The exponent that sets how sharply the curve bends at the knee.
const SHARPNESS: f64 = 2.5;
/// The candidate knees are evenly spaced in log rows, from 2 rows to about 1,000.
const KNEES: usize = 64;
const KNEE_STEP: f64 = 0.1;
/// The knee with this index, at about 5 rows, is assumed until timings say otherwise.
const FIRST_KNEE: usize = 9;
/// Each timing moves a floor toward it by the share `FLOOR_RATE`, and multiplies a knee's past errors by `ERROR_DECAY`.
const FLOOR_RATE: f64 = 0.25;
const ERROR_DECAY: f64 = 0.995;
/// The usual error in the logarithm of a time. Larger errors count for little more, since a process can be paused.
const USUAL_ERROR: f64 = 0.3;

#[derive(Clone, Copy)]
struct Fit {
    log_knee: f64,
    log_floor: f64,
    errors: f64,
}

impl Fit {
    fn log_seconds(&self, rows: f64) -> f64 {
        self.log_floor + (SHARPNESS * (rows.ln() - self.log_knee)).exp().ln_1p() / SHARPNESS
    }
}

#[derive(Clone)]
pub struct CostCurve {
    fits: [Fit; KNEES],
    best: Fit,
    pub timings: u64,
}

impl Default for CostCurve {
    fn default() -> Self {
        let fits = std::array::from_fn(|index| Fit {
            log_knee: 2_f64.ln() + index as f64 * KNEE_STEP,
            log_floor: 0.0,
            errors: 0.01 * index.abs_diff(FIRST_KNEE) as f64,
        });
        Self { best: fits[FIRST_KNEE], fits, timings: 0 }
    }
}

impl CostCurve {
    pub fn seconds(&self, rows: f64) -> f64 {
        self.best.log_seconds(rows).exp()
    }

    /// Returns the most rows that a pass can run within `seconds`.
    pub fn rows_within(&self, seconds: f64) -> usize {
        let bend = (SHARPNESS * (seconds.ln() - self.best.log_floor)).exp_m1().max(0.0);
        (bend.powf(1.0 / SHARPNESS) * self.best.log_knee.exp()) as usize
    }

    pub fn record(&mut self, rows: usize, seconds: f64) {
        self.timings += 1;
        let (rate, lowest) = (FLOOR_RATE.max(1.0 / self.timings as f64), self.best.errors);
        for fit in &mut self.fits {
            let error = seconds.max(1e-9).ln() - fit.log_seconds(rows as f64);
            let counted = if self.timings == 1 { 0.0 } else { (error / USUAL_ERROR).powi(2).ln_1p() };
            fit.errors = ERROR_DECAY * (fit.errors - lowest) + counted;
            fit.log_floor +=
                rate * if rate > FLOOR_RATE { error } else { error.clamp(-2.0 * USUAL_ERROR, USUAL_ERROR) };
        }
        self.best = *self.fits.iter().min_by(|a, b| a.errors.total_cmp(&b.errors)).expect("there are fits");
    }
}
