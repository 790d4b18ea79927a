//! A prompt: token ids, some spans of which stand for rows of an image's features.

use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::images::Tile;

/// No token has this id, so what follows it in a hash can't be taken for tokens.
const NOT_A_TOKEN: u32 = u32::MAX;

/// Consecutive positions whose input is some rows of a tile's features. Their token ids are mere placeholders.
#[derive(Clone)]
pub struct ImageSpan {
    pub start: usize,
    pub tile: Arc<Tile>,
    pub rows: Range<usize>,
}

impl ImageSpan {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.rows.len()
    }

    /// Returns the part of the span that lies within `positions`, and that part's rows of the tile.
    pub fn overlap(&self, positions: &Range<usize>) -> (Range<usize>, Range<usize>) {
        let shared = self.start.max(positions.start)..self.positions().end.min(positions.end);
        let first_row = self.rows.start + shared.start - self.start;
        (shared.clone(), first_row..first_row + shared.len())
    }
}

/// A clone shares the prompt's memory.
#[derive(Clone)]
pub struct Prompt {
    tokens: Arc<[u32]>,
    /// The spans are in order of position.
    images: Arc<[ImageSpan]>,
    /// The tokenizer added this many tokens at the start, which an echo doesn't show.
    pub added_prefix: usize,
    /// The prompt's choices are sampled with this seed in place of the request's.
    pub seed: Option<u64>,
}

impl Prompt {
    pub fn new(tokens: Vec<u32>, images: Arc<[ImageSpan]>) -> Self {
        assert!(images.last().is_none_or(|span| span.positions().end <= tokens.len()));
        Self { tokens: tokens.into(), images, added_prefix: 0, seed: None }
    }

    pub fn tokens(&self) -> &Arc<[u32]> {
        &self.tokens
    }

    pub fn images(&self) -> &Arc<[ImageSpan]> {
        &self.images
    }

    /// Returns the indices of the image spans that have some of `positions`.
    pub fn images_in(&self, positions: &Range<usize>) -> Range<usize> {
        let first = self.images.partition_point(|span| span.positions().end <= positions.start);
        let end =
            if positions.is_empty() { first } else { self.images.partition_point(|span| span.start < positions.end) };
        first..end
    }

    /// Hashes everything that determines the model's input at `positions`, for the prefix cache.
    pub fn hash_into(&self, positions: Range<usize>, hasher: &mut Sha256) {
        for id in self.tokens.get(positions.clone()).unwrap_or_default() {
            hasher.update(id.to_le_bytes());
        }
        for span in &self.images[self.images_in(&positions)] {
            let (shared, rows) = span.overlap(&positions);
            for number in [NOT_A_TOKEN, shared.start as u32, rows.start as u32, rows.end as u32] {
                hasher.update(number.to_le_bytes());
            }
            hasher.update(span.tile.digest);
        }
    }

    /// Returns the token ids with a part of each tile's hash in place of its placeholders, so that two prompts can be
    /// compared by them.
    pub fn distinct_ids(&self) -> Arc<[u32]> {
        if self.images.is_empty() {
            return Arc::clone(&self.tokens);
        }
        let mut ids = self.tokens.to_vec();
        for span in self.images.iter() {
            ids[span.positions()].fill(u32::from_le_bytes(span.tile.digest.as_chunks().0[0]) | 1 << 31);
        }
        ids.into()
    }

    /// Removes the tokens at `positions`. Returns `None` if that would cut into an image.
    pub fn without(&self, positions: Range<usize>) -> Option<Self> {
        if !self.images_in(&positions).is_empty() {
            return None;
        }
        let moved = |span: &ImageSpan| {
            let shift = if span.start < positions.start { 0 } else { positions.len() };
            ImageSpan { start: span.start - shift, ..span.clone() }
        };
        let tokens = [&self.tokens[..positions.start], &self.tokens[positions.end..]].concat();
        let removed_of_prefix = self.added_prefix.clamp(positions.start, positions.end) - positions.start;
        let added_prefix = self.added_prefix - removed_of_prefix;
        Some(Self { added_prefix, seed: self.seed, ..Self::new(tokens, self.images.iter().map(moved).collect()) })
    }

    /// Keeps at most `most` positions: the last ones if `keeps_end` is true, and otherwise the first ones. Returns
    /// `None` if that would cut into an image.
    pub fn truncated(&self, most: usize, keeps_end: bool) -> Option<Self> {
        let length = self.tokens.len();
        let excess = length.saturating_sub(most);
        self.without(if keeps_end { 0..excess } else { length - excess..length })
    }

    /// Returns the prompt with other tokens before and after it.
    pub fn between(&self, before: &[u32], after: &[u32]) -> Self {
        let moved = |span: &ImageSpan| ImageSpan { start: span.start + before.len(), ..span.clone() };
        Self::new([before, &self.tokens, after].concat(), self.images.iter().map(moved).collect())
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self::new(tokens, Arc::default())
    }
}
