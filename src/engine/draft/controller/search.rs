//! Decides whether a drafter without a model, such as lookup, should search in this step. Its time is priced in tokens,
//! like a draft model's.

/// Each search multiplies the surplus of the earlier ones by this factor.
const SURPLUS_DECAY: f64 = 0.9;

#[derive(Clone, Default)]
pub struct SearchRecord {
    /// The tokens that recent searches were expected to gain, minus the price of their time.
    surplus: f64,
    latest_seconds: [f64; 2],
}

impl SearchRecord {
    pub fn record(&mut self, seconds: f64, surplus: f64) {
        self.surplus = SURPLUS_DECAY * self.surplus + surplus;
        self.latest_seconds = [seconds, self.latest_seconds[0]];
    }

    /// Returns true if recent searches have paid, or if a search is expected to fit in `trial_seconds`. The estimate is
    /// the shorter of the last two searches, because a long search usually indexes a prompt, which happens only once.
    pub fn is_worth(&self, trial_seconds: f64) -> bool {
        self.surplus > 0.0 || self.latest_seconds[0].min(self.latest_seconds[1]) <= trial_seconds
    }
}
