//! The tokenizer as llguidance sees it.

use std::sync::Arc;

use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};

use crate::text::Tokenizer;

pub struct Vocabulary {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
}

impl Vocabulary {
    /// Builds a vocabulary in which a grammar's plain text never matches a special token, an end token or one of
    /// `markers`. `end_ids` must not be empty.
    pub fn new(tokenizer: Arc<Tokenizer>, end_ids: &[u32], markers: &[u32]) -> Self {
        let tokens = tokenizer.bytes();
        let word = |id: u32| match tokens.bytes(id) {
            bytes if tokens.is_special(id) || end_ids.contains(&id) || markers.contains(&id) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
            }
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
            bytes => bytes.to_vec(),
        };
        let words: Vec<_> = (0..tokens.vocabulary() as u32).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end_ids[0]), &words).with_eos_tokens(end_ids);
        Self { trie, tokenizer }
    }

    /// Tokenizes `lead` followed by `text`, and returns the last tokens if they spell exactly `text`.
    fn spelled_after(&self, lead: &str, text: &str) -> Option<Vec<u32>> {
        let mut ids = self.tokenizer.encode(&[lead, text].concat(), false).ok()?;
        let mut rest = text.as_bytes();
        let mut first = ids.len();
        while !rest.is_empty() {
            first = first.checked_sub(1)?;
            rest = rest.strip_suffix(self.trie.token(ids[first]))?;
        }
        Some(ids.split_off(first))
    }
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Splits text that a grammar forces as the model's tokenizer would. If the tokenizer adds a leading space, a line
    /// break before the text prevents that.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let usual = str::from_utf8(bytes)
            .ok()
            .and_then(|text| ["", "\n"].iter().find_map(|lead| self.spelled_after(lead, text)));
        usual.unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}
