//! Converts a `pattern` into the regular language of all strings that contain a match. Look-ahead becomes an
//! intersection of languages.

use std::collections::HashMap;

use fancy_regex::{Assertion, Expr, LookAround};
use llguidance::derivre::{Regex, RegexAst, RegexBuilder};

use super::automaton;
use super::rules::Result;

const ANY_TEXT: &str = "(?s:.*)";
/// A repetition that contains look-ahead is unrolled up to this many times, or its minimum count if that is larger.
const UNROLLED: usize = 4;
const MAX_PATTERN_BYTES: usize = 64 << 10;
const MAX_MATCHER_BYTES: usize = 8 << 20;
const FUEL: u64 = 20_000;

/// Whether a position in a pattern is at the start of the string.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    Yes,
    No,
    Maybe,
}

fn any_text() -> RegexAst {
    RegexAst::Regex(ANY_TEXT.to_owned())
}

pub fn complement(language: RegexAst) -> RegexAst {
    RegexAst::Not(Box::new(language))
}

fn then(first: RegexAst, rest: RegexAst) -> RegexAst {
    if matches!(rest, RegexAst::NoMatch) { rest } else { RegexAst::Concat(vec![first, rest]) }
}

fn either(mut languages: Vec<RegexAst>) -> RegexAst {
    languages.retain(|language| !matches!(language, RegexAst::NoMatch));
    if languages.len() > 1 { RegexAst::Or(languages) } else { languages.pop().unwrap_or(RegexAst::NoMatch) }
}

fn has(expr: &Expr, is_wanted: fn(&Expr) -> bool) -> bool {
    is_wanted(expr)
        || match expr {
            Expr::Concat(items) | Expr::Alt(items) => items.iter().any(|item| has(item, is_wanted)),
            Expr::Group(child) | Expr::Repeat { child, .. } | Expr::LookAround(child, _) => has(child, is_wanted),
            _ => false,
        }
}

fn is_plain(expr: &Expr) -> bool {
    use Expr::{Alt, Any, Concat, Delegate, Empty, Group, Literal, Repeat};
    !has(expr, |expr| {
        !matches!(
            expr,
            Empty | Any { .. } | Literal { .. } | Delegate { .. } | Concat(_) | Alt(_) | Group(_) | Repeat { .. }
        )
    })
}

fn plain(expr: &Expr) -> String {
    let mut text = String::new();
    expr.to_str(&mut text, 3);
    text
}

fn bytes_of(language: &RegexAst) -> usize {
    let own = if let RegexAst::Regex(text) = language { text.len() } else { 0 };
    8 + own + language.get_args().iter().map(bytes_of).sum::<usize>()
}

#[derive(Default)]
struct Translation {
    /// This is set if the translation leaves out some strings that match the pattern.
    is_narrowed: bool,
}

impl Translation {
    /// Returns the language of strings that consist of a match of `expr` followed by a string in `rest`.
    fn followed_by(&mut self, expr: &Expr, rest: RegexAst, start: Start) -> Result<RegexAst> {
        if bytes_of(&rest) > MAX_PATTERN_BYTES {
            return Err("is too large".to_owned());
        }
        let later = if start == Start::No { start } else { Start::Maybe };
        Ok(match expr {
            _ if is_plain(expr) => then(RegexAst::Regex(plain(expr)), rest),
            Expr::Assertion(Assertion::StartText) if start == Start::Yes => rest,
            Expr::Assertion(Assertion::StartText) => {
                self.is_narrowed |= start == Start::Maybe;
                RegexAst::NoMatch
            }
            Expr::Assertion(Assertion::EndText) if matches!(&rest, RegexAst::Regex(text) if text == ANY_TEXT) => {
                RegexAst::EmptyString
            }
            Expr::Assertion(Assertion::EndText) => RegexAst::And(vec![RegexAst::EmptyString, rest]),
            Expr::Group(inner) => self.followed_by(inner, rest, start)?,
            Expr::Alt(branches) => {
                if branches.len() * bytes_of(&rest) > MAX_PATTERN_BYTES {
                    return Err("is too large".to_owned());
                }
                let mut languages = Vec::new();
                for branch in branches {
                    languages.push(self.followed_by(branch, rest.clone(), start)?);
                }
                either(languages)
            }
            Expr::Concat(items) => {
                let empty =
                    items.iter().take_while(|item| matches!(item, Expr::Assertion(_) | Expr::LookAround(..))).count();
                let mut backwards = items.iter().enumerate().rev();
                backwards.try_fold(rest, |rest, (index, item)| {
                    self.followed_by(item, rest, if index <= empty { start } else { later })
                })?
            }
            Expr::LookAround(..) if matches!(rest, RegexAst::NoMatch) => rest,
            Expr::LookAround(ahead, LookAround::LookAhead) => {
                RegexAst::And(vec![self.followed_by(ahead, any_text(), start)?, rest])
            }
            Expr::LookAround(ahead, LookAround::LookAheadNeg) => {
                RegexAst::And(vec![Self::not_ahead(ahead, start)?, rest])
            }
            Expr::Repeat { child, lo, hi, greedy } => {
                self.is_narrowed |= *hi > 1;
                let inner = if let Expr::Group(inner) = &**child { inner } else { child };
                // We narrow `((?!x).)*` by forbidding `x` anywhere in the rest of the string.
                if let Expr::Concat(items) = &**inner
                    && let [Expr::LookAround(ahead, LookAround::LookAheadNeg), body] = &items[..]
                    && is_plain(body)
                {
                    let anywhere = complement(then(any_text(), complement(Self::not_ahead(ahead, start)?)));
                    let repeated = Expr::Repeat { child: Box::new(body.clone()), lo: *lo, hi: *hi, greedy: *greedy };
                    return Ok(RegexAst::And(vec![anywhere, self.followed_by(&repeated, rest, start)?]));
                }
                (0..UNROLLED.clamp(*lo, (*hi).max(*lo))).rev().try_fold(rest.clone(), |after, index| {
                    let once = self.followed_by(child, after, if index == 0 { start } else { later })?;
                    Ok::<_, String>(if index < *lo { once } else { either(vec![rest.clone(), once]) })
                })?
            }
            _ => return Err("has look-behind, a back-reference or a word boundary".to_owned()),
        })
    }

