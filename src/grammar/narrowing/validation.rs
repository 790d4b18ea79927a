//! Validates concrete values against rules. Narrowing needs this for `const` and `enum` values and for property names.

use serde_json::Value;

use super::cases::Solver;
use super::rules::{Case, Kind, Members, Result, Rule, Term};
use super::scalars::is_too_long;

static NULL: [Value; 1] = [Value::Null];
static BOOLEANS: [Value; 2] = [Value::Bool(true), Value::Bool(false)];

/// Compares two values as JSON Schema does, where 1 equals 1.0.
pub fn are_equal(first: &Value, second: &Value) -> bool {
    first == second || (first.is_number() && first.as_f64() == second.as_f64())
}

impl<'a> Solver<'a> {
    /// Returns all values of a case that comes from `const` or `enum`, or is null or boolean. Otherwise returns `None`.
    pub fn listed_values(&mut self, case: &Case<'a>) -> Result<Option<Vec<&'a Value>>> {
        let of_rule =
            case.rules.iter().find_map(|rule| if let Rule::Values(values) = rule { Some(*values) } else { None });
        let listed = match (of_rule, case.kind) {
            (Some(values), _) => values,
            (None, Kind::Null) => &NULL,
            (None, Kind::Boolean) => &BOOLEANS,
            _ => return Ok(None),
        };
        self.spend(listed.len() / 8)?;
        let others = Vec::from_iter(
            case.rules
                .iter()
                .filter(|rule| !matches!(rule, Rule::Values(values) if std::ptr::eq(*values, listed)))
                .cloned(),
        );
        let mut values = Vec::new();
        for value in listed.iter().filter(|value| Kind::of(value) == case.kind && !is_too_long(value)) {
            if self.keeps_to(&others, value)? {
                values.push(value);
            }
        }
        Ok(Some(values))
    }

    pub fn terms_of_member(&mut self, members: &Members<'a>, name: &str) -> Result<Vec<Term>> {
        self.spend(1 + members.named.len() / 16)?;
        let mut terms = Vec::from_iter(members.named.iter().filter(|named| named.0 == name).map(|named| named.1));
        for &(pattern, term) in &members.patterns {
            if self.patterns.matches(pattern, name)? {
                terms.push(term);
            }
        }
        if terms.is_empty() {
            terms.extend(members.other);
        }
        Ok(terms)
    }

    /// Returns the terms that the property `name` must match in this case.
    pub fn member(&mut self, case: &Case<'a>, name: &str) -> Result<Vec<Term>> {
        self.spend(case.rules.len() / 16)?;
        let mut terms = Vec::new();
        for rule in &case.rules {
            match rule {
                Rule::Members(members) => terms.extend(self.terms_of_member(members, name)?),
                Rule::Member(own, term) if *own == name => terms.push(*term),
                Rule::Names(term) if !self.fits(*term, &name.into())? => terms.push(Term::NONE),
                _ => {}
            }
        }
        Ok(terms)
    }

    fn fits(&mut self, term: Term, value: &Value) -> Result<bool> {
        Ok(self.deeper(|solver| solver.keeps_to(&solver.parts[term.part], value))? != term.is_negated)
    }

    fn count_fitting<'v>(&mut self, pairs: impl Iterator<Item = (Term, &'v Value)>) -> Result<usize> {
        pairs.map(|(term, value)| self.fits(term, value).map(usize::from)).sum()
    }

    fn keeps_to(&mut self, rules: &[Rule<'a>], value: &Value) -> Result<bool> {
        for rule in rules.iter().filter(|rule| rule.concerns(Kind::of(value))) {
            if !self.holds(rule, value)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn holds(&mut self, rule: &Rule<'a>, value: &Value) -> Result<bool> {
        let number = value.as_f64().unwrap_or_default();
        let text = value.as_str().unwrap_or_default();
        let items = value.as_array().map_or(&[][..], Vec::as_slice);
        let members = || value.as_object().into_iter().flatten();
        self.spend(1 + items.len().pow(2) / 16)?;
        Ok(match *rule {
            Rule::Kinds(ref kinds) => kinds.contains(&Kind::of(value)),
            Rule::Values(values) | Rule::NotValues(values) => {
                self.spend(values.len() / 8)?;
                values.iter().any(|other| are_equal(other, value)) == matches!(rule, Rule::Values(_))
            }
            Rule::Bound { limit, is_exclusive, .. } if number == limit => !is_exclusive,
            Rule::Bound { limit, is_upper, .. } => (number < limit) == is_upper,
            Rule::MultipleOf(step) => (number / step).fract() == 0.0,
            Rule::Size(_, least, most) => {
                (least..=most).contains(&(text.chars().count() + items.len() + members().count()))
            }
            Rule::Pattern { text: pattern, is_negated } => self.patterns.matches(pattern, text)? != is_negated,
            Rule::Format(_) => true,
            Rule::Items(ref range, term) => {
                self.count_fitting(items.iter().take(range.end).skip(range.start).map(|item| (!term, item)))? == 0
            }
            Rule::Contains(term, least, most) => {
                (least..=most).contains(&self.count_fitting(items.iter().map(|item| (term, item)))?)
            }
            Rule::Unique => {
                (0..items.len()).all(|index| !items[..index].iter().any(|other| are_equal(other, &items[index])))
            }
            Rule::Required(name) => value.get(name).is_some(),
            Rule::Members(_) | Rule::Member(..) | Rule::Names(_) => {
                let case = Case { kind: Kind::Object, rules: vec![rule.clone()] };
                let mut failures = 0;
                for (name, member) in members() {
                    let terms = self.member(&case, name)?;
                    failures += self.count_fitting(terms.into_iter().map(|term| (!term, member)))?;
                }
                failures == 0
            }
            Rule::Holds(term) => self.fits(term, value)?,
            Rule::AnyOf(ref terms) => self.count_fitting(terms.iter().map(|&term| (term, value)))? > 0,
            Rule::OneOf(ref terms) => self.count_fitting(terms.iter().map(|&term| (term, value)))? == 1,
        })
    }
}
