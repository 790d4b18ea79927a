//! Combines the subschemas that apply to one value into a formula, and finds the formulas that no value satisfies.

use std::collections::HashMap;

use super::Result;
use super::formula::{Atom, Count, Formula, Kind, Literal, Scope, Term};
use super::reading::{Rule, Subschema};
use super::scalars::Languages;
use crate::grammar::cfg::Budget;

/// Independent choices multiply the number of cases. Past this many, the remaining choices stay in one formula.
const MAX_CASES: usize = 64;

pub struct Solver<'a> {
    pub subschemas: &'a [Subschema<'a>],
    pub budget: &'a Budget,
    pub languages: Languages<'a>,
    /// An entry is `None` while its formula is being built.
    formulas: HashMap<(Term, Kind), Option<Formula<'a>>>,
    may_match: HashMap<Vec<Term>, bool>,
}

/// The values of one kind that take the same branches of `anyOf` and `oneOf`.
pub struct Case<'a> {
    pub formula: Formula<'a>,
    /// The names that are declared only in parts of the schema that this case has no need of.
    pub other_names: Vec<&'a str>,
}

pub fn declared_names<'a, 'b>(literals: impl IntoIterator<Item = &'b Literal<'a>>) -> Vec<&'a str>
where
    'a: 'b,
{
    let name = |literal: &Literal<'a>| if let Atom::Declares(name) = literal.atom { Some(name) } else { None };
    literals.into_iter().filter_map(name).collect()
}

