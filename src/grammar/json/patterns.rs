//! Converts a `pattern` into the regular language of all strings that contain a match. Look-ahead becomes an
//! intersection of languages.

use fancy_regex::{Assertion, Expr, LookAround};
use llguidance::derivre::RegexAst;
use regex_syntax::ParserBuilder;
use regex_syntax::hir::Hir;

use super::Result;
use super::intersection::intersection;
use super::spelling::Spelling;
use crate::grammar::cfg::Budget;

/// A group that contains look-ahead or an anchor is written out once for each time that it may repeat.
const MAX_UNROLLED: usize = 16;
const MAX_LANGUAGE_BYTES: usize = 256 << 10;
const LARGE_CLASS_WORK: usize = 10_000;
const TOO_LARGE: &str = "is too large";

/// Whether a position in a pattern is at the start of the string.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    Yes,
    No,
    Maybe,
}

/// What must follow a part of a pattern.
#[derive(Clone)]
enum Rest {
    Anything,
    Language(RegexAst),
}

pub fn bytes_of(language: &RegexAst) -> usize {
    let own = if let RegexAst::Regex(text) | RegexAst::Literal(text) = language { text.len() } else { 0 };
    8 + own + language.get_args().iter().map(bytes_of).sum::<usize>()
}

/// Fails if `pattern` has no exact translation.
pub fn check(pattern: &str, budget: &Budget) -> Result<()> {
    language(pattern, Spelling::Raw, budget).map(drop)
}

pub fn language(pattern: &str, spelling: Spelling, budget: &Budget) -> Result<RegexAst> {
    let shown = &pattern[..pattern.floor_char_boundary(80)];
    search(pattern, spelling, budget).map_err(|problem| format!("has the regex `{shown}`, which {problem}"))
}

fn search(pattern: &str, spelling: Spelling, budget: &Budget) -> Result<RegexAst> {
    budget.spend(8 * pattern.len()).map_err(|_| TOO_LARGE)?;
    // As in JavaScript, `\d` and `\w` match only ASCII.
    let tree = Expr::parse_tree(&llguidance::regex_to_lark(pattern, "dw")).map_err(|_| "doesn't parse")?;
    let matched = |start| followed_by(&tree.expr, Rest::Anything, start, spelling, budget);
    if !has(&tree.expr, |expr| *expr == Expr::Assertion(Assertion::StartText)) {
        return Ok(then(spelling.any_text(), matched(Start::No)?));
    }
    Ok(either(vec![matched(Start::Yes)?, then(some_text(spelling), matched(Start::No)?)]))
}

