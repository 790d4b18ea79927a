//! The logprobs that a request asks for, and the record that holds them for one token.

use super::support::Support;

/// JSON has no infinity, so a reply gives this logprob to an impossible token.
pub const IMPOSSIBLE: f32 = -9999.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogprobMode {
    /// The model's own distribution, before any logits processor.
    Raw,
    /// The distribution that the token was drawn from. For a greedy request, it is the distribution before temperature,
    /// `min_p`, `top_k` and `top_p`.
    Processed,
    /// The processed distribution, listing every token that could have been drawn (its support) instead of the top
    /// tokens. A greedy request's support is one token.
    Support { with_logprobs: bool },
}

#[derive(Clone, Debug)]
pub struct LogprobSpec {
    pub mode: LogprobMode,
    pub top: usize,
    /// Tokens to report whatever their rank.
    pub named_ids: Vec<u32>,
    pub with_entropy: bool,
}

impl LogprobSpec {
    pub fn new(mode: LogprobMode, top: usize) -> Self {
        Self { mode, top, named_ids: Vec::new(), with_entropy: false }
    }

    /// Returns the most logprob entries that one record can hold, not counting a support.
    pub fn entries(&self) -> usize {
        1 + self.top + self.named_ids.len()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Alternative {
    pub id: u32,
    pub logprob: f32,
    /// Ranks start at 1. In a list of top tokens, the rank is the token's position. Elsewhere, tokens that tie with
    /// this one count as ranked above it.
    pub rank: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub chosen: Alternative,
    /// The top tokens, most likely first. Ties are ordered by ascending id, and impossible tokens are left out.
    pub top: Vec<Alternative>,
    pub named: Vec<Alternative>,
    pub support: Option<Box<Support>>,
    /// The entropy, in nats, of the whole distribution that the logprobs are from.
    pub entropy: Option<f32>,
}

impl TokenLogprobs {
    /// Counts the record's logprob entries, not counting a support.
    pub fn entries(&self) -> usize {
        1 + self.top.len() + self.named.len()
    }

    /// Returns a copy with at most `top` alternatives, and without the named tokens.
    pub fn only_best(&self, top: usize) -> Self {
        let top = self.top.iter().take(top).copied().collect();
        Self { chosen: self.chosen, top, named: Vec::new(), support: None, entropy: self.entropy }
    }

    /// Returns the named tokens if there are any, and otherwise the best `top`.
    pub fn alternatives(&self, top: usize) -> &[Alternative] {
        if self.named.is_empty() { &self.top[..top.min(self.top.len())] } else { &self.named }
    }

    /// Yields the chosen token, and then the others of `alternatives`.
    pub fn chosen_first<'a>(&self, alternatives: &'a [Alternative]) -> impl Iterator<Item = Alternative> + use<'a> {
        let chosen = self.chosen;
        std::iter::once(chosen).chain(alternatives.iter().copied().filter(move |other| other.id != chosen.id))
    }
}
