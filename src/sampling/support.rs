//! The set of tokens that could have been sampled (the support). It may be the whole vocabulary, so it is stored
//! compactly until the reply is written.

use super::logprobs::{Alternative, IMPOSSIBLE};
use super::report::Softmax;

const WORD_BITS: u32 = u32::BITS;

#[derive(Clone, Debug, PartialEq)]
enum Ids {
    /// The ids in ascending order.
    List(Box<[u32]>),
    /// One bit for each id up to the highest.
    Bitmap(Box<[u32]>),
}

/// The tokens that could have been drawn from one row.
#[derive(Clone, Debug, PartialEq)]
pub struct Support {
    ids: Ids,
    count: usize,
    /// The tokens' logits by ascending id. It is empty if the reply needs only the ids. We store logits because two
    /// different logits can round to the same logprob, which would lose their ranks.
    logits: Box<[f32]>,
    softmax: Softmax,
}

impl Support {
    /// `tokens` are ids with their logits. A token at [`IMPOSSIBLE`] or below is left out: it can't be told from an
    /// impossible one, and couldn't have been drawn.
    pub fn new(mut tokens: Vec<(u32, f32)>, softmax: Softmax, with_logprobs: bool) -> Self {
        tokens.retain(|&(_, logit)| softmax.logprob(logit) as f32 > IMPOSSIBLE);
        let words = tokens.iter().map(|&(id, _)| (id / WORD_BITS) as usize + 1).max().unwrap_or(0);
        let count = tokens.len();
        let (ids, logits) = if count < words { as_list(tokens) } else { as_bitmap(&tokens, words) };
        let logits = if with_logprobs { logits.into() } else { Box::default() };
        Self { ids, count, logits, softmax }
    }

    /// Returns the most memory that a support of up to `count` tokens takes.
    pub fn most_bytes(count: usize, vocabulary: usize, with_logprobs: bool) -> usize {
        let id_words = count.min(vocabulary.div_ceil(WORD_BITS as usize));
        let logits = if with_logprobs { count } else { 0 };
        size_of::<Self>() + id_words * size_of::<u32>() + logits * size_of::<f32>()
    }

    pub fn bytes(&self) -> usize {
        let (Ids::List(words) | Ids::Bitmap(words)) = &self.ids;
        size_of::<Self>() + size_of_val(&**words) + size_of_val(&*self.logits)
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Returns the ids in ascending order.
    pub fn ids(&self) -> Vec<u32> {
        match &self.ids {
            Ids::List(ids) => ids.to_vec(),
            Ids::Bitmap(words) => set_bits(words).collect(),
        }
    }

    /// Yields the logprobs by ascending id. The support must have been made with them.
    pub fn logprobs(&self) -> impl Iterator<Item = f32> {
        self.logits.iter().map(|&logit| self.softmax.logprob(logit) as f32)
    }

    /// Returns the tokens with the best first, and ties by ascending id. The support must have been made with logprobs.
    pub fn ranked(&self) -> Vec<Alternative> {
        let mut tokens: Vec<(u32, f32)> = self.ids().into_iter().zip(self.logits.iter().copied()).collect();
        // Adding zero makes -0 equal to 0, as it is when a back end ranks a row.
        tokens.sort_unstable_by(|a, b| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(a.0.cmp(&b.0)));
        let entry = |((id, logit), rank)| Alternative { id, logprob: self.softmax.logprob(logit) as f32, rank };
        tokens.into_iter().zip(1..).map(entry).collect()
    }
}

fn as_list(mut tokens: Vec<(u32, f32)>) -> (Ids, Vec<f32>) {
    tokens.sort_unstable_by_key(|&(id, _)| id);
    let (ids, logits): (Vec<u32>, Vec<f32>) = tokens.into_iter().unzip();
    (Ids::List(ids.into()), logits)
}

fn as_bitmap(tokens: &[(u32, f32)], words: usize) -> (Ids, Vec<f32>) {
    let mut bitmap = vec![0_u32; words];
    let mut by_id = vec![0.0; words * WORD_BITS as usize];
    for &(id, logit) in tokens {
        bitmap[(id / WORD_BITS) as usize] |= 1 << (id % WORD_BITS);
        by_id[id as usize] = logit;
    }
    let mut logits = Vec::with_capacity(tokens.len());
    logits.extend(set_bits(&bitmap).map(|id| by_id[id as usize]));
    (Ids::Bitmap(bitmap.into()), logits)
}

fn set_bits(words: &[u32]) -> impl Iterator<Item = u32> {
    let ids = 0..words.len() as u32 * WORD_BITS;
    ids.filter(|id| words[(id / WORD_BITS) as usize] >> (id % WORD_BITS) & 1 == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_vocabulary_takes_a_bit_for_each_token_and_four_bytes_with_logprobs() {
        const VOCABULARY: usize = 49_152;
        let tokens: Vec<_> = (0..VOCABULARY as u32).rev().map(|id| (id, -((id % 7) as f32))).collect();
        for (with_logprobs, wanted) in [(false, VOCABULARY / 8), (true, VOCABULARY / 8 + 4 * VOCABULARY)] {
            let support = Support::new(tokens.clone(), Softmax::new(0.0, 1.0, 1.0), with_logprobs);
            assert_eq!(support.bytes(), size_of::<Support>() + wanted);
            assert_eq!(support.bytes(), Support::most_bytes(VOCABULARY, VOCABULARY, with_logprobs));
            assert_eq!(support.ids(), Vec::from_iter(0..VOCABULARY as u32));
        }
    }

    #[test]
    fn tokens_whose_logprobs_round_alike_keep_their_ranks() {
        let tokens = vec![(900, 2e-9), (5, 1e-9), (3, -0.0), (40, 0.0), (7, -1e5)];
        let ranked = Support::new(tokens, Softmax::new(2e-9, 1.0, 4.0), true).ranked();
        assert!(ranked.iter().all(|token| token.logprob == ranked[0].logprob));
        assert_eq!(
            Vec::from_iter(ranked.iter().map(|token| (token.id, token.rank))),
            [(900, 1), (5, 2), (3, 3), (40, 4)]
        );
    }
}
