//! Writes the number and string cases as schemas.

use llguidance::derivre::RegexAst;
use serde_json::{Value, json};

use super::automaton::plain_text;
use super::cases::Solver;
use super::language::complement;
use super::rules::{Case, Kind, Result, Rule, UNBOUNDED};
use crate::grammar::constraint::MAX_FORCED_BYTES;

/// A limit, and whether it is exclusive.
type Bound = (f64, bool);

pub fn is_too_long(value: &Value) -> bool {
    value
        .as_str()
        .is_some_and(|text| text.len() > MAX_FORCED_BYTES / 8 && value.to_string().len() + 16 > MAX_FORCED_BYTES)
}

fn excluded<'a>(case: &Case<'a>) -> impl Iterator<Item = &'a Value> {
    case.rules.iter().flat_map(|rule| if let Rule::NotValues(values) = rule { *values } else { &[] })
}

/// Returns the case's numeric range, split at each number that the case excludes.
fn ranges(case: &Case) -> Vec<(Bound, Bound)> {
    let mut low = (f64::NEG_INFINITY, false);
    let mut high = (f64::INFINITY, false);
    for rule in &case.rules {
        match *rule {
            Rule::Bound { limit, is_upper: false, is_exclusive } if (limit, is_exclusive) > low => {
                low = (limit, is_exclusive)
            }
            Rule::Bound { limit, is_upper: true, is_exclusive } if (-limit, is_exclusive) > (-high.0, high.1) => {
                high = (limit, is_exclusive)
            }
            _ => {}
        }
    }
    let mut cuts =
        Vec::from_iter(excluded(case).filter_map(Value::as_f64).filter(|cut| (low.0..=high.0).contains(cut)));
    cuts.sort_by(f64::total_cmp);
    let cuts = || cuts.iter().map(|&cut| (cut, true));
    [low].into_iter().chain(cuts()).zip(cuts().chain([high])).collect()
}

fn has_multiple(step: f64, (low, high): (Bound, Bound)) -> bool {
    let first = if low.1 { (low.0 / step).floor() + 1.0 } else { (low.0 / step).ceil() } * step;
    first < high.0 || (first == high.0 && !high.1)
}

fn steps<'c>(case: &'c Case) -> impl Iterator<Item = f64> + 'c {
    case.rules.iter().filter_map(|rule| if let Rule::MultipleOf(step) = rule { Some(*step) } else { None })
}

/// Lists the integers that a case allows. Returns `None` unless they are a plain range no wider than `most`.
pub fn few_integers(case: &Case, most: usize) -> Option<Vec<Value>> {
    let ranges = ranges(case);
    let mut integers = Vec::new();
    if case.kind != Kind::Integer || steps(case).next().is_some() || ranges.last()?.1.0 - ranges[0].0.0 > most as f64 {
        return None;
    }
    for range in ranges {
        let is_inside =
            |&number: &i64| (number as f64, false) >= range.0 && (-number as f64, false) >= (-range.1.0, range.1.1);
        integers.extend((range.0.0.floor() as i64..=range.1.0.ceil() as i64).filter(is_inside).map(Value::from));
    }
    Some(integers)
}

