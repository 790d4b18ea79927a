//! The memory that llguidance takes. It reports only its lexer's tables, so the rest is worked out from counts.

use std::sync::Arc;

use llguidance::earley::{Parser, ParserStats};

/// The lexer's own count leaves out the slack of its tables, which double as they grow.
const LEXER_SLACK: usize = 3;
/// The limits on the rules, patterns and text that narrowing a schema keeps come to this.
pub const NARROWING_BYTES: usize = 64 << 20;
const ITEM_BYTES: usize = 32;
const ROW_BYTES: usize = 256;

/// Returns the most that compiling takes. A short source can repeat a rule up to the limit on symbols.
pub fn compiling_bytes(source_bytes: usize, expanded_bytes: usize) -> usize {
    (12 << 20) + 384 * source_bytes + 16 * expanded_bytes
}

fn lexer_bytes(parser: &Parser) -> usize {
    LEXER_SLACK * parser.lexer_stats().num_bytes
}

/// Returns what a copy of a fresh parser takes. Copies share the rules, but not the lexer.
pub fn copy_bytes(parser: &Parser, source_bytes: usize) -> usize {
    (64 << 10) + lexer_bytes(parser) + 64 * source_bytes
}

/// Returns what a fresh parser takes with its rules.
pub fn compiled_bytes(parser: &Parser, source_bytes: usize) -> usize {
    copy_bytes(parser, source_bytes) + 128 * source_bytes
}

/// Follows what a sequence's matcher gains: lexer states as masks explore them, and parser items for each byte.
#[derive(Clone)]
pub struct GrowthMeter {
    /// This shares the matcher's lexer, which the matcher itself doesn't show.
    parser: Arc<parking_lot::Mutex<Parser>>,
    reported_lexer_bytes: usize,
    unreported_bytes: usize,
}

impl GrowthMeter {
    pub fn new(parser: &Parser) -> Self {
        Self { parser: Arc::new(parser.clone().into()), reported_lexer_bytes: lexer_bytes(parser), unreported_bytes: 0 }
    }

    /// `mask` has the counts of the mask that allowed the token. Its rows are like those that the token's bytes add.
    pub fn add_token(&mut self, token_bytes: usize, mask: &ParserStats) {
        self.unreported_bytes += token_bytes * (ROW_BYTES + ITEM_BYTES * mask.all_items / mask.rows.max(1));
    }

    /// Returns the growth since the last call, counted twice since a draft works on a copy.
    pub fn take(&mut self) -> usize {
        let lexer_growth = lexer_bytes(&self.parser.lock()).saturating_sub(self.reported_lexer_bytes);
        self.reported_lexer_bytes += lexer_growth;
        2 * (lexer_growth + std::mem::take(&mut self.unreported_bytes))
    }
}
