//! Caches prompt logprobs by KV cache slot, so that scoring a cached prefix again does not run the LM head.

use crate::sampling::{Alternative, LogprobSpec, TokenLogprobs};

/// The number of top logprobs that are cached for each position, whatever the first request asked for.
pub const CACHED_TOP_LOGPROBS: usize = 20;
/// The host memory that one position's cached logprobs take.
pub const REMEMBERED_BYTES: usize = size_of::<TokenLogprobs>() + CACHED_TOP_LOGPROBS * size_of::<Alternative>();

/// Holds, for each KV cache slot, the logprobs of the next token in the prompt that was last scored there.
pub struct PromptLogprobCache(Vec<Option<TokenLogprobs>>);

impl PromptLogprobCache {
    /// Reserves capacity for `slots` up front, so that the list is never copied as it grows. The capacity takes no
    /// physical memory until it is used.
    pub fn new(slots: usize) -> Self {
        Self(Vec::with_capacity(slots))
    }

    pub fn forget(&mut self, slots: &[usize]) {
        for &slot in slots {
            if let Some(record) = self.0.get_mut(slot) {
                *record = None;
            }
        }
    }

    pub fn recall(&self, slot: usize, token: u32, spec: &LogprobSpec) -> Option<TokenLogprobs> {
        let known = self.0.get(slot)?.as_ref()?;
        let answers = known.chosen.id == token && spec.top <= CACHED_TOP_LOGPROBS && spec.named_ids.is_empty();
        if !answers || (spec.with_entropy && known.entropy.is_none()) {
            return None;
        }
        Some(TokenLogprobs { entropy: known.entropy.filter(|_| spec.with_entropy), ..known.only_best(spec.top) })
    }

    /// Stores a slot's logprobs. `record` must have been computed for at least [`CACHED_TOP_LOGPROBS`] alternatives.
    pub fn remember(&mut self, slot: usize, record: &TokenLogprobs) {
        if self.0.len() <= slot {
            self.0.resize(slot + 1, None);
        }
        self.0[slot] = Some(record.only_best(CACHED_TOP_LOGPROBS));
    }
}