/// Writes the number cases as schemas. No keyword excludes integers, so a range of fractions is written only if it
/// contains no integers or the same range of integers is allowed too.
pub fn numbers(cases: &[&Case]) -> Vec<Value> {
    let of_kind = |kind| {
        let of_case = cases.iter().filter(move |case| case.kind == kind);
        of_case.flat_map(|case| ranges(case).into_iter().map(|range| (range, Vec::from_iter(steps(case)))))
    };
    let mut integers = Vec::from_iter(of_kind(Kind::Integer));
    let mut schemas = Vec::new();
    for fractions in of_kind(Kind::Fraction) {
        let count = integers.len();
        integers.retain(|other| *other != fractions);
        let ((low, high), _) = fractions;
        if (integers.len() < count || !has_multiple(1.0, (low, high))) && (low.0 < high.0 || (low == high && !low.1)) {
            schemas.push(("number", fractions));
        }
    }
    schemas.extend(
        integers.into_iter().filter(|(range, _)| has_multiple(1.0, *range)).map(|integers| ("integer", integers)),
    );
    schemas.retain(|(_, (range, steps))| steps.iter().all(|&step| has_multiple(step, *range)));
    let write = |(kind, ((low, high), steps)): (&str, ((Bound, Bound), Vec<f64>))| {
        let mut schema = json!({"type": kind});
        for ((limit, is_exclusive), keywords) in
            [(low, ["minimum", "exclusiveMinimum"]), (high, ["maximum", "exclusiveMaximum"])]
        {
            if limit.is_finite() {
                schema[keywords[usize::from(is_exclusive)]] = limit.into();
            }
        }
        if !steps.is_empty() {
            schema["allOf"] = steps.iter().map(|step| json!({"multipleOf": step})).collect();
        }
        schema
    };
    schemas.into_iter().map(write).collect()
}

fn add_factors(language: RegexAst, factors: &mut Vec<RegexAst>) {
    match language {
        RegexAst::And(parts) => parts.into_iter().for_each(|part| add_factors(part, factors)),
        other => factors.push(other),
    }
}

pub fn with_length(mut factors: Vec<RegexAst>, (least, most): (usize, usize)) -> RegexAst {
    let most = if most == UNBOUNDED { String::new() } else { most.to_string() };
    if least > 0 || !most.is_empty() || factors.is_empty() {
        factors.push(RegexAst::Regex(format!("(?s:.{{{least},{most}}})")));
    }
    if factors.len() == 1 { factors.remove(0) } else { RegexAst::And(factors) }
}

impl<'a> Solver<'a> {
    /// Returns the regular languages that a string of this case must all belong to.
    pub fn factors(&mut self, case: &Case<'a>) -> Result<Vec<RegexAst>> {
        let mut factors = Vec::new();
        for rule in &case.rules {
            if let Rule::Pattern { text, is_negated } = *rule {
                add_factors(self.patterns.language(text, is_negated)?, &mut factors);
            }
        }
        let texts =
            Vec::from_iter(excluded(case).filter_map(Value::as_str).map(|text| RegexAst::Literal(text.to_owned())));
        if !texts.is_empty() {
            factors.push(complement(RegexAst::Or(texts)));
        }
        Ok(factors)
    }

    /// Returns false for a string case whose patterns and length limits no string can satisfy.
    pub fn has_text(&mut self, case: &Case<'a>) -> Result<bool> {
        if case.kind != Kind::String || case.rules.iter().any(|rule| matches!(rule, Rule::Values(_))) {
            return Ok(true);
        }
        let factors = self.factors(case)?;
        Ok(factors.is_empty() || !self.patterns.is_empty(&with_length(factors, case.size()))?)
    }

    pub fn string(&mut self, case: &Case<'a>) -> Result<Value> {
        let mut schema = json!({"type": "string"});
        let (least, most) = case.size();
        if least > 0 {
            schema["minLength"] = least.into();
        }
        if most != UNBOUNDED {
            schema["maxLength"] = most.into();
        }
        let (mut factors, others): (Vec<_>, Vec<_>) =
            self.factors(case)?.into_iter().partition(|factor| plain_text(factor).is_some());
        if !others.is_empty() {
            factors.push(RegexAst::And(others));
        }
        let mut demands = factors
            .iter()
            .map(|factor| Ok(json!({"pattern": self.patterns.spell(factor)?})))
            .collect::<Result<Vec<_>>>()?;
        for rule in &case.rules {
            if let Rule::Format(name) = rule {
                demands.push(json!({"format": name}));
            }
        }
        if !demands.is_empty() {
            schema["allOf"] = demands.into();
        }
        Ok(schema)
    }
}
