//! Turns the formula of an array or an object into an automaton that reads one member in each step.
//!
//! A state is what remains of the formula after the members so far. An object's named properties come in a fixed order,
//! so its states also have a position in that order.

use std::cmp::Reverse;
use std::collections::HashMap;

use indexmap::IndexSet;

use super::Result;
use super::formula::{Atom, Count, Formula, Kind, Literal, Scope, Term, UNBOUNDED};
use super::reading::strings;
use super::solver::{Case, Solver, declared_names};

/// If the schema's order of properties takes more states than this, those that the conditions test come first.
const MAX_EXTRA_STATES: usize = 512;

#[derive(Clone)]
pub enum Key<'a> {
    /// The member is an array's item.
    None,
    Name(&'a str),
    /// The key is any string that satisfies the formula.
    Unnamed(Formula<'a>),
}

pub struct Step<'a> {
    pub key: Key<'a>,
    /// The member's value must match all of these.
    pub terms: Vec<Term>,
    pub next: usize,
}

#[derive(Default)]
pub struct State<'a> {
    pub can_close: bool,
    pub steps: Vec<Step<'a>>,
    /// The state that follows if this position's property is left out.
    pub skip: Option<usize>,
    /// If this is set, the container takes its steps a number of times in this range, and then closes.
    pub repeats: Option<(usize, usize)>,
}

/// State 0 is the start.
pub struct Automaton<'a> {
    pub kind: Kind,
    pub states: Vec<State<'a>>,
    /// The subschema whose `uniqueItems` applies to this array.
    pub unique: Option<Term>,
    /// Whether this object relies on its unnamed keys being different.
    pub has_distinct_keys: bool,
    pub max_members: usize,
}

/// The keys at one position, with the scopes that they are in and what their value must match in any state.
struct Slot<'a> {
    key: Key<'a>,
    scopes: Vec<Scope<'a>>,
    terms: Vec<Term>,
    is_required: bool,
}

/// Returns what a member should match to help satisfy a literal that counts it.
fn wanted(count: Count, is_negated: bool) -> Term {
    if is_negated { !count.term } else { count.term }
}

fn scopes_of<'a>(formula: &Formula<'a>) -> IndexSet<Scope<'a>> {
    formula.literals().into_iter().filter_map(|literal| Some(literal.count()?.scope)).collect()
}

/// Settles the counts whose scope gets no further members.
fn without_members<'a>(formula: &Formula<'a>, is_over: impl Fn(Scope) -> bool) -> Formula<'a> {
    formula.substitute(&|literal| is_over(literal.count()?.scope).then_some(Formula::Constant(literal.is_negated)))
}

/// Renumbers an array's items after the first has been read.
fn shifted<'a>(formula: &Formula<'a>) -> Formula<'a> {
    formula.substitute(&|literal| {
        let count = literal.count()?;
        let Scope::Items(start, end) = count.scope else { return None };
        let scope = Scope::Items(start.saturating_sub(1), if end == UNBOUNDED { end } else { end - 1 });
        Some(Formula::literal(Atom::Count(Count { scope, ..count }), literal.is_negated))
    })
}

/// Splits a formula into the range that it certainly allows for the number of members, and the rest.
fn split_sizes<'a>(formula: &Formula<'a>) -> ((usize, usize), Formula<'a>) {
    let mut min = 0;
    let mut max = UNBOUNDED;
    let mut rest = Vec::new();
    for conjunct in formula.conjuncts() {
        match conjunct {
            Formula::Literal(Literal { atom: Atom::Count(count), is_negated })
                if count.term == Term::ANY && [Scope::ALL_KEYS, Scope::ALL_ITEMS].contains(&count.scope) =>
            {
                if *is_negated {
                    max = max.min(count.min - 1)
                } else {
                    min = min.max(count.min)
                }
            }
            _ => rest.push(conjunct.clone()),
        }
    }
    ((min, max), Formula::all(rest))
}

