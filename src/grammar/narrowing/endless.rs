//! Finds the schemas in which llguidance would let a reply begin a value that it can't finish.

use serde_json::Value;

use super::reading::read;
use super::rules::{Kind, Rule, Term};
use super::scalars::is_too_long;

/// A chain of references that needs more passes than this to resolve is treated as infinite.
const MAX_PASSES: usize = 64;

/// Returns true if some subschema requires infinite nesting, or has a constant that exceeds the limit on forced text.
pub fn may_dead_end(schema: &Value) -> bool {
    let Ok((parts, _)) = read(schema) else { return false };
    let mut can_end = vec![false; parts.len()];
    for _ in 0..MAX_PASSES {
        // We go backwards, because a subschema usually comes before those that it refers to.
        for (index, rules) in parts.iter().enumerate().rev() {
            can_end[index] = ends(rules, |term| term.is_negated || can_end[term.part]);
        }
        if !can_end.contains(&false) {
            return false;
        }
    }
    true
}

fn ends(rules: &[Rule], can_end: impl Fn(&Term) -> bool) -> bool {
    let is_only = |kind| rules.iter().any(|rule| matches!(rule, Rule::Kinds(kinds) if *kinds == [kind]));
    let is_required = |name| rules.iter().any(|rule| matches!(rule, Rule::Required(other) if *other == name));
    let has_item = |index| rules.iter().any(|rule| matches!(rule, Rule::Size(Kind::Array, least, _) if *least > index));
    rules.iter().all(|rule| match rule {
        Rule::Holds(term) => can_end(term),
        Rule::AnyOf(terms) | Rule::OneOf(terms) => terms.iter().any(&can_end),
        Rule::Values(values) => !values.iter().any(is_too_long),
        Rule::Items(range, term) => can_end(term) || !is_only(Kind::Array) || !has_item(range.start),
        Rule::Members(members) => {
            !is_only(Kind::Object) || members.named.iter().all(|(name, term)| can_end(term) || !is_required(*name))
        }
        _ => true,
    })
}
