//! Expands the subschemas that apply to one value into cases, which have no choices or negations.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use super::language::Patterns;
use super::rules::{Case, Kind, Parts, Result, Rule, Term, UNBOUNDED};

/// A limit on the number of rules that are copied or inspected, which bounds both time and memory.
const MAX_WORK: usize = 6_000_000;
const MAX_KEPT_RULES: usize = 200_000;
const MAX_DEPTH: usize = 2000;
/// Independent choices multiply the number of cases. After about this many cases, each further choice keeps only its
/// first satisfiable branch.
const BREADTH: usize = 16;

pub type Cases<'a> = Rc<[Case<'a>]>;

pub struct Solver<'a> {
    pub parts: &'a Parts<'a>,
    pub patterns: Patterns,
    /// The memoized cases for each list of terms. An entry is `None` while those terms are being expanded.
    known: HashMap<Vec<Term>, Option<Cases<'a>>>,
    work: usize,
    kept_rules: usize,
    depth: usize,
}

/// A case with choices or negations that are not expanded yet.
#[derive(Clone)]
struct OpenCase<'a> {
    case: Case<'a>,
    choices: VecDeque<Rule<'a>>,
    /// The subschemas that the value must not match.
    negated: VecDeque<usize>,
    seen: Vec<Term>,
}

fn too_intricate<T>() -> Result<T> {
    Err("its `oneOf`, `not`, `if`, dependencies or `patternProperties` pass the limit on combinations".to_owned())
}

impl<'a> Solver<'a> {
    pub fn new(parts: &'a Parts<'a>) -> Self {
        Self { parts, patterns: Patterns::default(), known: HashMap::new(), work: 0, kept_rules: 0, depth: 0 }
    }

    pub fn spend(&mut self, work: usize) -> Result<()> {
        self.work += work;
        if self.work + self.patterns.work > MAX_WORK { too_intricate() } else { Ok(()) }
    }

    pub fn deeper<T>(&mut self, inner: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.spend(1)?;
        self.depth += 1;
        let result = if self.depth > MAX_DEPTH {
            Err("its references go round in a circle, or too deep".to_owned())
        } else {
            inner(self)
        };
        self.depth -= 1;
        result
    }

    /// Follows plain references and drops empty subschemas, so that equivalent lists of terms are more often equal.
    pub fn simplified(&self, terms: &[Term]) -> Vec<Term> {
        let referred = |term: &Term| match self.parts[term.part][..] {
            [Rule::Holds(inner)] => Some(if term.is_negated { !inner } else { inner }),
            _ => None,
        };
        let mut simple = Vec::new();
        for term in terms.iter().filter_map(|&term| std::iter::successors(Some(term), referred).take(16).last()) {
            if (term.is_negated || !self.parts[term.part].is_empty()) && !simple.contains(&term) {
                simple.push(term);
            }
        }
        simple
    }