fn some_text(spelling: Spelling) -> RegexAst {
    RegexAst::And(vec![spelling.any_text(), RegexAst::Not(Box::new(RegexAst::EmptyString))])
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

/// Parses an expression that has no assertions, and returns `None` for any other.
fn plain(expr: &Expr, budget: &Budget) -> Option<Result<Hir>> {
    use Expr::{Alt, Any, Concat, Delegate, Empty, Group, Literal, Repeat};
    let is_special = |expr: &Expr| {
        !matches!(
            expr,
            Empty | Any { .. } | Literal { .. } | Delegate { .. } | Concat(_) | Alt(_) | Group(_) | Repeat { .. }
        )
    };
    if has(expr, is_special) {
        return None;
    }
    let mut text = String::new();
    expr.to_str(&mut text, 3);
    // A short name for a class, or a class that ignores case, can stand for thousands of ranges.
    let large_classes = text.matches(r"\p").chain(text.matches(r"\P")).chain(text.matches("(?i:[")).count();
    if budget.spend(16 * text.len() + LARGE_CLASS_WORK * large_classes).is_err() {
        return Some(Err(TOO_LARGE.to_owned()));
    }
    let parsed = ParserBuilder::new().crlf(true).build().parse(&text).ok();
    Some(parsed.filter(|regex| regex.properties().look_set().is_empty()).ok_or_else(|| "doesn't parse".to_owned()))
}

fn always_consumes(expr: &Expr) -> bool {
    match expr {
        Expr::Any { .. } | Expr::Literal { .. } | Expr::Delegate { .. } => true,
        Expr::Concat(items) => items.iter().any(always_consumes),
        Expr::Alt(items) => items.iter().all(always_consumes),
        Expr::Group(child) | Expr::Repeat { child, lo: 1.., .. } => always_consumes(child),
        _ => false,
    }
}

/// Returns where the position after `expr` is, given where the position before it is.
fn after(expr: &Expr, start: Start) -> Start {
    match expr {
        Expr::Assertion(_) | Expr::LookAround(..) => start,
        _ if start == Start::No || always_consumes(expr) => Start::No,
        _ => Start::Maybe,
    }
}

/// Returns the language of strings that consist of a match of `expr`, followed by `rest`.
fn followed_by(expr: &Expr, rest: Rest, start: Start, spelling: Spelling, budget: &Budget) -> Result<RegexAst> {
    let tail = match &rest {
        Rest::Anything => spelling.any_text(),
        Rest::Language(RegexAst::NoMatch) => return Ok(RegexAst::NoMatch),
        Rest::Language(language) => language.clone(),
    };
    let tail_bytes = bytes_of(&tail);
    budget.spend(16 + tail_bytes / 4).map_err(|_| TOO_LARGE)?;
    let branches = if let Expr::Alt(branches) = expr { branches.len() } else { 1 };
    if let Some(regex) = plain(expr, budget) {
        return Ok(then(spelling.regex(&regex?), tail));
    }
    if branches * tail_bytes > MAX_LANGUAGE_BYTES {
        return Err(TOO_LARGE.to_owned());
    }
    Ok(match expr {
        Expr::Assertion(Assertion::StartText) if start == Start::Yes => tail,
        Expr::Assertion(Assertion::StartText) if start == Start::No => RegexAst::NoMatch,
        Expr::Assertion(Assertion::StartText) => return Err("has `^` after a part that may be empty".to_owned()),
        Expr::Assertion(Assertion::EndText) if matches!(rest, Rest::Anything) => RegexAst::EmptyString,
        Expr::Assertion(Assertion::EndText) => RegexAst::And(vec![RegexAst::EmptyString, tail]),
        Expr::Group(inner) => followed_by(inner, rest, start, spelling, budget)?,
        Expr::Alt(branches) => {
            let languages = branches.iter().map(|branch| followed_by(branch, rest.clone(), start, spelling, budget));
            either(languages.collect::<Result<_>>()?)
        }
        Expr::Concat(items) => {
            let starts = items.iter().scan(start, |start, item| Some(std::mem::replace(start, after(item, *start))));
            let mut rest = rest;
            let mut language = tail;
            for (item, start) in items.iter().zip(Vec::from_iter(starts)).rev() {
                language = followed_by(item, rest, start, spelling, budget)?;
                rest = Rest::Language(language.clone());
            }
            language
        }
        Expr::LookAround(ahead, LookAround::LookAhead) => {
            intersection([followed_by(ahead, Rest::Anything, start, spelling, budget)?, tail])
        }
        Expr::LookAround(ahead, LookAround::LookAheadNeg) => {
            intersection([RegexAst::Not(Box::new(followed_by(ahead, Rest::Anything, start, spelling, budget)?)), tail])
        }
        Expr::Repeat { .. } => repeated(expr, tail, start, spelling, budget)?,
        _ => return Err("has look-behind, a back-reference, a word boundary or a line anchor".to_owned()),
    })
}

/// Does what [`followed_by`] does, for a repetition that contains an assertion.
fn repeated(expr: &Expr, tail: RegexAst, start: Start, spelling: Spelling, budget: &Budget) -> Result<RegexAst> {
    let Expr::Repeat { child, lo, hi, greedy } = expr else { unreachable!("the caller has matched a repetition") };
    let inner = if let Expr::Group(inner) = &**child { inner } else { child };
    // `((?!x).)*$` tests every remaining position, so it says that `x` begins at none of them.
    if let Expr::Concat(items) = &**inner
        && let [Expr::LookAround(ahead, LookAround::LookAheadNeg), letter @ (Expr::Any { .. } | Expr::Delegate { .. })] =
            &items[..]
        && matches!(tail, RegexAst::EmptyString)
    {
        let forbidden = RegexAst::And(vec![
            followed_by(ahead, Rest::Anything, Start::Maybe, spelling, budget)?,
            some_text(spelling),
        ]);
        let letters = Expr::Repeat { child: Box::new(letter.clone()), lo: *lo, hi: *hi, greedy: *greedy };
        let nowhere = RegexAst::Not(Box::new(then(spelling.any_text(), forbidden)));
        return Ok(intersection([nowhere, followed_by(&letters, Rest::Language(tail), start, spelling, budget)?]));
    }
    if *hi > MAX_UNROLLED {
        return Err(format!("may repeat a group with look-ahead or an anchor more than {MAX_UNROLLED} times"));
    }
    let mut language = tail.clone();
    for index in (0..*hi).rev() {
        let start = if index == 0 { start } else { after(child, start) };
        let once = followed_by(child, Rest::Language(language), start, spelling, budget)?;
        language = if index < *lo { once } else { either(vec![tail.clone(), once]) };
    }
    Ok(language)
}