    fn not_ahead(ahead: &Expr, start: Start) -> Result<RegexAst> {
        let mut inner = Self::default();
        let language = inner.followed_by(ahead, any_text(), start)?;
        if inner.is_narrowed { Err("nests its look-ahead too deeply".to_owned()) } else { Ok(complement(language)) }
    }

    fn search(&mut self, pattern: &str) -> Result<RegexAst> {
        let tree = Expr::parse_tree(&llguidance::regex_to_lark(pattern, "dw")).map_err(|_| "is no regex")?;
        if !has(&tree.expr, |expr| *expr == Expr::Assertion(Assertion::StartText)) {
            return Ok(then(any_text(), self.followed_by(&tree.expr, any_text(), Start::No)?));
        }
        let [first, later] = [Start::Yes, Start::No].map(|start| self.followed_by(&tree.expr, any_text(), start));
        Ok(either(vec![first?, then(RegexAst::Regex("(?s:.+)".to_owned()), later?)]))
    }
}

/// Compiles and matches a schema's patterns, and counts the work towards the solver's limit.
#[derive(Default)]
pub struct Patterns {
    pub work: usize,
    matchers: HashMap<String, Regex>,
}

impl Patterns {
    /// Returns a language of strings that match `pattern`, or that don't if `is_negated`. It may leave some out.
    pub fn language(&mut self, pattern: &str, is_negated: bool) -> Result<RegexAst> {
        let mut translation = Translation::default();
        let shown = &pattern[..pattern.floor_char_boundary(80)];
        let language = translation.search(pattern).map_err(|problem| format!("the pattern `{shown}` {problem}"))?;
        self.work += bytes_of(&language);
        Ok(match is_negated {
            true if translation.is_narrowed => RegexAst::NoMatch,
            true => complement(language),
            false => language,
        })
    }

    fn matcher(&mut self, language: &RegexAst) -> Result<Regex> {
        let mut builder = RegexBuilder::new();
        let expression = builder.mk(language).map_err(|cause| format!("a pattern is no regex: {cause}"))?;
        let matcher =
            builder.into_regex_limited(expression, FUEL).map_err(|_| "its patterns are too intricate to combine")?;
        self.work += 200 + matcher.cost() as usize;
        Ok(matcher)
    }

    pub fn matches(&mut self, pattern: &str, text: &str) -> Result<bool> {
        if !self.matchers.contains_key(pattern) {
            if self.matchers.values().map(Regex::num_bytes).sum::<usize>() > MAX_MATCHER_BYTES {
                self.matchers.clear();
            }
            let language = self.language(pattern, false)?;
            let matcher = self.matcher(&language)?;
            self.matchers.insert(pattern.to_owned(), matcher);
        }
        let matcher = self.matchers.get_mut(pattern).expect("it was just added");
        let before = matcher.cost();
        let is_match = matcher.is_match(text);
        self.work += 1 + (matcher.cost() - before) as usize;
        Ok(is_match)
    }

    pub fn is_empty(&mut self, language: &RegexAst) -> Result<bool> {
        Ok(self.matcher(language)?.always_empty())
    }

    /// Writes a language as one pattern without look-ahead.
    pub fn spell(&mut self, language: &RegexAst) -> Result<String> {
        let body = match automaton::plain_text(language) {
            Some(text) => text,
            None => {
                let mut matcher = self.matcher(language)?;
                let text = automaton::spell(&mut matcher, automaton::treats_wide_characters_alike(language));
                self.work += 2000 + matcher.cost() as usize;
                text.ok_or("its look-ahead or its negated patterns take too many states")?
            }
        };
        Ok(format!("^(?:{body})$"))
    }
}
