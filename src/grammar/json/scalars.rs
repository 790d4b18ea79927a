//! Turns the formula of a string or a number into a regular language.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use llguidance::derivre::{NextByte, Regex, RegexAst, RegexBuilder, StateID};

use super::formula::{Atom, Formula, Kind, Literal};
use super::intersection::intersection;
use super::solver::Solver;
use super::spelling::Spelling;
use super::{Result, numbers, patterns};

/// A limit on llguidance's work to find out whether one language is empty.
const FUEL: u64 = 200_000;
const MAX_PREFIX_BYTES: usize = 64;

#[derive(Default)]
pub struct Languages<'a> {
    patterns: HashMap<(&'a str, Spelling), RegexAst>,
    matchers: HashMap<&'a str, Regex>,
    is_satisfiable: HashMap<Formula<'a>, bool>,
}

/// Returns the lengths that a literal allows, if it is about the length.
fn lengths(literal: &Literal) -> Option<(u32, u32)> {
    let Atom::MinLength(min) = literal.atom else { return None };
    let min = u32::try_from(min).unwrap_or(u32::MAX);
    Some(if literal.is_negated { (0, min - 1) } else { (min, u32::MAX) })
}

impl<'a> Solver<'a> {
    fn pattern(&mut self, pattern: &'a str, spelling: Spelling) -> Result<RegexAst> {
        let language = match self.languages.patterns.entry((pattern, spelling)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let language = patterns::language(pattern, spelling, self.budget);
                place.insert(language.map_err(|cause| format!("`pattern` {cause}"))?)
            }
        };
        self.budget.spend(patterns::bytes_of(language) / 4)?;
        Ok(language.clone())
    }

    fn matcher(&self, language: &RegexAst, keyword: &str) -> Result<Regex> {
        let mut builder = RegexBuilder::new();
        let expression = builder.mk(language).map_err(|cause| format!("a `pattern` can't be compiled: {cause}"))?;
        let matcher = builder.into_regex_limited(expression, FUEL);
        let matcher =
            matcher.map_err(|_| format!("`{keyword}` is too intricate to combine with the other keywords"))?;
        self.budget.spend(200 + matcher.cost() as usize)?;
        Ok(matcher)
    }

    fn pattern_matcher(&mut self, pattern: &'a str) -> Result<&mut Regex> {
        if !self.languages.matchers.contains_key(pattern) {
            let language = self.pattern(pattern, Spelling::Raw)?;
            let matcher = self.matcher(&language, "pattern")?;
            self.budget.spend(matcher.num_bytes() / 4)?;
            self.languages.matchers.insert(pattern, matcher);
        }
        Ok(self.languages.matchers.get_mut(pattern).expect("it was just added"))
    }

    /// Returns some of the bytes with which every match of `pattern` begins.
    fn prefix(&mut self, pattern: &'a str) -> Result<Vec<u8>> {
        self.budget.spend(4)?;
        let matcher = self.pattern_matcher(pattern)?;
        let mut prefix = Vec::new();
        let mut state = matcher.initial_state();
        while prefix.len() < MAX_PREFIX_BYTES
            && let NextByte::ForcedByte(byte) = matcher.next_byte(state)
        {
            prefix.push(byte);
            state = matcher.transition(state, byte);
        }
        Ok(prefix)
    }

    /// Simplifies a formula that demands a pattern, by ruling out the patterns that begin differently. This is far
    /// cheaper than intersecting them.
    pub fn without_disjoint_patterns(&mut self, formula: Formula<'a>) -> Result<Formula<'a>> {
        let pattern_of =
            |literal: &Literal<'a>| if let Atom::Pattern(pattern) = literal.atom { Some(pattern) } else { None };
        let demanded = formula.certain().filter(|literal| !literal.is_negated).find_map(pattern_of);
        let Some(demanded) = demanded else { return Ok(formula) };
        let prefix = self.prefix(demanded)?;
        let mut disjoint = HashSet::new();
        for pattern in formula.literals().into_iter().filter_map(pattern_of) {
            if self.prefix(pattern)?.iter().zip(&prefix).any(|(one, other)| one != other) {
                disjoint.insert(pattern);
            }
        }
        Ok(formula.substitute(&|literal| {
            disjoint.contains(pattern_of(literal)?).then_some(Formula::Constant(literal.is_negated))
        }))
    }

    fn matches(&mut self, pattern: &'a str, text: &str) -> Result<bool> {
        let budget = self.budget;
        let matcher = self.pattern_matcher(pattern)?;
        let before = matcher.cost();
        let mut state = matcher.initial_state();
        for byte in text.bytes() {
            state = matcher.transition(state, byte);
            if (matcher.cost() - before) as usize > budget.left() {
                break;
            }
        }
        budget.spend(1 + 4 * (matcher.cost() - before) as usize)?;
        Ok(matcher.is_accepting(state))
    }

    pub fn satisfies(&mut self, text: &str, formula: &Formula<'a>) -> Result<bool> {
        self.budget.spend(1)?;
        match formula {
            Formula::Constant(value) => Ok(*value),
            Formula::Literal(Literal { atom, is_negated }) => {
                let holds = match atom {
                    Atom::Strings(texts) => texts.binary_search(&text).is_ok(),
                    Atom::MinLength(min) => text.chars().count() >= *min,
                    Atom::Pattern(pattern) => self.matches(pattern, text)?,
                    _ => unreachable!("a string's formula has only the atoms of strings"),
                };
                Ok(holds != *is_negated)
            }
            Formula::All(parts) | Formula::Any(parts) | Formula::Choice(parts) => {
                let is_conjunction = matches!(formula, Formula::All(_));
                for part in parts.iter() {
                    if self.satisfies(text, part)? != is_conjunction {
                        return Ok(!is_conjunction);
                    }
                }
                Ok(is_conjunction)
            }
        }
    }

    /// Returns all the strings that satisfy `formula`, if it lists its candidates.
    pub fn listed_strings(&mut self, formula: &Formula<'a>) -> Result<Option<Vec<&'a str>>> {
        let lists = formula.certain().filter_map(|literal| match &literal.atom {
            Atom::Strings(texts) if !literal.is_negated => Some(texts),
            _ => None,
        });
        let Some(candidates) = lists.min_by_key(|texts| texts.len()) else { return Ok(None) };
        let mut texts = Vec::new();
        for text in candidates.iter() {
            if self.satisfies(text, formula)? {
                texts.push(*text);
            }
        }
        Ok(Some(texts))
    }

    pub fn is_satisfiable(&mut self, kind: Kind, formula: &Formula<'a>) -> Result<bool> {
        // These literals each leave endlessly many values, and no set of them is contradictory.
        let is_loose = |part: &Formula| match part {
            Formula::Literal(Literal { atom: Atom::Strings(_), is_negated }) => *is_negated,
            Formula::Literal(Literal { atom: Atom::MinLength(_) | Atom::Integer, is_negated }) => !is_negated,
            _ => false,
        };
        if *formula == Formula::FALSE || formula.conjuncts().iter().all(is_loose) {
            return Ok(*formula != Formula::FALSE);
        }
        if let Some(texts) = self.listed_strings(formula)? {
            return Ok(!texts.is_empty());
        }
        self.spend_on(formula)?;
        if let Some(known) = self.languages.is_satisfiable.get(formula) {
            return Ok(*known);
        }
        let language = self.language(kind, formula, Spelling::Raw)?;
        let keyword = if kind == Kind::Number { "multipleOf" } else { "pattern" };
        let is_satisfiable = !self.matcher(&language, keyword)?.always_empty();
        self.languages.is_satisfiable.insert(formula.clone(), is_satisfiable);
        Ok(is_satisfiable)
    }

    /// Returns the language of the scalars of this kind that satisfy `formula`.
    pub fn language(&mut self, kind: Kind, formula: &Formula<'a>, spelling: Spelling) -> Result<RegexAst> {
        let language = match kind {
            Kind::Null => RegexAst::Literal("null".to_owned()),
            Kind::False => RegexAst::Literal("false".to_owned()),
            Kind::True => RegexAst::Literal("true".to_owned()),
            Kind::String => self.quoted_strings(formula, spelling)?,
            _ => {
                let integer = Formula::literal(Atom::Integer, false);
                let is_integer = formula.conjuncts().contains(&integer);
                let mut languages = vec![numbers::all(is_integer)];
                for conjunct in formula.conjuncts().iter().filter(|conjunct| **conjunct != integer) {
                    languages.push(self.numbers(conjunct, is_integer)?);
                }
                intersection(languages)
            }
        };
        self.budget.spend(patterns::bytes_of(&language) / 8)?;
        Ok(language)
    }

    fn numbers(&self, formula: &Formula<'a>, is_integer: bool) -> Result<RegexAst> {
        let each =
            |parts: &[Formula<'a>]| parts.iter().map(|part| self.numbers(part, is_integer)).collect::<Result<Vec<_>>>();
        Ok(match formula {
            Formula::Constant(_) => RegexAst::NoMatch,
            Formula::Literal(literal) => {
                if let (Atom::Numbers(excluded), true) = (&literal.atom, literal.is_negated) {
                    self.budget.spend(2000 * excluded.len())?;
                }
                let language = numbers::language(literal, is_integer)?;
                self.budget.spend(patterns::bytes_of(&language) / 8)?;
                language
            }
            Formula::All(parts) => intersection(each(parts)?),
            Formula::Any(parts) | Formula::Choice(parts) => RegexAst::Or(each(parts)?),
        })
    }

    /// llguidance is fast on only some shapes of a regex. It sees soonest that an intersection isn't empty if the quotes
    /// are outside. But it allows whole groups of tokens at once for "any key but these" only if they are inside.
    fn quoted_strings(&mut self, formula: &Formula<'a>, spelling: Spelling) -> Result<RegexAst> {
        let excludes_list =
            |part: &Formula| matches!(part, Formula::Literal(Literal { atom: Atom::Strings(_), is_negated: true }));
        if *formula == Formula::TRUE || !formula.conjuncts().iter().all(excludes_list) {
            return Ok(spelling.quoted(self.strings(formula, spelling)?));
        }
        let mut excluded = Vec::new();
        for conjunct in formula.conjuncts() {
            let RegexAst::Or(texts) = self.strings(&conjunct.negated(), spelling)? else {
                unreachable!("it is a list")
            };
            excluded.extend(texts.into_iter().map(|text| spelling.quoted(text)));
        }
        Ok(RegexAst::And(vec![spelling.quoted(spelling.any_text()), RegexAst::Not(Box::new(RegexAst::Or(excluded)))]))
    }

    /// Returns the language of the strings' characters.
    fn strings(&mut self, formula: &Formula<'a>, spelling: Spelling) -> Result<RegexAst> {
        let budget = self.budget;
        let spelled = |texts: &[&str]| {
            let escaped = texts.iter().flat_map(|text| text.chars()).filter(|letter| !matches!(letter, ' '..='~'));
            budget.spend(8 * texts.len() + 16 * escaped.count())?;
            Ok::<_, String>(RegexAst::Or(texts.iter().map(|text| spelling.literal(text)).collect()))
        };
        if let Some(texts) = self.listed_strings(formula)? {
            return spelled(&texts);
        }
        let mut languages = Vec::new();
        let mut min = 0;
        let mut max = u32::MAX;
        for conjunct in formula.conjuncts() {
            match conjunct {
                Formula::Literal(literal) => {
                    let language = match &literal.atom {
                        Atom::Strings(texts) => spelled(texts)?,
                        Atom::Pattern(pattern) => self.pattern(pattern, spelling)?,
                        _ => {
                            let (low, high) =
                                lengths(literal).expect("a string's formula has only the atoms of strings");
                            min = min.max(low);
                            max = max.min(high);
                            continue;
                        }
                    };
                    if literal.is_negated {
                        languages.extend([spelling.any_text(), RegexAst::Not(Box::new(language))]);
                    } else {
                        languages.push(language);
                    }
                }
                Formula::Any(parts) | Formula::Choice(parts) => {
                    let branches = parts.iter().map(|part| self.strings(part, spelling));
                    languages.push(RegexAst::Or(branches.collect::<Result<_>>()?));
                }
                _ => return Ok(RegexAst::NoMatch),
            }
        }
        if min > max {
            return Ok(RegexAst::NoMatch);
        }
        if languages.is_empty() || min > 0 || max < u32::MAX {
            languages.push(spelling.sized(min, max));
        }
        Ok(intersection(languages))
    }

    /// Returns true if `language` has at least `wanted` words.
    pub fn has_words(&self, language: &RegexAst, wanted: usize) -> Result<bool> {
        let mut matcher = self.matcher(language, "uniqueItems")?;
        let mut found = 0;
        // Each entry is the state after a different prefix, and each prefix begins some word.
        let mut prefixes = Vec::from_iter(Some(matcher.initial_state()).filter(|state| !state.is_dead()));
        while found + prefixes.len() < wanted {
            let Some(state) = prefixes.pop() else { return Ok(false) };
            let before = matcher.cost();
            found += usize::from(matcher.is_accepting(state));
            let next_states = (0..=u8::MAX).map(|byte| matcher.transition(state, byte));
            prefixes.extend(next_states.filter(|state| *state != StateID::DEAD));
            self.budget.spend(64 + (matcher.cost() - before) as usize)?;
        }
        Ok(true)
    }
}