    /// Returns the cases of a value that matches all `terms`, or `None` in a recursive call for the same terms.
    pub fn cases(&mut self, terms: &[Term]) -> Result<Option<Cases<'a>>> {
        let terms = self.simplified(terms);
        if let Some(known) = self.known.get(&terms) {
            return Ok(known.clone());
        }
        self.known.insert(terms.clone(), None);
        let rules = Vec::from_iter(terms.iter().copied().map(Rule::Holds));
        let mut found = Vec::new();
        for kind in Kind::ALL {
            let case = Case { kind, rules: Vec::new() };
            let open = OpenCase { case, choices: VecDeque::new(), negated: VecDeque::new(), seen: Vec::new() };
            self.try_with(&open, &rules, BREADTH, &mut found)?;
        }
        self.kept_rules += 4 + terms.len();
        let cases = Some(Cases::from(found));
        self.known.insert(terms, cases.clone());
        Ok(cases)
    }

    pub fn is_possible(&mut self, terms: &[Term]) -> Result<bool> {
        Ok(self.cases(terms)?.is_none_or(|cases| !cases.is_empty()))
    }

    /// Adds a rule to `open`. Returns false if that makes the case unsatisfiable.
    fn add(&mut self, open: &mut OpenCase<'a>, rule: &Rule<'a>) -> Result<bool> {
        match *rule {
            _ if !rule.concerns(open.case.kind) => {}
            Rule::Kinds(ref kinds) => return Ok(kinds.contains(&open.case.kind)),
            Rule::Holds(term) if term == Term::NONE || open.seen.contains(&!term) => return Ok(false),
            Rule::Holds(term) if open.seen.contains(&term) => {}
            Rule::Holds(term) => {
                open.seen.push(term);
                if !term.is_negated {
                    return self.deeper(|solver| solver.add_all(open, &solver.parts[term.part]));
                }
                open.negated.push_back(term.part);
            }
            Rule::AnyOf(_) | Rule::OneOf(_) => open.choices.push_back(rule.clone()),
            // We narrow `contains` by requiring the matching items to come first in the array.
            Rule::Contains(term, least, most) => {
                open.case.rules.extend([Rule::Size(Kind::Array, least, UNBOUNDED), Rule::Items(0..least, term)]);
                if most != UNBOUNDED {
                    open.case.rules.push(Rule::Items(most..UNBOUNDED, !term));
                }
            }
            _ => open.case.rules.push(rule.clone()),
        }
        Ok(true)
    }

    fn add_all(&mut self, open: &mut OpenCase<'a>, rules: &[Rule<'a>]) -> Result<bool> {
        self.spend(rules.len() * (1 + open.seen.len() / 64))?;
        for rule in rules {
            if !self.add(open, rule)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Adds `rules` to a copy of `open` and appends the resulting cases to `found`. Returns true if there are any.
    fn try_with(
        &mut self,
        open: &OpenCase<'a>,
        rules: &[Rule<'a>],
        breadth: usize,
        found: &mut Vec<Case<'a>>,
    ) -> Result<bool> {
        self.spend(1 + (open.case.rules.len() + open.seen.len()) / 4)?;
        let mut open = open.clone();
        let count = found.len();
        if self.add_all(&mut open, rules)? && self.may_hold(&open.case)? {
            self.deeper(|solver| solver.split(open, breadth, found))?;
        }
        Ok(found.len() > count)
    }

    /// Expands the next choice or negation. Negations come last, because by then the case often excludes them already.
    fn split(&mut self, mut open: OpenCase<'a>, breadth: usize, found: &mut Vec<Case<'a>>) -> Result<()> {
        if let Some(choice @ (Rule::AnyOf(terms) | Rule::OneOf(terms))) = &open.choices.pop_front() {
            let share = if open.choices.is_empty() { breadth } else { breadth / terms.len().max(1) };
            for (index, &term) in terms.iter().enumerate() {
                let others =
                    terms.iter().enumerate().filter(|other| matches!(choice, Rule::OneOf(_)) && other.0 != index);
                let rules = Vec::from_iter([term].into_iter().chain(others.map(|(_, &other)| !other)).map(Rule::Holds));
                if self.try_with(&open, &rules, share, found)? && breadth == 0 {
                    break;
                }
            }
        } else if let Some(part) = open.negated.pop_front() {
            let mut left = if breadth > 1 { 4 } else { 1 };
            for way in self.ways_to_fail(&open.case, part)? {
                let share = if way.loses_little() { breadth } else { breadth / 4 };
                if self.try_with(&open, &way.rules, share, found)? {
                    left = if way.loses_little() { 0 } else { left - 1 };
                }
                if left == 0 {
                    break;
                }
            }
        } else if self.has_text(&open.case)? {
            self.kept_rules += 1 + open.case.rules.len();
            if self.kept_rules > MAX_KEPT_RULES {
                return too_intricate();
            }
            found.push(open.case);
        }
        Ok(())
    }

    /// Returns false if a quick check shows that no value satisfies the case.
    fn may_hold(&mut self, case: &Case<'a>) -> Result<bool> {
        if let Some(values) = self.listed_values(case)? {
            return Ok(!values.is_empty());
        }
        let (least, most) = case.size();
        for name in case.required() {
            let terms = self.member(case, name)?;
            if !self.is_possible(&terms)? {
                return Ok(false);
            }
        }
        for rule in &case.rules {
            if let Rule::Items(range, _) = rule
                && range.start < least
                && !self.is_possible(&case.item(range.start))?
            {
                return Ok(false);
            }
        }
        Ok(least <= most)
    }
}