impl<'a> Solver<'a> {
    pub fn new(subschemas: &'a [Subschema<'a>], budget: &'a Budget) -> Self {
        Self {
            subschemas,
            budget,
            languages: Languages::default(),
            formulas: HashMap::new(),
            may_match: HashMap::new(),
        }
    }

    /// Charges the work of going through `formula` once.
    pub fn spend_on(&self, formula: &Formula) -> Result<()> {
        self.budget.spend(formula.size(self.budget.left()))
    }

    /// Follows plain references and drops empty subschemas, so that equivalent lists of terms are more often equal.
    pub fn simplified(&self, terms: &[Term]) -> Vec<Term> {
        let referred = |term: &Term| match self.subschemas[term.index].rules[..] {
            [Rule::Matches(inner)] => Some(if term.is_negated { !inner } else { inner }),
            _ => None,
        };
        self.budget.count(terms.len());
        let mut simple = indexmap::IndexSet::new();
        for term in terms.iter().filter_map(|&term| std::iter::successors(Some(term), referred).take(16).last()) {
            if term.is_negated || !self.subschemas[term.index].rules.is_empty() {
                simple.insert(term);
            }
        }
        simple.into_iter().collect()
    }

    /// Returns the formula that a value of this kind satisfies if and only if it matches all `terms`.
    pub fn formula(&mut self, terms: &[Term], kind: Kind) -> Result<Formula<'a>> {
        Ok(Formula::all(self.each_formula(terms, kind)?))
    }

    fn each_formula(&mut self, terms: &[Term], kind: Kind) -> Result<Vec<Formula<'a>>> {
        terms.iter().map(|&term| self.term_formula(term, kind)).collect()
    }

    fn term_formula(&mut self, term: Term, kind: Kind) -> Result<Formula<'a>> {
        let subschema = &self.subschemas[term.index];
        let is_excluded = |rule: &Rule| matches!(rule, Rule::Kinds(kinds) if !kinds.contains(&kind));
        if subschema.rules.iter().any(is_excluded) {
            return Ok(Formula::Constant(term.is_negated));
        }
        if let Some(known) = self.formulas.get(&(term, kind)) {
            let formula =
                known.clone().ok_or_else(|| format!("at {}, `$ref` goes round in a circle", subschema.path))?;
            self.budget.spend(1 + formula.conjuncts().len())?;
            return Ok(formula);
        }
        self.formulas.insert((term, kind), None);
        let formula = if term.is_negated {
            self.term_formula(!term, kind)?.negated()
        } else {
            let parts = subschema.rules.iter().map(|rule| self.rule_formula(rule, kind));
            Formula::all(parts.collect::<Result<Vec<_>>>()?)
        };
        self.budget.spend(12 + 5 * formula.conjuncts().len())?;
        self.spend_on(&formula)?;
        self.formulas.insert((term, kind), Some(formula.clone()));
        Ok(formula)
    }

    fn rule_formula(&mut self, rule: &Rule<'a>, kind: Kind) -> Result<Formula<'a>> {
        Ok(match rule {
            Rule::Holds(atom) if atom.kind() == kind => Formula::literal(atom.clone(), false),
            Rule::Fails(atom) if atom.kind() == kind => Formula::literal(atom.clone(), true),
            Rule::Holds(_) | Rule::Fails(_) | Rule::Kinds(_) => Formula::TRUE,
            Rule::Matches(term) => self.term_formula(*term, kind)?,
            Rule::Either(terms) => Formula::any(self.each_formula(terms, kind)?),
            Rule::AnyOf(terms) => Formula::choice(self.each_formula(terms, kind)?),
            Rule::OneOf(terms) => {
                let mut possible = Vec::from_iter(terms.iter().zip(self.each_formula(terms, kind)?));
                possible.retain(|(_, formula)| *formula != Formula::FALSE);
                let mut branches = Vec::new();
                for (index, (_, own)) in possible.iter().enumerate() {
                    let mut parts = vec![own.clone()];
                    for (other_index, (other, formula)) in possible.iter().enumerate() {
                        // Most branches exclude each other anyway. For objects that takes a look at their members,
                        // which has to wait until the formulas that are being built are complete.
                        if other_index != index
                            && (Kind::CONTAINERS.contains(&kind) || self.may_hold(kind, own, formula)?)
                        {
                            parts.push(self.term_formula(!**other, kind)?);
                        }
                    }
                    branches.push(Formula::all(parts));
                }
                Formula::choice(branches)
            }
        })
    }

    /// Returns false only if no value matches all `terms`. It may miss a contradiction, which only costs time: the
    /// finished graph is checked exactly.
    pub fn may_match(&mut self, terms: &[Term]) -> Result<bool> {
        let terms = self.simplified(terms);
        self.budget.spend(1 + terms.len())?;
        if let Some(known) = self.may_match.get(&terms) {
            return Ok(*known);
        }
        self.budget.spend(8)?;
        self.may_match.insert(terms.clone(), true);
        let may_match = self.may_be(&Kind::SCALARS, &terms)? || self.may_be(&Kind::CONTAINERS, &terms)?;
        self.may_match.insert(terms, may_match);
        Ok(may_match)
    }

    /// Does what [`Self::may_match`] does, for values of some kinds.
    pub fn may_be(&mut self, kinds: &[Kind], terms: &[Term]) -> Result<bool> {
        for &kind in kinds {
            let formula = self.formula(terms, kind)?;
            if self.may_hold(kind, &Formula::TRUE, &formula)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns false only if no value satisfies both formulas. For a scalar the answer is exact. For a container, only
    /// the literals of `context` count, and each alternative of `formula` is tried on its own.
    pub fn may_hold(&mut self, kind: Kind, context: &Formula<'a>, formula: &Formula<'a>) -> Result<bool> {
        if [context, formula].contains(&&Formula::FALSE) {
            return Ok(false);
        }
        if !Kind::CONTAINERS.contains(&kind) {
            return self.is_satisfiable(kind, &Formula::all([context.clone(), formula.clone()]));
        }
        let literals = Vec::from_iter(context.certain().chain(formula.certain()));
        if !self.has_needed_members(&literals)? {
            return Ok(false);
        }
        let context = Formula::all(literals.into_iter().cloned().map(Formula::Literal));
        'conjuncts: for conjunct in formula.conjuncts() {
            let (Formula::Any(alternatives) | Formula::Choice(alternatives)) = conjunct else { continue };
            for alternative in alternatives.iter() {
                if self.may_hold(kind, &context, alternative)? {
                    continue 'conjuncts;
                }
            }
            return Ok(false);
        }
        Ok(true)
    }

    /// Returns false if the literals demand a member that they also forbid.
    fn has_needed_members(&mut self, literals: &[&Literal<'a>]) -> Result<bool> {
        let counts = Vec::from_iter(literals.iter().filter_map(|literal| Some((literal.count()?, literal.is_negated))));
        self.budget.spend(1 + literals.len() / 4)?;
        for (needed, _) in counts.iter().filter(|(_, is_negated)| !is_negated) {
            self.budget.spend(counts.len() / 16)?;
            // Of the items that only a size demands, the first is the likeliest to show a contradiction.
            let scope = if (needed.scope, needed.term) == (Scope::ALL_ITEMS, Term::ANY) {
                Scope::Items(0, 1)
            } else {
                needed.scope
            };
            let mut terms = vec![needed.term];
            for &(Count { scope: other, term, min }, is_negated) in &counts {
                if is_negated && term == Term::ANY && min <= needed.min && self.covers(other, needed.scope)? {
                    return Ok(false);
                }
                if is_negated && min == 1 && self.covers(other, scope)? {
                    terms.push(!term);
                } else if !is_negated && other == scope && matches!(scope, Scope::Name(_)) {
                    terms.push(term);
                }
            }
            // One term alone is rarely impossible, and following it would explore the whole schema.
            let terms = self.simplified(&terms);
            if (terms.len() > 1 || terms == [Term::NONE]) && !self.may_match(&terms)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns true if every member in `inner` is certainly in `outer`.
    pub fn covers(&mut self, outer: Scope<'a>, inner: Scope<'a>) -> Result<bool> {
        Ok(match (outer, inner) {
            (Scope::Keys(Term::ANY), _) => true,
            (Scope::Keys(keys), Scope::Name(name)) => {
                let formula = self.formula(&[keys], Kind::String)?;
                self.satisfies(name, &formula)?
            }
            (Scope::Items(start, end), Scope::Items(first, last)) => start <= first && last <= end,
            _ => outer == inner,
        })
    }

    pub fn cases(&mut self, terms: &[Term], kind: Kind) -> Result<Vec<Case<'a>>> {
        let mut found = Vec::new();
        let formula = self.formula(terms, kind)?;
        self.split(kind, Case { formula, other_names: Vec::new() }, None, &mut found)?;
        Ok(found)
    }

    /// Makes a case of each branch of a choice. `room` is the most cases that it may make, after the first choice.
    fn split(&mut self, kind: Kind, case: Case<'a>, room: Option<usize>, found: &mut Vec<Case<'a>>) -> Result<()> {
        let Case { formula, mut other_names } = case;
        if formula == Formula::FALSE {
            return Ok(());
        }
        let conjuncts = formula.conjuncts();
        for (index, conjunct) in conjuncts.iter().enumerate() {
            let Formula::Choice(branches) = conjunct else { continue };
            let is_whole = conjuncts.len() == 1;
            if !is_whole && room.is_some_and(|room| branches.len() > room) {
                continue;
            }
            // Branches that add to a common list of properties describe one object, which may have the names of all.
            if !declared_names(formula.certain()).is_empty() {
                self.spend_on(conjunct)?;
                other_names.extend(declared_names(conjunct.literals()));
                other_names = Vec::from_iter(indexmap::IndexSet::<_>::from_iter(other_names));
            }
            let room = if is_whole { room } else { Some(room.unwrap_or(MAX_CASES) / branches.len()) };
            for branch in branches.iter() {
                self.budget.spend(conjuncts.len() + branch.conjuncts().len() + other_names.len())?;
                let parts = conjuncts[..index].iter().chain([branch]).chain(&conjuncts[index + 1..]);
                let case = Case { formula: Formula::all(parts.cloned()), other_names: other_names.clone() };
                self.split(kind, case, room, found)?;
            }
            return Ok(());
        }

        // What the literals imply anyway is dropped. In a tagged union, that is the exclusion of every other branch.
        let mut kept = Vec::new();
        for conjunct in conjuncts {
            if Kind::CONTAINERS.contains(&kind) && !matches!(conjunct, Formula::Literal(_)) {
                self.spend_on(conjunct)?;
                if !self.may_hold(kind, &formula, &conjunct.negated())? {
                    other_names.extend(declared_names(conjunct.literals()));
                    continue;
                }
            }
            kept.push(conjunct.clone());
        }
        found.push(Case { formula: Formula::all(kept), other_names });
        Ok(())
    }
}
