//! Drives llguidance's parser token by token. Its own `Matcher` hides the parser, which `distinct` has to probe.

use std::panic::AssertUnwindSafe;

use llguidance::TokenParser;
use llguidance::panic_utils::catch_unwind;

use super::distinct::{DistinctMembers, TokenClasses};
use super::size::GrowthMeter;

/// Text that a grammar forces is limited in length, because it is retokenized after each token, during the engine step.
pub(super) const MAX_FORCED_BYTES: usize = 4096;

/// Says why a sequence can't go on through its grammar.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum GrammarError {
    #[error("it leaves no choice for more than {MAX_FORCED_BYTES} bytes in a row")]
    ForcedTextTooLong,
    #[error("finding the items that `uniqueItems` still allows passes the limit on work")]
    TooFewItemsLeft,
    /// The parser gave up, usually at one of its limits.
    #[error("{0}")]
    Parser(String),
}

/// Shortens an llguidance error to one line, without its backtrace or the mark for the parser state that it left out.
pub(super) fn short_cause(error: impl ToString) -> String {
    let text = error.to_string().replace("<non-verbose/>", "");
    let words: Vec<_> = text.split("Stack backtrace").next().unwrap_or_default().split_whitespace().collect();
    words.join(" ").chars().take(400).collect()
}

pub(super) struct Matcher {
    parser: TokenParser,
    distinct: Option<DistinctMembers>,
    growth: GrowthMeter,
    /// After an error, the parser is never used again.
    error: Option<GrammarError>,
}

/// A clone has its own lexer. A shared lexer would need a lock between threads, and draft tokens that exceeded its
/// limits would fail the sequence too.
impl Clone for Matcher {
    fn clone(&self) -> Self {
        // A panic may have poisoned the lexer's lock.
        let parser = if self.error.is_some() { self.parser.clone() } else { self.parser.deep_clone() };
        Self { parser, distinct: self.distinct.clone(), growth: self.growth.clone(), error: self.error.clone() }
    }
}

impl Matcher {
    pub fn new(mut parser: TokenParser, has_distinct_members: bool) -> Self {
        parser.start_without_prompt();
        let growth = GrowthMeter::new(&parser.parser);
        Self { parser, distinct: has_distinct_members.then(DistinctMembers::default), growth, error: None }
    }

    pub fn parser(&self) -> &TokenParser {
        &self.parser
    }

    /// Runs `work` unless there has been an error. An error or a panic in it fails only this matcher.
    fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, GrammarError>) -> Result<T, GrammarError> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        let result = catch_unwind(AssertUnwindSafe(|| Ok(work(self)))).unwrap_or_else(|panic| Err(parser_error(panic)));
        self.error = result.as_ref().err().cloned();
        result
    }

    /// Returns the next tokens for as long as the grammar leaves no choice. An error is kept for the next mask.
    pub fn forced_tokens(&mut self) -> Vec<u32> {
        let forced = self.guarded(|Self { parser, .. }| {
            if parser.stopped() {
                return Ok(Vec::new());
            }
            if parser.force_bytes().len() > MAX_FORCED_BYTES {
                return Err(GrammarError::ForcedTextTooLong);
            }
            Ok(parser.compute_ff_tokens())
        });
        forced.unwrap_or_default()
    }

    /// Returns true if the text so far is a whole match.
    pub fn is_complete(&mut self) -> bool {
        self.guarded(|Self { parser, .. }| Ok(parser.stopped() || parser.is_accepting())).unwrap_or_default()
    }

    /// Appends `words` words to `mask`, with a bit set for each token that may come next.
    pub fn write_mask(
        &mut self,
        classes: &TokenClasses,
        words: usize,
        mask: &mut Vec<u32>,
    ) -> Result<(), GrammarError> {
        self.guarded(|Self { parser, distinct, .. }| {
            if parser.stopped() {
                mask.extend(&parser.token_env.tok_trie().eos_token_set().as_slice()[..words]);
                return Ok(());
            }
            let mut allowed = parser.compute_mask().map_err(parser_error)?;
            if let Some(distinct) = distinct {
                distinct
                    .forbid_repetitions(parser, classes, &mut allowed)
                    .map_err(|_| GrammarError::TooFewItemsLeft)?;
            }
            mask.extend(&allowed.as_slice()[..words]);
            Ok(())
        })
    }

    /// Moves past `token`. An error is kept for the next mask.
    pub fn advance(&mut self, token: u32) {
        let _ = self.guarded(|Self { parser, distinct, growth, .. }| {
            if parser.stopped() {
                return Ok(());
            }
            growth.add_token(parser.token_env.tok_trie().token_len(token), parser.last_step_stats());
            if let Some(distinct) = distinct {
                distinct.advance(parser, token);
            }
            if parser.consume_token(token).map_err(parser_error)? > 0 {
                return Err(GrammarError::Parser("a rule with `stop` would take back tokens".to_owned()));
            }
            parser.check_stop().map(drop).map_err(parser_error)
        });
    }

    /// Returns the memory that this matcher has gained since the last call.
    pub fn take_growth(&mut self) -> usize {
        if self.error.is_some() { 0 } else { self.growth.take(&self.parser.parser) }
    }
}

fn parser_error(error: impl ToString) -> GrammarError {
    GrammarError::Parser(short_cause(error))
}
