//! Keeps the items of a `uniqueItems` array and the keys of a counted object from repeating, which no grammar can do.
//!
//! The grammar accepts [`DISTINCT_MARK`] after the opening bracket of such a container, and nowhere else. We find the
//! containers by probing for that byte, and never let a reply have it. A token is masked if it would complete a repeated
//! member, or if the grammar could then go on only to repeated members.

mod members;
mod probe;

use std::sync::OnceLock;

use llguidance::TokenParser;
use llguidance::toktrie::{Recognizer, SimpleVob, TokTrie};
pub use members::DistinctMembers;
use probe::Probe;

/// This byte never occurs in UTF-8.
pub const DISTINCT_MARK: u8 = 0xfe;

pub struct TooManyProbes;

/// The tokens that can begin or end a member, which are found once for a vocabulary.
#[derive(Default)]
pub struct TokenClasses(OnceLock<Vec<u32>>);

impl TokenClasses {
    fn structural(&self, trie: &TokTrie) -> &[u32] {
        let is_structural = |id: &u32| {
            !trie.is_special_token(*id)
                && trie.token(*id).iter().any(|byte| b"[]{},".contains(byte) || *byte == DISTINCT_MARK)
        };
        self.0.get_or_init(|| (0..trie.vocab_size() as u32).filter(is_structural).collect())
    }
}

impl DistinctMembers {
    fn probe<T>(&mut self, parser: &mut TokenParser, work: impl FnOnce(&mut Probe, &TokTrie) -> T) -> T {
        let TokenParser { parser, token_env, .. } = parser;
        let forced = parser.currently_forced_bytes().to_vec();
        parser.with_recognizer(|grammar| {
            grammar.trie_started("distinct");
            let mut probe = Probe::new(self, grammar, forced);
            let result = work(&mut probe, token_env.tok_trie());
            grammar.trie_finished();
            result
        })
    }

    /// Moves past `token`. Call this before the parser does the same.
    pub fn advance(&mut self, parser: &mut TokenParser, token: u32) {
        self.probe(parser, |probe, trie| {
            !trie.is_special_token(token) && trie.token(token).iter().all(|&byte| probe.push(byte))
        });
        if self.is_idle() {
            *self = Self::default();
        }
    }

    pub fn forbid_repetitions(
        &mut self,
        parser: &mut TokenParser,
        classes: &TokenClasses,
        allowed: &mut SimpleVob,
    ) -> Result<(), TooManyProbes> {
        self.probe(parser, |probe, trie| {
            if probe.is_at_risk() {
                probe.check_subtree(trie, trie.root(), allowed)?;
            }
            let is_in_string = probe.members.is_in_string();
            let is_outside = probe.members.is_idle();
            for &id in classes.structural(trie) {
                let bytes = trie.token(id);
                let has = |wanted: &[u8]| bytes.iter().any(|byte| wanted.contains(byte));
                let is_harmless = (is_in_string && !has(b"\"")) || (is_outside && !has(b"[{"));
                if allowed.is_allowed(id) && !is_harmless && probe.after(bytes, Probe::is_viable)? != Some(true) {
                    allowed.disallow_token(id);
                }
            }
            Ok(())
        })
    }
}
