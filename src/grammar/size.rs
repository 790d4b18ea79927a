//! Estimates llguidance's memory use. It reports only its lexer's tables, so we derive the rest from counts.

use llguidance::earley::{Parser, ParserStats};

/// The lexer's reported size is multiplied by this, because it omits the spare capacity of tables that grow by
/// doubling.
const LEXER_SLACK: usize = 3;
const ITEM_BYTES: usize = 32;
const ROW_BYTES: usize = 256;

/// Returns the most memory that compiling takes. Even a short source can repeat a rule up to the limit on symbols.
pub fn compiling_bytes(source_bytes: usize, expanded_bytes: usize) -> usize {
    (12 << 20) + 384 * source_bytes + 16 * expanded_bytes
}

fn lexer_bytes(parser: &Parser) -> usize {
    LEXER_SLACK * parser.lexer_stats().num_bytes
}

/// Returns the memory of a copy of a fresh parser. Copies share the rules, but not the lexer.
pub fn copy_bytes(parser: &Parser, source_bytes: usize) -> usize {
    (64 << 10) + lexer_bytes(parser) + 64 * source_bytes
}

/// Returns the memory of a fresh parser, including its rules.
pub fn compiled_bytes(parser: &Parser, source_bytes: usize) -> usize {
    copy_bytes(parser, source_bytes) + 128 * source_bytes
}

/// Tracks how a sequence's matcher grows: masks add lexer states, and each consumed byte adds parser items.
#[derive(Clone)]
pub struct GrowthMeter {
    reported_lexer_bytes: usize,
    unreported_bytes: usize,
}

impl GrowthMeter {
    pub fn new(parser: &Parser) -> Self {
        Self { reported_lexer_bytes: lexer_bytes(parser), unreported_bytes: 0 }
    }

    /// Estimates a token's parser rows from `mask`, the statistics of computing the mask that allowed the token.
    pub fn add_token(&mut self, token_bytes: usize, mask: &ParserStats) {
        self.unreported_bytes += token_bytes * (ROW_BYTES + ITEM_BYTES * mask.all_items / mask.rows.max(1));
    }

    /// Returns the growth since the last call. It is doubled, because draft tokens are checked on a copy of the
    /// matcher.
    pub fn take(&mut self, parser: &Parser) -> usize {
        let lexer_growth = lexer_bytes(parser).saturating_sub(self.reported_lexer_bytes);
        self.reported_lexer_bytes += lexer_growth;
        2 * (lexer_growth + std::mem::take(&mut self.unreported_bytes))
    }
}
