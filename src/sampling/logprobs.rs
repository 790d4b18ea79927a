//! What a request asks to know about a token's probabilities, and the record that answers it.

use super::support::Support;

/// JSON has no infinity, so a reply gives this logprob to an impossible token.
pub const IMPOSSIBLE: f32 = -9999.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogprobMode {
    /// The model's own distribution, before any processor.
    Raw,
    /// The distribution that the token was drawn from; for a greedy request, before temperature and cutoffs.
    Processed,
    /// The processed distribution, with every token that could have been drawn in place of the best. A greedy request
    /// could draw only one.
    Support { with_logprobs: bool },
}

#[derive(Clone, Debug)]
pub struct LogprobSpec {
    pub mode: LogprobMode,
    pub top: usize,
    /// Tokens to report whatever their rank.
    pub named_ids: Vec<u32>,
}

impl LogprobSpec {
    /// Returns the most logprobs that one record can hold, not counting a support.
    pub fn entries(&self) -> usize {
        1 + self.top + self.named_ids.len()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Alternative {
    pub id: u32,
    pub logprob: f32,
    /// Ranks start at 1. In a ranked list the rank is the token's place; elsewhere, tied tokens count as above it.
    pub rank: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub chosen: Alternative,
    /// The best tokens come first, ties go by rising id, and impossible tokens are left out.
    pub top: Vec<Alternative>,
    pub named: Vec<Alternative>,
    pub support: Option<Box<Support>>,
}

impl TokenLogprobs {
    /// Counts the record's logprobs, not counting a support.
    pub fn entries(&self) -> usize {
        1 + self.top.len() + self.named.len()
    }

    /// Returns a copy with at most `top` alternatives, and without the named tokens.
    pub fn only_best(&self, top: usize) -> Self {
        let top = self.top.iter().take(top).copied().collect();
        Self { chosen: self.chosen, top, named: Vec::new(), support: None }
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
