//! Writes the array cases as schemas.

use serde_json::{Value, json};

use super::rules::{Case, Kind, Result, Rule, UNBOUNDED};
use super::scalars::{few_integers, numbers};
use super::validation::are_equal;
use super::writing::{Form, Writer, placeholder};

const MAX_PREFIX_ITEMS: usize = 256;
/// A `uniqueItems` array of enumerated values is written as at most this many alternatives.
const MAX_SEQUENCES: usize = 256;

fn sized(mut schema: Value, (least, most): (usize, usize)) -> Value {
    schema["type"] = "array".into();
    if least > 0 {
        schema["minItems"] = least.into();
    }
    if most != UNBOUNDED {
        schema["maxItems"] = most.into();
    }
    schema
}

/// Returns schemas for the arrays that are subsequences of `values`, shortest first.
fn selections(values: &[Value], (least, most): (usize, usize)) -> Vec<Form> {
    let mut forms = Vec::from_iter((least == 0).then(|| json!({"const": []}).into()));
    // Each entry holds the indices of all of an array's items except the last.
    let mut beginnings = vec![Vec::new()];
    for length in 1..=most.min(values.len()) {
        let later = |beginning: &Vec<usize>| beginning.last().map_or(0, |last| last + 1)..values.len();
        beginnings.retain(|beginning| !later(beginning).is_empty());
        if forms.len() + beginnings.len() > MAX_SEQUENCES {
            break;
        }
        for beginning in beginnings.iter().filter(|_| length >= least) {
            let items = beginning
                .iter()
                .map(|&index| json!({"const": values[index]}))
                .chain([json!({"enum": values[later(beginning)]})]);
            forms.push(sized(json!({"prefixItems": items.collect::<Value>()}), (length, length)).into());
        }
        let longer =
            beginnings.iter().flat_map(|beginning| later(beginning).map(|next| [beginning, &[next][..]].concat()));
        beginnings = longer.take(2 * MAX_SEQUENCES + 1).collect();
    }
    forms
}

/// Returns true if a duplicate item can always be made unique by generating more characters.
fn is_extendable(case: &Case) -> bool {
    match case.kind {
        Kind::String => case.rules.iter().all(|rule| matches!(rule, Rule::Size(_, _, UNBOUNDED))),
        Kind::Integer => {
            case.rules.iter().all(|rule| matches!(rule, Rule::Bound { limit: 0.0.., is_upper: false, .. }))
        }
        _ => false,
    }
}

impl<'a> Writer<'a> {
    pub fn array(&mut self, case: &Case<'a>) -> Result<Vec<Form>> {
        let ends = case
            .rules
            .iter()
            .flat_map(|rule| if let Rule::Items(range, _) = rule { [range.start, range.end] } else { [0; 2] });
        let (least, mut most) = case.size();
        let prefix = ends.filter(|&end| end != UNBOUNDED).max().unwrap_or(0);
        if prefix > MAX_PREFIX_ITEMS {
            return Err(format!("an array's rules tell more than {MAX_PREFIX_ITEMS} of its items apart"));
        }
        if most > 1 && case.rules.iter().any(|rule| matches!(rule, Rule::Unique)) {
            let forms = if prefix == 0 { self.distinct_items(case)? } else { Vec::new() };
            if !forms.is_empty() {
                return Ok(forms);
            }
            if least > 1 {
                return Err(
                    "`uniqueItems` with more than one item needs constants, plain strings or plain integers".to_owned()
                );
            }
            most = 1;
        }
        let items = Vec::from_iter((0..=prefix).map(|index| self.definition(&case.item(index), "")));
        let mut schema = json!({"items": placeholder(items[prefix])});
        if prefix > 0 {
            schema["prefixItems"] = items[..prefix].iter().copied().map(placeholder).collect();
        }
        Ok(vec![Form { needs: items.into_iter().take(least).collect(), ..sized(schema, (least, most)).into() }])
    }

    fn distinct_items(&mut self, case: &Case<'a>) -> Result<Vec<Form>> {
        let cases = self.cases(&case.item(0))?;
        let mut extendable = Vec::new();
        let mut values = Vec::<Value>::new();
        let mut lists_all = true;
        for item in cases.iter() {
            let listed = self.solver.listed_values(item)?.map(|listed| listed.into_iter().cloned().collect());
            if let Some(listed) = listed.or_else(|| few_integers(item, MAX_SEQUENCES)) {
                self.solver.spend(listed.len() * (listed.len() + values.len()) / 8)?;
                for value in listed {
                    if !values.iter().any(|other| are_equal(other, &value)) {
                        values.push(value);
                    }
                }
            } else if is_extendable(item) {
                extendable.extend(if item.kind == Kind::String {
                    vec![self.solver.string(item)?]
                } else {
                    numbers(&[item])
                });
            } else {
                lists_all = false;
            }
        }
        if !extendable.is_empty() {
            let guarded =
                Form { is_guarded: true, ..sized(json!({"items": {"anyOf": extendable}}), case.size()).into() };
            return Ok(vec![guarded]);
        }
        Ok(if lists_all { selections(&values, case.size()) } else { Vec::new() })
    }
}
