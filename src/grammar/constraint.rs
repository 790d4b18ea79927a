//! A compiled grammar, and one sequence's progress through it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::distinct::TokenClasses;
use super::matcher::{GrammarError, Matcher};
use crate::text::{ClosingMatch, Next, Part, Thinking, TokenBytes};

/// The token tables that all grammars of one model share.
pub(super) struct Alphabet {
    pub tokens: Arc<TokenBytes>,
    pub end_ids: Vec<u32>,
    pub blank_ids: Vec<u32>,
    pub overrunning_ids: OnceLock<[Vec<u32>; ClosingMatch::LENGTH]>,
    pub classes: TokenClasses,
}

impl Alphabet {
    /// Returns the tokens that would end a plain-text reasoning marker and run on into the answer, where the grammar
    /// couldn't check them.
    fn overrunning(&self, found: ClosingMatch) -> &[u32] {
        let after = |count| {
            let ids = 0..self.tokens.vocabulary() as u32;
            ids.filter(|&id| ClosingMatch(count).is_overrun_by(self.tokens.bytes(id))).collect()
        };
        &self.overrunning_ids.get_or_init(|| std::array::from_fn(after))[found.0]
    }
}

/// A guard for memory that was charged to a budget. Dropping it releases the charge.
pub type Charged = Box<dyn Send + Sync>;

pub(super) struct Compiled {
    /// A matcher at the start of the grammar. Its lexer already has the states that the first mask needs.
    pub fresh: Mutex<Matcher>,
    pub bytes: usize,
    pub copy_bytes: usize,
    pub _charge: Charged,
}

#[derive(Clone)]
pub struct Grammar {
    pub(super) compiled: Arc<Compiled>,
    pub(super) alphabet: Arc<Alphabet>,
    /// The processor time that compiling took, or `None` if the grammar came from the cache.
    pub compile_time: Option<Duration>,
}

impl Grammar {
    /// Returns the initial memory that one sequence needs: its own copy of the parser, and another for draft tokens.
    pub fn sequence_bytes(&self) -> usize {
        2 * self.compiled.copy_bytes
    }

    pub fn start(&self, thinking: Thinking) -> Constraint {
        let matcher = self.compiled.fresh.lock().clone();
        let mut constraint = Constraint { matcher, thinking, alphabet: Arc::clone(&self.alphabet), forced: Vec::new() };
        constraint.find_forced();
        constraint
    }
}

/// One sequence's state in a grammar. The grammar applies to the answer, so a thinking model may reason freely first.
#[derive(Clone)]
pub struct Constraint {
    matcher: Matcher,
    thinking: Thinking,
    alphabet: Arc<Alphabet>,
    forced: Vec<u32>,
}

impl Constraint {
    pub fn forced_tokens(&self) -> &[u32] {
        &self.forced
    }

    /// Returns the memory that this state has gained since the last call.
    pub fn take_growth(&mut self) -> usize {
        self.matcher.take_growth()
    }

    fn find_forced(&mut self) {
        self.forced = if self.thinking.next() == Next::Answer { self.matcher.forced_tokens() } else { Vec::new() };
    }

    /// Returns true if the answer so far is a whole match of the grammar, so that the reply may end.
    pub fn is_complete(&mut self) -> bool {
        !matches!(self.thinking.next(), Next::Reasoning | Next::OneOf(_)) && self.matcher.is_complete()
    }

    /// Sets a bit for each token that may come next.
    pub fn write_mask(&mut self, mask: &mut Vec<u32>) -> Result<(), GrammarError> {
        let Alphabet { tokens, end_ids, blank_ids, classes, .. } = &*self.alphabet;
        let words = tokens.vocabulary().div_ceil(32);
        let next = self.thinking.next();
        match next {
            Next::Reasoning => {
                // End tokens are masked during the reasoning, so that a reply can't end by itself without an answer.
                mask.resize(words, u32::MAX);
                let overrunning =
                    self.thinking.closing_match().map_or(&[][..], |found| self.alphabet.overrunning(found));
                for &id in end_ids.iter().chain(overrunning) {
                    mask[id as usize / 32] &= !(1 << (id % 32));
                }
            }
            Next::OneOf(_) => mask.resize(words, 0),
            _ => self.matcher.write_mask(classes, words, mask)?,
        }
        let besides = match &next {
            Next::OneOf(ids) => &ids[..],
            Next::AnswerOr(id) => std::slice::from_ref(id),
            Next::AnswerOrBlank => blank_ids,
            Next::Reasoning | Next::Answer => &[],
        };
        for &id in besides {
            mask[id as usize / 32] |= 1 << (id % 32);
        }
        Ok(())
    }

    /// Moves past `token`. An error stays in the matcher, and is returned when the next mask is written.
    pub fn advance(&mut self, token: u32) {
        let part = self.thinking.place(token, false, &self.alphabet.tokens).part;
        if part == Part::Answer {
            self.matcher.advance(token);
        }
        self.find_forced();
    }
}
