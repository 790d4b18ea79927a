//! Predicts how long a model's pass takes from its number of rows, by fitting a curve to the passes that were timed.
//!
//! The curve is a roofline. Up to some number of rows, the knee, a pass is memory-bound and takes a constant time, the
//! floor. Past the knee, the time grows with the rows. We fit a floor for each of many candidate knees, and use the
//! candidate with the lowest recent error. A change in the machine's speed then scales the whole curve. In a table of
//! times by row count, some entries would go stale and give false slopes.
//!
//! In a mixture-of-experts model, more rows read more weights. So the floor grows as a power of the row count, and the
//! exponent is fitted too.

/// The exponent that sets how sharply the curve bends at the knee.
const SHARPNESS: f64 = 2.5;
/// The candidate knees are evenly spaced in log rows, from 2 rows to about 1,000.
const KNEES: usize = 64;
const KNEE_STEP: f64 = 0.1;
/// The knee with this index, at about 5 rows, is assumed until timings say otherwise.
const FIRST_KNEE: usize = 9;
/// The candidate exponents for the growth of the floor in a mixture-of-experts model. The first is assumed at the
/// start.
const EXPERT_GROWTHS: [f64; 5] = [0.45, 0.0, 0.15, 0.3, 0.6];
/// Each timing moves a floor toward it by the fraction `FLOOR_RATE`, and multiplies a knee's past errors by
/// `ERROR_DECAY`.
const FLOOR_RATE: f64 = 0.25;
const ERROR_DECAY: f64 = 0.995;
/// The typical error in the logarithm of a time. Larger errors are damped, because a paused process causes outliers.
const USUAL_ERROR: f64 = 0.3;

#[derive(Clone, Copy)]
struct Fit {
    log_knee: f64,
    log_floor: f64,
    growth: f64,
    errors: f64,
}

impl Fit {
    fn log_seconds(&self, rows: f64) -> f64 {
        let log_weights = self.growth * rows.max(1.0).ln();
        self.log_floor + log_weights + (SHARPNESS * (rows.ln() - self.log_knee - log_weights)).exp().ln_1p() / SHARPNESS
    }
}

#[derive(Clone)]
pub struct CostCurve {
    fits: Vec<Fit>,
    best: Fit,
    pub timings: u64,
}

impl Default for CostCurve {
    fn default() -> Self {
        Self::new(false)
    }
}

impl CostCurve {
    pub fn new(has_experts: bool) -> Self {
        let growths = if has_experts { &EXPERT_GROWTHS[..] } else { &[0.0] };
        let fit = |index: usize| Fit {
            log_knee: 2_f64.ln() + (index % KNEES) as f64 * KNEE_STEP,
            log_floor: 0.0,
            growth: growths[index / KNEES],
            errors: 0.01 * ((index % KNEES).abs_diff(FIRST_KNEE) + index / KNEES) as f64,
        };
        let fits: Vec<_> = (0..growths.len() * KNEES).map(fit).collect();
        Self { best: fits[FIRST_KNEE], fits, timings: 0 }
    }

    pub fn seconds(&self, rows: f64) -> f64 {
        self.best.log_seconds(rows).exp()
    }

    /// Returns the most rows that a pass can run within `seconds`, on a curve without experts.
    pub fn rows_within(&self, seconds: f64) -> usize {
        let bend = (SHARPNESS * (seconds.ln() - self.best.log_floor)).exp_m1().max(0.0);
        (bend.powf(1.0 / SHARPNESS) * self.best.log_knee.exp()) as usize
    }

    pub fn record(&mut self, rows: usize, seconds: f64) {
        self.timings += 1;
        let rate = FLOOR_RATE.max(1.0 / self.timings as f64);
        let lowest = self.best.errors;
        for fit in &mut self.fits {
            let error = seconds.max(1e-9).ln() - fit.log_seconds(rows as f64);
            let counted = if self.timings == 1 { 0.0 } else { (error / USUAL_ERROR).powi(2).ln_1p() };
            fit.errors = ERROR_DECAY * (fit.errors - lowest) + counted;
            let correction = if rate > FLOOR_RATE { error } else { error.clamp(-2.0 * USUAL_ERROR, USUAL_ERROR) };
            fit.log_floor += rate * correction;
        }
        self.best = *self.fits.iter().min_by(|a, b| a.errors.total_cmp(&b.errors)).expect("there are fits");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draft_row_is_learned_to_cost_more_where_it_wakes_more_experts() {
        // Each row reads 8 of 32 experts, which are nine tenths of the weights.
        let seconds = |rows: usize| (0.1 + 0.9 * (1.0 - 0.75_f64.powi(rows as i32))).max(rows as f64 * 0.05);
        let third_row_costs = |has_experts| {
            let mut curve = CostCurve::new(has_experts);
            [1, 1, 1, 3, 1, 1, 2, 1, 40, 1, 5, 256]
                .repeat(30)
                .into_iter()
                .for_each(|rows| curve.record(rows, seconds(rows)));
            curve.seconds(3.0) / curve.seconds(1.0) / (seconds(3) / seconds(1))
        };
        assert!((0.85..1.15).contains(&third_row_costs(true)), "{}", third_row_costs(true));
        assert!(third_row_costs(false) < 0.7, "{}", third_row_costs(false));
    }
}
