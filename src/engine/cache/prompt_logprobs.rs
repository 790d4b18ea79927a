//! The scores that cached positions remember, so that a prefix that is scored again needs no pass through the head.

use crate::sampling::{Alternative, LogprobSpec, TokenLogprobs};

/// A position remembers this many alternatives, whatever its first request asked for.
pub const CACHED_TOP_LOGPROBS: usize = 20;
/// The host memory of one position's scores.
pub const REMEMBERED_BYTES: usize = size_of::<TokenLogprobs>() + CACHED_TOP_LOGPROBS * size_of::<Alternative>();

/// Holds, for each slot of the cache, the record of the token that last followed it.
pub struct PromptLogprobCache(Vec<Option<TokenLogprobs>>);

impl PromptLogprobCache {
    /// The room for `slots` takes memory only as it is used, and spares a copy whenever the list would double.
    pub fn new(slots: usize) -> Self {
        Self(Vec::with_capacity(slots))
    }

    pub fn forget(&mut self, slots: &[usize]) {
        for &slot in slots {
            self.0.get_mut(slot).map(Option::take);
        }
    }

    pub fn recall(&self, slot: usize, token: u32, spec: &LogprobSpec) -> Option<TokenLogprobs> {
        let known = self.0.get(slot)?.as_ref()?;
        let answers = known.chosen.id == token && spec.top <= CACHED_TOP_LOGPROBS && spec.named_ids.is_empty();
        answers.then(|| known.only_best(spec.top))
    }

    /// Stores a slot's score. `record` must have been computed for at least [`CACHED_TOP_LOGPROBS`] alternatives.
    pub fn remember(&mut self, slot: usize, record: &TokenLogprobs) {
        if self.0.len() <= slot {
            self.0.resize(slot + 1, None);
        }
        self.0[slot] = Some(record.only_best(CACHED_TOP_LOGPROBS));
    }
}
