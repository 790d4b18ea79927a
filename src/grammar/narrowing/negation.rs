//! Negates a subschema by listing the ways in which a value can violate it.

use super::cases::Solver;
use super::rules::{Case, Kind, Result, Rule, Term, UNBOUNDED};

/// How much a way of violating a subschema restricts a case, in increasing order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Loss {
    Nothing,
    /// A property that distinguishes the two schemas becomes required.
    RequiredTag,
    Values,
    KnownMember,
    /// A property that the case doesn't declare must be added, only so that its value can violate the subschema.
    UnknownMember,
}

pub struct Way<'a> {
    pub rules: Vec<Rule<'a>>,
    loss: Loss,
}

impl Way<'_> {
    pub fn loses_little(&self) -> bool {
        self.loss <= Loss::RequiredTag
    }
}

impl<'a> Solver<'a> {
    /// Returns alternative sets of rules, each of which ensures that a value violates `part`. The list may be
    /// incomplete.
    pub fn ways_to_fail(&mut self, case: &Case<'a>, part: usize) -> Result<Vec<Way<'a>>> {
        let mut ways = Vec::new();
        self.add_ways(case, part, &mut ways)?;
        ways.sort_by_key(|way| way.loss);
        Ok(ways)
    }

    fn add_ways(&mut self, case: &Case<'a>, part: usize, ways: &mut Vec<Way<'a>>) -> Result<()> {
        let by = |rules| Way { rules, loss: Loss::Values };
        for rule in self.parts[part].iter().filter(|rule| rule.concerns(case.kind)) {
            self.spend(1)?;
            if ways.iter().any(|way| way.rules.is_empty()) {
                break;
            }
            match *rule {
                Rule::Kinds(ref kinds) if !kinds.contains(&case.kind) => {
                    ways.push(Way { rules: Vec::new(), loss: Loss::Nothing })
                }
                Rule::Values(values)
                    if values.iter().all(|value| {
                        Kind::of(value) != case.kind
                            && !(value.is_number() && matches!(case.kind, Kind::Integer | Kind::Fraction))
                    }) =>
                {
                    ways.push(Way { rules: Vec::new(), loss: Loss::Nothing });
                }
                Rule::Values(values) => ways.push(by(vec![Rule::NotValues(values)])),
                Rule::Bound { limit, is_upper, is_exclusive } => {
                    ways.push(by(vec![Rule::Bound { limit, is_upper: !is_upper, is_exclusive: !is_exclusive }]))
                }
                Rule::Size(kind, least, most) => {
                    ways.extend(least.checked_sub(1).map(|fewer| by(vec![Rule::Size(kind, 0, fewer)])));
                    ways.extend(most.checked_add(1).map(|more| by(vec![Rule::Size(kind, more, UNBOUNDED)])));
                }
                Rule::Pattern { text, .. } => ways.push(by(vec![Rule::Pattern { text, is_negated: true }])),
                Rule::Items(ref range, term) => {
                    ways.push(by(vec![
                        Rule::Size(Kind::Array, range.start + 1, UNBOUNDED),
                        Rule::Items(range.start..range.start + 1, !term),
                    ]));
                }
                Rule::Contains(term, 1.., _) => ways.push(by(vec![Rule::Items(0..UNBOUNDED, !term)])),
                Rule::Required(name) => {
                    let loss = if case.names().any(|known| known == name) { Loss::KnownMember } else { Loss::Nothing };
                    ways.push(Way { rules: vec![Rule::Member(name, Term::NONE)], loss });
                }
                Rule::Member(name, term) => ways.push(self.wrong_member(case, name, term)?),
                Rule::Members(ref members) => {
                    let is_named = |name: &&str| members.named.iter().any(|(named, _)| named == name);
                    for name in
                        members.named.iter().map(|&(name, _)| name).chain(case.names().filter(|name| !is_named(name)))
                    {
                        for term in self.terms_of_member(members, name)? {
                            ways.push(self.wrong_member(case, name, term)?);
                        }
                    }
                }
                Rule::Holds(term) if term.is_negated => ways.push(by(vec![Rule::Holds(!term)])),
                Rule::Holds(term) => self.deeper(|solver| solver.add_ways(case, term.part, ways))?,
                Rule::AnyOf(ref terms) | Rule::OneOf(ref terms) => {
                    ways.push(by(terms.iter().map(|&term| Rule::Holds(!term)).collect()))
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn wrong_member(&mut self, case: &Case<'a>, name: &'a str, term: Term) -> Result<Way<'a>> {
        let own = self.member(case, name)?;
        let loss = if !case.names().any(|known| known == name) {
            Loss::UnknownMember
        } else if self.is_possible(&[&own[..], &[term]].concat())? {
            Loss::KnownMember
        } else if case.required().any(|required| required == name) {
            Loss::Nothing
        } else {
            Loss::RequiredTag
        };
        Ok(Way { rules: vec![Rule::Required(name), Rule::Member(name, !term)], loss })
    }
}
