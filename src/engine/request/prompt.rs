//! A prompt, as a list of spans.

use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

/// Consecutive positions of a prompt that have one kind of input.
///
/// The scheduler, the sampler and the drafters see only [`Self::token_ids`]. The prefix cache sees only
/// [`Self::hash_into`], so a span whose ids are mere placeholders must hash its real content there.
#[derive(PartialEq, Eq, Hash)]
pub enum PromptSpan {
    Tokens(Arc<[u32]>),
}

impl PromptSpan {
    /// Returns an id for each of the span's positions.
    fn token_ids(&self) -> &Arc<[u32]> {
        match self {
            Self::Tokens(ids) => ids,
        }
    }

    /// Hashes everything that determines the model's input at `positions`, which count from the span's start.
    fn hash_into(&self, positions: Range<usize>, hasher: &mut Sha256) {
        match self {
            Self::Tokens(ids) => ids[positions].iter().for_each(|id| hasher.update(id.to_le_bytes())),
        }
    }

    fn slice(&self, positions: Range<usize>) -> Self {
        match self {
            Self::Tokens(ids) => Self::Tokens(ids[positions].into()),
        }
    }
}

/// A clone shares the prompt's memory.
#[derive(Clone)]
pub struct Prompt {
    spans: Arc<[PromptSpan]>,
    /// The spans' ids, joined.
    tokens: Arc<[u32]>,
    /// The tokenizer added this many tokens at the start, which an echo doesn't show.
    pub added_prefix: usize,
    /// The prompt's choices are sampled with this seed in place of the request's.
    pub seed: Option<u64>,
}

impl Prompt {
    pub fn new(spans: Vec<PromptSpan>) -> Self {
        let tokens = match &spans[..] {
            [only] => Arc::clone(only.token_ids()),
            _ => spans.iter().flat_map(|span| span.token_ids().iter().copied()).collect(),
        };
        Self { spans: spans.into(), tokens, added_prefix: 0, seed: None }
    }

    pub fn spans(&self) -> &Arc<[PromptSpan]> {
        &self.spans
    }

    pub fn tokens(&self) -> &Arc<[u32]> {
        &self.tokens
    }

    /// Yields each span that has some of `positions`, with those positions counted from the span's start.
    fn spans_in(&self, positions: Range<usize>) -> impl Iterator<Item = (&PromptSpan, Range<usize>)> {
        let mut next_start = 0;
        self.spans.iter().filter_map(move |span| {
            let start = next_start;
            next_start += span.token_ids().len();
            let overlap = positions.start.max(start)..positions.end.min(next_start);
            (!overlap.is_empty()).then(|| (span, overlap.start - start..overlap.end - start))
        })
    }

    /// Hashes the prompt's part of `positions`, for the prefix cache.
    pub fn hash_into(&self, positions: Range<usize>, hasher: &mut Sha256) {
        for (span, within) in self.spans_in(positions) {
            span.hash_into(within, hasher);
        }
    }

    /// Keeps at most `most` positions: the last ones if `keeps_end` is true, and otherwise the first ones.
    pub fn truncated(self, most: usize, keeps_end: bool) -> Self {
        let start = if keeps_end { self.tokens.len().saturating_sub(most) } else { 0 };
        let spans = self.spans_in(start..start + most).map(|(span, within)| span.slice(within)).collect();
        Self { added_prefix: self.added_prefix.saturating_sub(start), seed: self.seed, ..Self::new(spans) }
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self::new(vec![PromptSpan::Tokens(tokens.into())])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn where_tokens_are_cut_into_spans_changes_neither_a_hash_nor_a_truncation() {
        let whole = Prompt::from(Vec::from_iter(0..10));
        let cut = Prompt::new([0..3, 3..4, 4..10].map(|ids| PromptSpan::Tokens(ids.collect())).into());
        let hash = |prompt: &Prompt, positions| {
            let mut hasher = Sha256::new();
            prompt.hash_into(positions, &mut hasher);
            hasher.finalize()
        };
        assert_eq!(hash(&whole, 2..16), hash(&cut, 2..16));
        assert_ne!(hash(&whole, 2..6), hash(&cut, 2..5));
        assert_eq!(cut.clone().truncated(8, true).tokens()[..], whole.tokens()[2..]);
        assert_eq!(cut.truncated(4, false).tokens()[..], whole.tokens()[..4]);
    }
}
