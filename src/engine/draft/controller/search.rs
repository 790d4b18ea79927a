//! Decides whether a drafter without a model should search in this step. Its time buys tokens, as a model's does.

/// Each search multiplies the surplus of the earlier ones by this factor.
const SURPLUS_DECAY: f64 = 0.9;

#[derive(Clone, Default)]
pub struct SearchRecord {
    /// The tokens that recent searches were expected to gain, less those that their time was worth.
    surplus: f64,
    latest_seconds: [f64; 2],
}

impl SearchRecord {
    pub fn record(&mut self, seconds: f64, surplus: f64) {
        self.surplus = SURPLUS_DECAY * self.surplus + surplus;
        self.latest_seconds = [seconds, self.latest_seconds[0]];
    }

    /// Searching goes on while it pays, and otherwise only as often as `trial_seconds` cover it. A prompt is indexed
    /// just once, so one long search doesn't predict the next.
    pub fn is_worth(&self, trial_seconds: f64) -> bool {
        self.surplus > 0.0 || self.latest_seconds[0].min(self.latest_seconds[1]) <= trial_seconds
    }
}
