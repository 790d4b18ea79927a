//! Builds a context-free grammar in llguidance's own representation, within a budget of work.

use std::cell::Cell;
use std::collections::HashMap;

use llguidance::api::{GenGrammarOptions, GrammarId, GrammarInit, SkipSpec};
use llguidance::derivre::{ExprRef, RegexAst};
use llguidance::earley::lexerspec::{LexemeIdx, LexerSpec};
use llguidance::earley::{Grammar, SymIdx, SymbolProps};

use super::matcher::short_cause;

/// One unit of work keeps at most about this much memory.
pub const WORK_BYTES: usize = 10;
const SYMBOL_WORK: usize = 50;
const RULE_WORK: usize = 20;

type Result<T> = std::result::Result<T, String>;

/// Bounds both the time and the memory of building a grammar.
pub struct Budget(Cell<usize>);

impl Budget {
    pub fn new(work: usize) -> Self {
        Self(work.into())
    }

    pub fn left(&self) -> usize {
        self.0.get()
    }

    /// Counts work without failing. If that uses the budget up, the next call of [`Self::spend`] fails.
    pub fn count(&self, work: usize) {
        self.0.set(self.left().saturating_sub(work));
    }

    pub fn spend(&self, work: usize) -> Result<()> {
        self.count(work);
        if self.left() > 0 { Ok(()) } else { Err("the schema passes the limit on the work of compiling".to_owned()) }
    }
}

pub struct Cfg<'a> {
    grammar: Grammar,
    lexer: LexerSpec,
    budget: &'a Budget,
    terminals: HashMap<LexemeIdx, SymIdx>,
    /// Whether some array or object needs the check in `distinct`.
    pub has_distinct_members: bool,
}

impl<'a> Cfg<'a> {
    pub fn new(budget: &'a Budget) -> Result<Self> {
        let lexer = LexerSpec::new().map_err(short_cause)?;
        let mut cfg =
            Self { grammar: Grammar::new(None), lexer, budget, terminals: HashMap::new(), has_distinct_members: false };
        cfg.skip_nothing()?;
        let start = cfg.symbol()?;
        cfg.grammar.sym_props_mut(start).is_start = true;
        Ok(cfg)
    }

    /// Lets one match of `skipped` stand between the terminals of the symbols that are added from now on.
    pub fn skip_between_tokens(&mut self, skipped: RegexAst) -> Result<()> {
        self.lexer.setup_lexeme_class_with_skip(SkipSpec::once(skipped)).map(drop).map_err(short_cause)
    }

    pub fn skip_nothing(&mut self) -> Result<()> {
        self.lexer.setup_lexeme_class_with_skip(SkipSpec::unbounded(RegexAst::NoMatch)).map(drop).map_err(short_cause)
    }

    pub fn symbol_count(&self) -> usize {
        self.grammar.num_symbols()
    }

    /// Adds a symbol that has no rules yet.
    pub fn symbol(&mut self) -> Result<SymIdx> {
        self.budget.spend(SYMBOL_WORK)?;
        Ok(self
            .grammar
            .fresh_symbol_ext("", SymbolProps { grammar_id: self.lexer.current_class, ..SymbolProps::default() }))
    }

    pub fn add_rule(&mut self, symbol: SymIdx, sequence: &[SymIdx]) -> Result<()> {
        self.budget.spend(RULE_WORK + 4 * sequence.len())?;
        self.grammar.add_rule(symbol, sequence.to_vec()).map_err(short_cause)
    }

    pub fn alternatives(&mut self, sequences: &[Vec<SymIdx>]) -> Result<SymIdx> {
        let symbol = self.symbol()?;
        for sequence in sequences {
            self.add_rule(symbol, sequence)?;
        }
        Ok(symbol)
    }

