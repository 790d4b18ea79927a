//! A compiled grammar, and one sequence's progress through it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use llguidance::{Matcher, TokenParser};
use parking_lot::Mutex;

use super::distinct::{DistinctItems, is_structural};
use super::size::GrowthMeter;
use crate::text::{ClosingMatch, Next, Part, Thinking, TokenBytes};

/// Text that a grammar forces is limited in length, because it is retokenized after each token, during the engine step.
pub(super) const MAX_FORCED_BYTES: usize = 4096;

/// Says why a sequence can't go on through its grammar.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum GrammarError {
    #[error("it leaves no choice for more than {MAX_FORCED_BYTES} bytes in a row")]
    ForcedTextTooLong,
    /// The matcher gave up, usually at one of its limits.
    #[error("{0}")]
    Matcher(String),
}

/// The token tables that all grammars of one model share.
pub(super) struct Alphabet {
    pub tokens: Arc<TokenBytes>,
    pub end_ids: Vec<u32>,
    pub blank_ids: Vec<u32>,
    pub overrunning_ids: OnceLock<[Vec<u32>; ClosingMatch::LENGTH]>,
    pub structural_ids: OnceLock<Vec<u32>>,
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

    /// Masks out the tokens that would repeat an array item. If that would leave no token, the mask is left unchanged,
    /// because the array only looks like one with `uniqueItems`.
    fn forbid_repetitions(&self, distinct: &DistinctItems, mask: &mut [u32]) {
        let bytes = |id: u32| self.tokens.bytes(id);
        let structural = self
            .structural_ids
            .get_or_init(|| (0..self.tokens.vocabulary() as u32).filter(|&id| is_structural(bytes(id))).collect());
        let allowed = structural.iter().filter(|&&id| mask[id as usize / 32] >> (id % 32) & 1 == 1);
        let repeating = Vec::from_iter(allowed.filter(|&&id| !distinct.allows(bytes(id))));
        if repeating.len() < mask.iter().map(|word| word.count_ones() as usize).sum::<usize>() {
            for &id in repeating {
                mask[id as usize / 32] &= !(1 << (id % 32));
            }
        }
    }
}

/// A guard for memory that was charged to a budget. Dropping it releases the charge.
pub type Charged = Box<dyn Send + Sync>;

pub(super) struct Compiled {
    /// A parser at the start of the grammar. Its lexer already has the states that the first mask needs.
    pub fresh: Mutex<TokenParser>,
    pub distinct: Option<DistinctItems>,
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
        let parser = self.compiled.fresh.lock().deep_clone();
        let growth = GrowthMeter::new(&parser.parser);
        let matcher = OwnMatcher(Matcher::new(Ok(parser)));
        let alphabet = Arc::clone(&self.alphabet);
        let distinct = self.compiled.distinct.clone();
        let mut constraint = Constraint { matcher, distinct, thinking, alphabet, forced: Ok(Vec::new()), growth };
        constraint.find_forced();
        constraint
    }
}

/// A matcher whose clones each have their own lexer. A shared lexer would need a lock between threads, and draft tokens
/// that exceeded its limits would fail the sequence too.
struct OwnMatcher(Matcher);

impl Clone for OwnMatcher {
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

/// One sequence's state in a grammar. The grammar applies to the answer, so a thinking model may reason freely first.
#[derive(Clone)]
pub struct Constraint {
    matcher: OwnMatcher,
    distinct: Option<DistinctItems>,
    thinking: Thinking,
    alphabet: Arc<Alphabet>,
    forced: Result<Vec<u32>, GrammarError>,
    growth: GrowthMeter,
}

/// Shortens an llguidance error to one line, without its backtrace or the mark for the parser state that it left out.
pub(super) fn short_cause(error: impl ToString) -> String {
    let text = error.to_string().replace("<non-verbose/>", "");
    let words: Vec<_> = text.split("Stack backtrace").next().unwrap_or_default().split_whitespace().collect();
    words.join(" ").chars().take(400).collect()
}

pub(super) fn check_forced_text(matcher: &mut Matcher) -> Result<(), GrammarError> {
    let is_short = matcher.is_stopped() || matcher.compute_ff_bytes().len() <= MAX_FORCED_BYTES;
    if is_short { Ok(()) } else { Err(GrammarError::ForcedTextTooLong) }
}

impl Constraint {
    pub fn forced_tokens(&self) -> &[u32] {
        self.forced.as_deref().unwrap_or_default()
    }

    /// Returns the memory that this state has gained since the last call.
    pub fn take_growth(&mut self) -> usize {
        self.growth.take()
    }

    fn find_forced(&mut self) {
        let is_inside = self.thinking.next() == Next::Answer && !self.matcher.0.is_stopped();
        self.forced = if is_inside {
            check_forced_text(&mut self.matcher.0).map(|()| self.matcher.0.compute_ff_tokens())
        } else {
            Ok(Vec::new())
        };
    }

    /// Sets a bit for each token that may come next.
    pub fn write_mask(&mut self, mask: &mut Vec<u32>) -> Result<(), GrammarError> {
        self.forced.as_ref().map_err(GrammarError::clone)?;
        let Alphabet { tokens, end_ids, blank_ids, .. } = &*self.alphabet;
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
            _ => {
                let allowed =
                    self.matcher.0.compute_mask_or_eos().map_err(|error| GrammarError::Matcher(short_cause(error)))?;
                mask.extend(&allowed.as_slice()[..words]);
                if let Some(distinct) = &self.distinct {
                    self.alphabet.forbid_repetitions(distinct, mask);
                }
            }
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
        if part == Part::Answer && !self.matcher.0.is_stopped() {
            if let Ok(stats) = self.matcher.0.last_step_stats() {
                self.growth.add_token(self.alphabet.tokens.bytes(token).len(), stats);
            }
            self.matcher.0.consume_token(token).ok();
            if let Some(distinct) = &mut self.distinct {
                distinct.push(self.alphabet.tokens.bytes(token));
            }
        }
        self.find_forced();
    }
}
