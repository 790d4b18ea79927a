//! Estimates how likely a drafter's tokens are to be accepted, both over all sequences and for each one.

/// A drafter's confidences are calibrated in this many bins, which have equal width in log-odds.
const CLASSES: usize = 14;
const LOWEST_ODDS: f32 = -3.5;
const CLASS_WIDTH: f32 = 0.75;
/// A drafter is assumed to have this acceptance rate until it has been tried.
const FIRST_RATE: f32 = 0.75;
/// One token moves a sequence's log-odds by up to `SHIFT_STEP`, and multiplies the shift so far by `SHIFT_DECAY`.
const SHIFT_STEP: f32 = 0.3;
const SHIFT_DECAY: f32 = 0.97;

fn log_odds(chance: f32) -> f32 {
    let chance = if chance.is_nan() { 0.0 } else { chance }.clamp(0.001, 0.999);
    (chance / (1.0 - chance)).ln()
}

fn class(confidence: f32) -> usize {
    (((log_odds(confidence) - LOWEST_ODDS) / CLASS_WIDTH) as usize).min(CLASSES - 1)
}

/// Decaying counts of accepted and seen draft tokens, which reflect about the last `WINDOW` tokens.
#[derive(Clone, Copy, Default)]
struct Tally<const WINDOW: u16> {
    accepted: f32,
    seen: f32,
}

impl<const WINDOW: u16> Tally<WINDOW> {
    fn fade(&mut self, share: f32) {
        self.accepted *= share;
        self.seen *= share;
    }

    fn add(&mut self, accepted: bool) {
        self.fade(1.0 - 1.0 / f32::from(WINDOW));
        self.accepted += f32::from(accepted);
        self.seen += 1.0;
    }

    /// Returns the acceptance rate, smoothed by a `prior` that counts as `weight` tokens.
    fn rate(self, prior: f32, weight: f32) -> f32 {
        (self.accepted + prior * weight) / (self.seen + weight)
    }
}

/// How well one drafter's tokens have been accepted on one sequence.
#[derive(Clone, Copy, Default)]
pub struct SequenceAcceptance {
    tally: Tally<48>,
    shift: f32,
}

/// How well one drafter's tokens have been accepted over all sequences.
#[derive(Clone, Default)]
pub struct Acceptance {
    all: Tally<200>,
    classes: [Tally<400>; CLASSES],
}

impl Acceptance {
    /// Returns the chance of acceptance for a token that hasn't been drafted yet, and so has no confidence.
    pub fn rate(&self, sequence_acceptance: SequenceAcceptance) -> f32 {
        sequence_acceptance.tally.rate(self.all.rate(FIRST_RATE, 8.0), 16.0)
    }

    fn chance(&self, sequence_acceptance: SequenceAcceptance, confidence: f32) -> f32 {
        let calibrated = self.classes[class(confidence)].rate(confidence, 8.0);
        1.0 / (1.0 + (-log_odds(calibrated) - sequence_acceptance.shift).exp())
    }

    /// Returns, for each draft token, the probability that it and all the tokens before it are accepted.
    pub fn chances(&self, sequence_acceptance: SequenceAcceptance, confidences: &[f32]) -> Vec<f32> {
        let mut chances = Vec::with_capacity(confidences.len());
        let mut all_accepted: f32 = 1.0;
        for &confidence in confidences {
            all_accepted *= self.chance(sequence_acceptance, confidence);
            chances.push(all_accepted);
        }
        chances
    }

    pub fn record(&mut self, sequence_acceptance: &mut SequenceAcceptance, confidence: f32, accepted: bool) {
        let error = f32::from(accepted) - self.chance(*sequence_acceptance, confidence);
        sequence_acceptance.shift = SHIFT_DECAY * sequence_acceptance.shift + SHIFT_STEP * error;
        sequence_acceptance.tally.add(accepted);
        self.all.add(accepted);
        self.classes[class(confidence)].add(accepted);
    }

    /// Resets the sequence's statistics and nearly all of the overall ones, so that old rejections don't bias a new
    /// trial.
    pub fn start_over(&mut self, sequence_acceptance: &mut SequenceAcceptance) {
        self.all.fade(2.0 / self.all.seen.max(2.0));
        *sequence_acceptance = SequenceAcceptance::default();
    }
}