    /// Wraps a symbol that skips other text between its terminals than the symbols that are added now.
    pub fn subgrammar(&mut self, inner: SymIdx) -> Result<SymIdx> {
        let start = self.alternatives(&[vec![inner]])?;
        let grammar_id = self.grammar.sym_props(inner).grammar_id;
        *self.grammar.sym_props_mut(start) = SymbolProps { grammar_id, is_start: true, ..SymbolProps::default() };
        let outer = self.symbol()?;
        let options = GenGrammarOptions { grammar: GrammarId::Name(String::new()), temperature: None };
        self.grammar.make_gen_grammar(outer, options).map_err(short_cause)?;
        self.grammar.link_gen_grammar(outer, start).map_err(short_cause)?;
        Ok(outer)
    }

    pub fn regex(&mut self, language: &RegexAst) -> Result<ExprRef> {
        let before = self.lexer.cost();
        let expression = self.lexer.regex_builder.mk(language).map_err(short_cause)?;
        self.budget.spend(2 * (self.lexer.cost() - before) as usize)?;
        Ok(expression)
    }

    fn lexeme(&mut self, lexeme: LexemeIdx) -> Result<SymIdx> {
        // llguidance compares a new lexeme with every earlier one.
        self.budget.spend(self.terminals.len() / 256)?;
        if !self.terminals.contains_key(&lexeme) {
            let symbol = self.symbol()?;
            self.grammar.make_terminal(symbol, lexeme, &self.lexer).map_err(short_cause)?;
            self.terminals.insert(lexeme, symbol);
        }
        Ok(self.terminals[&lexeme])
    }

    /// Matches the longest text that it can.
    pub fn terminal(&mut self, language: RegexAst) -> Result<SymIdx> {
        let language = RegexAst::ExprRef(self.regex(&language)?);
        let lexeme = self.lexer.add_greedy_lexeme(String::new(), language, false, None, usize::MAX);
        self.lexeme(lexeme.map_err(short_cause)?)
    }

    /// Matches the shortest text that it can.
    pub fn lazy_terminal(&mut self, language: RegexAst) -> Result<SymIdx> {
        let language = RegexAst::ExprRef(self.regex(&language)?);
        let lexeme =
            self.lexer.add_rx_and_stop(String::new(), language, RegexAst::EmptyString, true, usize::MAX, false);
        self.lexeme(lexeme.map_err(short_cause)?)
    }

    pub fn literal(&mut self, text: &str) -> Result<SymIdx> {
        self.terminal(RegexAst::Literal(text.to_owned()))
    }

    pub fn token(&mut self, id: u32) -> Result<SymIdx> {
        let lexeme = self.lexer.add_special_token(format!("<[{id}]>"), vec![id..=id]);
        self.lexeme(lexeme.map_err(short_cause)?)
    }

    /// Matches `symbol` from `min` to `max` times. The counts are halved at each level, so a large one takes few rules.
    pub fn repeat(&mut self, symbol: SymIdx, min: usize, max: Option<usize>) -> Result<SymIdx> {
        let Some(max) = max else {
            let required = self.repeat(symbol, min, Some(min))?;
            let list = self.alternatives(&[vec![required]])?;
            self.add_rule(list, &[list, symbol])?;
            return Ok(list);
        };
        let sequences = match (min, max) {
            (0, 0) => vec![vec![]],
            (0, 1) => vec![vec![], vec![symbol]],
            (0, _) if max % 2 == 0 => vec![vec![], vec![symbol, self.repeat(symbol, 0, Some(max - 1))?]],
            (0, _) => {
                let pair = self.alternatives(&[vec![symbol; 2]])?;
                let pairs = self.repeat(pair, 0, Some(max / 2))?;
                vec![vec![pairs], vec![pairs, symbol]]
            }
            _ if min < max => {
                vec![vec![self.repeat(symbol, min, Some(min))?, self.repeat(symbol, 0, Some(max - min))?]]
            }
            _ => {
                let half = self.repeat(symbol, min / 2, Some(min / 2))?;
                vec![[vec![half; 2], vec![symbol; min % 2]].concat()]
            }
        };
        self.alternatives(&sequences)
    }

    /// Returns the grammar that matches `start`.
    pub fn finish(mut self, start: SymIdx) -> Result<GrammarInit> {
        self.add_rule(self.grammar.start(), &[start])?;
        Ok(GrammarInit::Internal(self.grammar, self.lexer))
    }
}
