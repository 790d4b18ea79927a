//! The stretches of text that the page shows: all of a small corpus, and the most divergent of a large one.

use crate::backend::Divergence;

/// A passage ends at the first boundary between characters after this many tokens.
const PASSAGE_TOKENS: usize = 200;
const SHOWN_TOKENS: usize = 20_000;

pub struct ShownToken {
    pub text: String,
    /// A text's first token has no divergence, because nothing predicts it.
    pub divergence: Option<Divergence>,
}

pub struct Passage {
    pub line: usize,
    pub first_position: usize,
    pub tokens: Vec<ShownToken>,
}

impl Passage {
    pub fn mean_kl(&self) -> f64 {
        let scored = || self.tokens.iter().filter_map(|token| token.divergence);
        scored().map(|divergence| divergence.kl).sum::<f64>() / scored().count().max(1) as f64
    }
}

#[derive(Default)]
pub struct Passages {
    /// The passages are in the corpus's order, and the last one is still being filled.
    pub kept: Vec<Passage>,
    pub some_dropped: bool,
    shown_tokens: usize,
}

impl Passages {
    pub fn push(&mut self, line: usize, position: usize, token: ShownToken) {
        let goes_on = |open: &Passage| {
            let mid_character = open.tokens.last().is_some_and(|last| last.text.is_empty());
            open.line == line && open.tokens.len() < PASSAGE_TOKENS + if mid_character { 4 } else { 0 }
        };
        if !self.kept.last().is_some_and(goes_on) {
            // Trimming only occasionally keeps the amortized cost per token constant.
            if self.shown_tokens > 2 * SHOWN_TOKENS {
                self.trim();
            }
            self.kept.push(Passage { line, first_position: position, tokens: Vec::new() });
        }
        self.kept.last_mut().expect("a passage is open").tokens.push(token);
        self.shown_tokens += 1;
    }

    /// Drops the least divergent passages until the rest fit.
    pub fn trim(&mut self) {
        // The bits of a non-negative float sort in the same order as its value.
        self.kept.sort_by_cached_key(|passage| std::cmp::Reverse(passage.mean_kl().to_bits()));
        while self.shown_tokens > SHOWN_TOKENS {
            self.shown_tokens -= self.kept.pop().expect("the tokens are in passages").tokens.len();
            self.some_dropped = true;
        }
        self.kept.sort_by_key(|passage| (passage.line, passage.first_position));
    }
}
