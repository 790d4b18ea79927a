//! A request's sampling parameters.

/// Fields are in the order in which they apply. The default draws from the model's own distribution.
#[derive(Clone, Debug)]
pub struct SamplingParams {
    pub allowed_ids: Option<Vec<u32>>,
    /// Token sequences to ban. A word's last token is banned whenever the reply so far ends with the word's other
    /// tokens. No word is empty.
    pub bad_words: Vec<Vec<u32>>,
    pub logit_bias: Vec<(u32, f32)>,
    /// The checkpoint forbids these tokens.
    pub suppressed_ids: Vec<u32>,
    /// `ending_ids` can't be chosen until this many tokens have been generated.
    pub min_tokens: usize,
    pub ending_ids: Vec<u32>,
    pub repetition_penalty: f32,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    /// A temperature of zero means greedy decoding.
    pub temperature: f32,
    pub min_p: f32,
    pub top_k: Option<usize>,
    pub top_p: f64,
    pub seed: u64,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            allowed_ids: None,
            bad_words: Vec::new(),
            logit_bias: Vec::new(),
            suppressed_ids: Vec::new(),
            min_tokens: 0,
            ending_ids: Vec::new(),
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            temperature: 1.0,
            min_p: 0.0,
            top_k: None,
            top_p: 1.0,
            seed: 0,
        }
    }
}

impl SamplingParams {
    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }

    /// Returns the name of the first invalid parameter, and a description of its valid values.
    pub fn broken_rule(&self) -> Option<(&'static str, &'static str)> {
        let rules = [
            ("temperature", "at least 0", (0.0..=f32::MAX).contains(&self.temperature)),
            ("top_k", "at least 1", self.top_k != Some(0)),
            ("top_p", "above 0 and at most 1", self.top_p > 0.0 && self.top_p <= 1.0),
            ("min_p", "from 0 to 1", (0.0..=1.0).contains(&self.min_p)),
            ("repetition_penalty", "above 0", (f32::MIN_POSITIVE..=f32::MAX).contains(&self.repetition_penalty)),
            ("frequency_penalty", "finite", self.frequency_penalty.is_finite()),
            ("presence_penalty", "finite", self.presence_penalty.is_finite()),
            ("bad_words", "without an empty word", self.bad_words.iter().all(|word| !word.is_empty())),
            ("logit_bias", "finite", self.logit_bias.iter().all(|(_, bias)| bias.is_finite())),
        ];
        rules.into_iter().find(|(.., holds)| !holds).map(|(name, wanted, _)| (name, wanted))
    }

    /// Returns the most tokens that can be drawn from one row, ignoring tokens that tie with the last of the `top_k`.
    pub fn widest_support(&self, vocabulary: usize) -> usize {
        if self.is_greedy() {
            return 1;
        }
        // A repetition penalty near zero rounds many logits to the same value. Ties are then common, so `top_k` is no
        // bound.
        let mut widest = vocabulary;
        if let Some(top_k) = self.top_k
            && self.repetition_penalty >= 1.0
        {
            widest = widest.min(top_k);
        }
        if let Some(allowed) = &self.allowed_ids {
            widest = widest.min(allowed.len());
        }
        widest
    }

    pub(super) fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.frequency_penalty != 0.0 || self.presence_penalty != 0.0
    }
}
