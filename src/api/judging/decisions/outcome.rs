//! A question's probabilities, and the figures that replies derive from them.

use schemars::JsonSchema;
use serde::Serialize;

pub struct Outcome<'a> {
    /// Each option has an entry, in the request's order.
    pub probabilities: Vec<f64>,
    pub evidence: AnswerEvidence<'a>,
}

/// The fields that we add to an answer in both formats.
#[derive(Serialize, JsonSchema)]
pub struct AnswerEvidence<'a> {
    /// The probability that the model begins its reply with any of the labels, as a mean over the rotations. A low
    /// value means that it wanted to say something else.
    pub x_label_mass: f64,
    /// The prompt of each rotation, if `x_return_prompts` is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub x_prompts: Option<Vec<DecisionPrompt<'a>>>,
}

#[derive(Serialize, JsonSchema)]
pub struct DecisionPrompt<'a> {
    /// The rendered chat, up to the place of the label.
    pub text: &'a str,
    /// The ids that every label's `token_ids` follow.
    pub token_ids: &'a [u32],
    /// The options in the prompt's order.
    pub options: Vec<LabelledOption<'a>>,
}

#[derive(Serialize, JsonSchema)]
pub struct LabelledOption<'a> {
    /// The option's place in the request. Yes is 0 and no is 1.
    pub index: usize,
    pub label: &'a str,
    /// The ids that were scored. They begin with the prompt's last tokens if any label merges with those.
    pub token_ids: &'a [u32],
}

impl Outcome<'_> {
    /// Returns the most probable option. A tie goes to the earlier one.
    pub fn best(&self) -> usize {
        let mut best = 0;
        for (index, &probability) in self.probabilities.iter().enumerate() {
            if probability > self.probabilities[best] {
                best = index;
            }
        }
        best
    }

    /// Returns the highest probability, rescaled so that a uniform distribution gives 0.
    pub fn choice_confidence(&self) -> f64 {
        let uniform = 1.0 / self.probabilities.len() as f64;
        ((self.probabilities[self.best()] - uniform) / (1.0 - uniform)).clamp(0.0, 1.0)
    }

    pub fn expected_level(&self) -> f64 {
        self.mean_distance_from(0)
    }

    /// Compares the spread around the mode with that of a uniform distribution around its centre.
    pub fn score_confidence(&self) -> f64 {
        let levels = self.probabilities.len();
        let centre = (levels - 1) as f64 / 2.0;
        let distances = (0..levels).map(|level| (level as f64 - centre).abs());
        let uniform_spread = distances.sum::<f64>() / levels as f64;
        (1.0 - self.mean_distance_from(self.best()) / uniform_spread).max(0.0)
    }

    fn mean_distance_from(&self, origin: usize) -> f64 {
        let levels = self.probabilities.iter().enumerate();
        levels.map(|(level, probability)| probability * level.abs_diff(origin) as f64).sum()
    }
}
