//! Chooses the context length and the size of the KV cache.

use crate::tensor::{PAGE_TOKENS, PageGroups};

/// If one full context needs more than the default share of memory, the default cache may grow up to this share.
const LONG_CONTEXT_SHARE: f64 = 0.5;
/// By default the cache never holds more than this many full contexts.
const DEFAULT_CONTEXTS: usize = 64;

#[derive(Clone, Copy, Debug, Default)]
pub struct CapacityRequest {
    pub max_model_len: Option<usize>,
    pub kv_cache_tokens: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Capacity {
    pub max_model_len: usize,
    /// The cache's size, as the number of tokens whose keys and values would fit for every layer.
    pub tokens: usize,
    pub pages: usize,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum CapacityError {
    #[error("--max-model-len {context} is more than the model's {model_positions} positions")]
    ContextTooLong { context: usize, model_positions: usize },
    #[error(
        "a KV cache of {tokens} tokens doesn't fit: beside the weights, the memory limit has room for \
         {affordable_tokens}; lower --kv-cache-tokens or --max-model-len"
    )]
    CacheTooLarge { tokens: usize, affordable_tokens: usize },
    #[error("--kv-cache-tokens {tokens} can't hold one context of --max-model-len {context}, which takes {needed}")]
    CacheTooSmall { tokens: usize, context: usize, needed: usize },
}

impl CapacityRequest {
    /// Fills in the defaults and checks the sizes. A cache of `affordable_tokens` would fill all the memory that the
    /// weights leave, and by default it takes `usual_share` of that.
    pub fn resolve(
        self,
        model_positions: usize,
        groups: &PageGroups,
        affordable_tokens: usize,
        usual_share: f64,
    ) -> Result<Capacity, CapacityError> {
        let context = self.max_model_len.unwrap_or(model_positions);
        if context > model_positions {
            return Err(CapacityError::ContextTooLong { context, model_positions });
        }
        let tokens_for = |context: usize| match groups.is_plain() {
            true => context,
            false => groups.pages_for(context).div_ceil(groups.tables()) * PAGE_TOKENS,
        };
        let default = || {
            let tokens_in = |share: f64| (affordable_tokens as f64 * share) as usize;
            let usual = tokens_in(usual_share).min(DEFAULT_CONTEXTS * tokens_for(context));
            let limit = if self.max_model_len.is_some() { usize::MAX } else { tokens_in(LONG_CONTEXT_SHARE) };
            let one_context = tokens_for(context).min(limit);
            usual.max(one_context).max(tokens_for(PAGE_TOKENS))
        };
        let tokens = self.kv_cache_tokens.unwrap_or_else(default).max(PAGE_TOKENS);
        if tokens > affordable_tokens {
            return Err(CapacityError::CacheTooLarge { tokens, affordable_tokens });
        }
        let whole_pages = tokens.next_multiple_of(PAGE_TOKENS);
        let room = if groups.is_plain() { tokens } else { whole_pages };
        let longest = (1..=context).rfind(|&positions| tokens_for(positions) <= room);
        let Some(max_model_len) = longest.filter(|&longest| longest == context || self.max_model_len.is_none()) else {
            let context = self.max_model_len.unwrap_or(1);
            return Err(CapacityError::CacheTooSmall { tokens, context, needed: tokens_for(context) });
        };
        Ok(Capacity { max_model_len, tokens: whole_pages, pages: whole_pages / PAGE_TOKENS * groups.tables() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_context_shrinks_to_the_memory_and_an_explicit_one_is_refused() {
        let (default, plain) = (CapacityRequest::default(), &PageGroups::default());
        assert_eq!(
            default.resolve(8192, plain, 160_000, 0.25),
            Ok(Capacity { max_model_len: 8192, tokens: 40_000, pages: 2500 })
        );
        assert_eq!(
            default.resolve(8192, plain, 3200, 0.25),
            Ok(Capacity { max_model_len: 1600, tokens: 1600, pages: 100 })
        );
        let explicit = CapacityRequest { max_model_len: Some(8192), ..default };
        assert!(explicit.resolve(8192, plain, 3200, 0.25).unwrap_err().to_string().contains("room for 3200"));
    }
}