/// Returns true if the formula asks the same of every further member.
fn is_uniform(formula: &Formula) -> bool {
    formula.conjuncts().iter().all(|conjunct| {
        let Formula::Literal(Literal { atom: Atom::Count(count), is_negated: true }) = conjunct else { return false };
        count.min == 1 && matches!(count.scope, Scope::Keys(_) | Scope::Items(0, UNBOUNDED))
    })
}

impl<'a> Solver<'a> {
    pub fn array(&mut self, case: &Case<'a>) -> Result<Option<Automaton<'a>>> {
        self.spend_on(&case.formula)?;
        let unique_of = |literal: &Literal| if let Atom::Unique(term) = literal.atom { Some(term) } else { None };
        let ((min, max), _) = split_sizes(&case.formula);
        let unique = case.formula.certain().filter(|literal| !literal.is_negated).find_map(unique_of);
        let is_unique = unique.is_some() || max <= 1;
        let formula = case.formula.substitute(&|literal| {
            unique_of(literal).filter(|_| is_unique).map(|_| Formula::Constant(!literal.is_negated))
        });
        let refusal =
            |term: Term, cause| Err(format!("at {}, `uniqueItems` {cause}", self.subschemas[term.index].path));
        if let Some(term) = formula.literals().into_iter().find_map(unique_of) {
            return refusal(term, "can't be negated, or depend on the array's own items");
        }
        let unique = unique.filter(|_| max > 1);
        // An early item could take the only value that a later position allows.
        let needed = formula.literals().into_iter().filter(|literal| !literal.is_negated).filter_map(Literal::count);
        let needs_several = min > 1 || needed.map(|count| count.min).any(|min| min > 1);
        if let Some(term) = unique
            && needs_several
            && scopes_of(&formula).iter().any(|scope| *scope != Scope::ALL_ITEMS)
        {
            return refusal(term, "can't be combined with `prefixItems` and a `minItems` above 1");
        }
        let slot = Slot { key: Key::None, scopes: Vec::new(), terms: Vec::new(), is_required: false };
        let states = self.explore(&formula, &[], &[slot], UNBOUNDED)?.unwrap_or_default();
        let automaton = Automaton { kind: Kind::Array, states, unique, has_distinct_keys: false, max_members: max };
        Ok((!automaton.states.is_empty()).then_some(automaton))
    }

    pub fn object(&mut self, case: &Case<'a>) -> Result<Option<Automaton<'a>>> {
        self.spend_on(&case.formula)?;
        let literals = case.formula.literals();
        let mut names = IndexSet::<_>::from_iter(declared_names(case.formula.certain()));
        let needs_unnamed = |literal: &Literal| {
            !literal.is_negated && literal.count().is_some_and(|count| matches!(count.scope, Scope::Keys(_)))
        };
        // An object that lists its properties gets no others, or a model could make them up until it is cut off.
        let is_open = names.is_empty()
            || literals.iter().any(|literal| literal.atom == Atom::Opens)
            || case.formula.certain().any(needs_unnamed);
        names.extend(declared_names(literals.iter().copied()));
        names.extend(&case.other_names);
        names.extend(scopes_of(&case.formula).into_iter().filter_map(|scope| match scope {
            Scope::Name(name) => Some(name),
            _ => None,
        }));

        // What is certain about one property goes into its slot. That keeps the states of a large object small.
        let empty_slot = |name| Slot {
            key: Key::Name(name),
            scopes: vec![Scope::Name(name)],
            terms: Vec::new(),
            is_required: false,
        };
        let mut slots = Vec::from_iter(names.iter().copied().map(empty_slot));
        let mut remaining = Vec::new();
        for conjunct in case.formula.conjuncts() {
            match conjunct {
                Formula::Literal(Literal {
                    atom: Atom::Count(count @ Count { scope: Scope::Name(name), .. }),
                    is_negated,
                }) => {
                    let slot = &mut slots[names.get_index_of(name).expect("every name has a slot")];
                    slot.terms.push(wanted(*count, *is_negated));
                    slot.is_required |= !is_negated;
                }
                _ => remaining.push(conjunct.clone()),
            }
        }
        let formula = Formula::all(remaining).substitute(&|literal| literal.count().is_none().then_some(Formula::TRUE));
        let key_scopes =
            Vec::from_iter(scopes_of(&formula).into_iter().filter(|scope| matches!(scope, Scope::Keys(_))));
        for (slot, name) in slots.iter_mut().zip(&names) {
            for &scope in &key_scopes {
                if self.covers(scope, Scope::Name(name))? {
                    slot.scopes.push(scope);
                }
            }
        }
        let mut unnamed = Vec::new();
        if is_open {
            let is_named = Formula::literal(strings(names.iter().copied()), false);
            let keys = if names.is_empty() { Formula::TRUE } else { is_named.negated() };
            self.partition_keys(keys, &key_scopes, Vec::new(), &mut unnamed)?;
        }

        let states = match self.explore(&formula, &slots, &unnamed, MAX_EXTRA_STATES + 8 * slots.len())? {
            Some(states) => states,
            None => {
                let mut tests = HashMap::<Scope, usize>::new();
                for count in
                    formula.literals().into_iter().filter_map(Literal::count).filter(|count| count.term != Term::ANY)
                {
                    *tests.entry(count.scope).or_default() += 1;
                }
                slots.sort_by_key(|slot| Reverse(tests.get(&slot.scopes[0]).copied().filter(|&tests| tests > 2)));
                self.explore(&formula, &slots, &unnamed, UNBOUNDED)?.unwrap_or_default()
            }
        };
        // A repeated key replaces an earlier one, and could undo what that one was counted for.
        let counts_members = |count: Count| count.min > 1 || count.term != Term::ANY;
        let needed = formula.literals().into_iter().filter(|literal| needs_unnamed(literal));
        let mut has_distinct_keys = !unnamed.is_empty() && needed.filter_map(Literal::count).any(counts_members);
        for slot in &unnamed {
            if let Key::Unnamed(keys) = &slot.key {
                has_distinct_keys |= self.listed_strings(keys)?.is_some();
            }
        }
        let automaton =
            Automaton { kind: Kind::Object, states, unique: None, has_distinct_keys, max_members: UNBOUNDED };
        Ok((!automaton.states.is_empty()).then_some(automaton))
    }

    /// Divides `keys` into classes, each of which lies wholly inside or wholly outside every scope.
    fn partition_keys(
        &mut self,
        keys: Formula<'a>,
        undecided: &[Scope<'a>],
        scopes: Vec<Scope<'a>>,
        found: &mut Vec<Slot<'a>>,
    ) -> Result<()> {
        let Some((&scope @ Scope::Keys(term), later)) = undecided.split_first() else {
            found.push(Slot { key: Key::Unnamed(keys), scopes, terms: Vec::new(), is_required: false });
            return Ok(());
        };
        let inside = Formula::all([keys.clone(), self.formula(&[term], Kind::String)?]);
        let outside = Formula::all([keys.clone(), self.formula(&[!term], Kind::String)?]);
        let inside = self.without_disjoint_patterns(inside)?;
        let outside = self.without_disjoint_patterns(outside)?;
        let has_inside = self.is_satisfiable(Kind::String, &inside)?;
        let has_outside = !has_inside || self.is_satisfiable(Kind::String, &outside)?;
        if has_inside {
            let inside = if has_outside { inside } else { keys.clone() };
            self.partition_keys(inside, later, [&scopes[..], &[scope]].concat(), found)?;
        }
        if has_outside {
            self.partition_keys(if has_inside { outside } else { keys }, later, scopes, found)?;
        }
        Ok(())
    }

    /// Builds every state that can be reached. After the `named` slots, the `repeated` ones may come any number of
    /// times. Returns `None` if that takes more than `max_states`.
    fn explore(
        &mut self,
        start: &Formula<'a>,
        named: &[Slot<'a>],
        repeated: &[Slot<'a>],
        max_states: usize,
    ) -> Result<Option<Vec<State<'a>>>> {
        let mut known = IndexSet::<_>::from_iter((*start != Formula::FALSE).then(|| (0, start.clone())));
        let mut states = Vec::new();
        while let Some((position, formula)) = known.get_index(states.len()).cloned() {
            if known.len() > max_states && !named.is_empty() {
                return Ok(None);
            }
            self.budget.spend(24 + 5 * formula.size(UNBOUNDED))?;
            let mut state = State::default();
            let mut formula = formula;
            let mut slots = repeated;
            if let Some(slot) = named.get(position) {
                slots = std::slice::from_ref(slot);
                let without_it = without_members(&formula, |scope| scope == slot.scopes[0]);
                if !slot.is_required && without_it != Formula::FALSE {
                    state.skip = Some(known.insert_full((position + 1, without_it)).0);
                }
            } else {
                state.can_close = without_members(&formula, |_| true) == Formula::TRUE;
                let (sizes, rest) = split_sizes(&formula);
                if is_uniform(&rest) {
                    state.repeats = Some(sizes);
                    formula = rest;
                }
            }
            for slot in slots {
                for (terms, rest) in self.read_member(&formula, slot)? {
                    let next = match state.repeats {
                        Some(_) => states.len(),
                        None => known.insert_full((named.len().min(position + 1), shifted(&rest))).0,
                    };
                    state.steps.push(Step { key: slot.key.clone(), terms, next });
                }
            }
            states.push(state);
        }
        Ok(Some(states))
    }

    /// Returns the ways in which a member can fill `slot`: what its value matches, and what then remains of `formula`.
    fn read_member(&mut self, formula: &Formula<'a>, slot: &Slot<'a>) -> Result<Vec<(Vec<Term>, Formula<'a>)>> {
        let counted = |literal: &Literal<'a>| {
            literal
                .count()
                .filter(|count| matches!(count.scope, Scope::Items(0, _)) || slot.scopes.contains(&count.scope))
        };
        let test_of = |literal: &Literal<'a>| Some(wanted(counted(literal)?, literal.is_negated));
        // The certain tests come first, since they often decide the others.
        let tests: IndexSet<Term> = formula.certain().chain(formula.literals()).filter_map(test_of).collect();
        let mut ways = vec![(self.simplified(&slot.terms), formula.clone())];
        for test in tests {
            let advanced = |formula: &Formula<'a>, passes: bool| {
                formula.substitute(&|literal| {
                    let count = counted(literal).filter(|_| test_of(literal) == Some(test))?;
                    let min = count.min - usize::from(passes != literal.is_negated);
                    if min > 0 && matches!(count.scope, Scope::Name(_) | Scope::Items(0, 1)) {
                        return Some(Formula::Constant(literal.is_negated));
                    }
                    Some(Formula::literal(Atom::Count(Count { min, ..count }), literal.is_negated))
                })
            };
            for (terms, formula) in std::mem::take(&mut ways) {
                self.spend_on(&formula)?;
                let if_passed = advanced(&formula, true);
                let if_failed = advanced(&formula, false);
                let passing = self.simplified(&[&terms[..], &[test]].concat());
                let failing = self.simplified(&[&terms[..], &[!test]].concat());
                if if_passed == if_failed {
                    ways.push((terms, if_passed));
                } else if if_failed == Formula::FALSE {
                    ways.push((passing, if_passed));
                } else if !self.may_match(&failing)? {
                    ways.push((terms, if_passed));
                } else if !self.may_match(&passing)? {
                    ways.push((terms, if_failed));
                } else {
                    // The formula is monotone, so a value that passes may take this way too. For a container, that
                    // avoids a costly negation. For a scalar, the negation rules out most later combinations.
                    let failing = if self.may_be(&Kind::CONTAINERS, &terms)? { terms } else { failing };
                    ways.extend([(passing, if_passed), (failing, if_failed)]);
                }
            }
            ways.retain(|(terms, formula)| *formula != Formula::FALSE && !terms.contains(&Term::NONE));
        }
        let mut possible = Vec::new();
        for (terms, formula) in ways {
            if terms.len() <= 1 || self.may_match(&terms)? {
                possible.push((terms, formula));
            }
        }
        Ok(possible)
    }
}
