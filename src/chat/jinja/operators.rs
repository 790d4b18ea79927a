//! Python's operators, as the filters that a rewritten template calls.

use std::cmp::Ordering;

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Environment, Error, State, Value};

use super::arguments::{integer, invalid};
use super::collections::{Range, is_list, items, to_list};
use super::{format, markup, strings};

pub const ADD: &str = "__add__";
pub const REMAINDER: &str = "__mod__";
pub const CONCATENATE: &str = "__concat__";
pub const COMPARE: &str = "__compare__";
/// Compares, and keeps the right operand for the next link of a chain such as `a < b < c`.
pub const COMPARE_AND_KEEP: &str = "__compare_and_keep__";
/// Returns the kept operand. It runs right after the operand was kept, so one slot serves nested chains too.
pub const KEPT: &str = "__kept__";
pub const SLICE: &str = "__slice__";
pub const ITERATE: &str = "__iter__";

pub fn add_all(environment: &mut Environment<'static>) {
    environment.add_filter(ADD, add);
    environment.add_filter(REMAINDER, remainder);
    environment.add_filter(CONCATENATE, markup::concatenate);
    environment.add_filter(COMPARE, compare);
    environment.add_filter(COMPARE_AND_KEEP, compare_and_keep);
    environment.add_filter(KEPT, kept);
    environment.add_filter(SLICE, slice);
    environment.add_filter(ITERATE, iterate);

    let tests: [(&str, &[&str]); 5] = [
        ("<", &["<", "lt", "lessthan"]),
        ("<=", &["<=", "le"]),
        (">", &[">", "gt", "greaterthan"]),
        (">=", &[">=", "ge"]),
        ("in", &["in"]),
    ];
    for (symbol, names) in tests {
        for &name in names {
            environment
                .add_test(name, move |state: &State, left: &Value, right: &Value| compare(state, left, symbol, right));
        }
    }
}

fn unsupported(symbol: &str, left: &Value, right: &Value) -> Error {
    invalid(format!("tried to use {symbol} operator on unsupported types {} and {}", left.kind(), right.kind()))
}

/// Python counts a boolean as an integer.
pub fn as_integer(value: &Value) -> Option<i128> {
    if value.is_integer() || value.kind() == ValueKind::Bool { i128::try_from(value.clone()).ok() } else { None }
}

pub fn as_float(value: &Value) -> Option<f64> {
    match value.kind() {
        ValueKind::Bool => Some(f64::from(u8::from(value.is_true()))),
        ValueKind::Number => f64::try_from(value.clone()).ok(),
        _ => None,
    }
}

enum Numbers {
    Integers(i128, i128),
    Floats(f64, f64),
}

/// Converts two operands to their common type. It refuses an integer that doesn't fit, as a float would round it.
fn numbers(left: &Value, right: &Value) -> Option<Numbers> {
    let is_float = |value: &Value| value.is_number() && !value.is_integer();
    if is_float(left) || is_float(right) {
        Some(Numbers::Floats(as_float(left)?, as_float(right)?))
    } else {
        Some(Numbers::Integers(as_integer(left)?, as_integer(right)?))
    }
}

/// Returns whether both values are lists, or both are tuples.
fn are_like_sequences(left: &Value, right: &Value) -> bool {
    is_list(left) && is_list(right) && left.is_tuple() == right.is_tuple()
}

/// Makes a tuple if `original` is one, and otherwise a list.
fn sequence_like(original: &Value, values: Vec<Value>) -> Value {
    if original.is_tuple() { Value::from(Tuple::new(values)) } else { Value::from(values) }
}

fn add(state: &State, left: &Value, right: &Value) -> Result<Value, Error> {
    if left.kind() == ValueKind::String && right.kind() == ValueKind::String {
        return markup::add(left, right);
    }
    if are_like_sequences(left, right) {
        let mut values = to_list(state, left)?;
        values.extend(to_list(state, right)?);
        return Ok(sequence_like(left, values));
    }
    match numbers(left, right) {
        Some(Numbers::Integers(first, second)) => {
            first.checked_add(second).map(integer_value).ok_or_else(|| invalid("the sum is too large"))
        }
        Some(Numbers::Floats(first, second)) => Ok(Value::from(first + second)),
        None => Err(unsupported("+", left, right)),
    }
}

/// minijinja's arithmetic is fastest on 64 bits.
fn integer_value(number: i128) -> Value {
    match i64::try_from(number) {
        Ok(small) => Value::from(small),
        Err(_) => Value::from(number),
    }
}

/// As in Python, a remainder has the sign of the divisor.
fn remainder(state: &State, left: &Value, right: &Value) -> Result<Value, Error> {
    if left.kind() == ValueKind::String {
        return format::percent(state, left, right);
    }
    let operands = numbers(left, right).ok_or_else(|| unsupported("%", left, right))?;
    if !right.is_true() {
        return Err(invalid("modulo by zero"));
    }
    match operands {
        Numbers::Integers(dividend, divisor) => {
            let rest = dividend.wrapping_rem(divisor);
            let has_wrong_sign = rest != 0 && (rest < 0) != (divisor < 0);
            Ok(integer_value(if has_wrong_sign { rest + divisor } else { rest }))
        }
        Numbers::Floats(dividend, divisor) => {
            let rest = dividend % divisor;
            let has_wrong_sign = rest != 0.0 && (rest < 0.0) != (divisor < 0.0);
            Ok(Value::from(if has_wrong_sign { rest + divisor } else { rest.copysign(divisor) }))
        }
    }
}

fn compare(state: &State, left: &Value, symbol: &str, right: &Value) -> Result<bool, Error> {
    let holds: fn(Ordering) -> bool = match symbol {
        "==" => return Ok(left == right),
        "!=" => return Ok(left != right),
        "in" => return contains(state, right, left),
        "not in" => return Ok(!contains(state, right, left)?),
        "<" => Ordering::is_lt,
        "<=" => Ordering::is_le,
        ">" => Ordering::is_gt,
        ">=" => Ordering::is_ge,
        _ => return Err(unsupported(symbol, left, right)),
    };
    Ok(order(state, left, symbol, right)?.is_some_and(holds))
}

fn compare_and_keep(state: &mut State, left: &Value, symbol: &str, right: &Value) -> Result<bool, Error> {
    state.set_temp(KEPT, right.clone());
    compare(state, left, symbol, right)
}

fn kept(state: &State, _input: &Value) -> Value {
    state.get_temp(KEPT).unwrap_or_default()
}

/// Returns `None` if a NaN decides the comparison.
fn order(state: &State, left: &Value, symbol: &str, right: &Value) -> Result<Option<Ordering>, Error> {
    if let (Some(first), Some(second)) = (as_float(left), as_float(right)) {
        // The values themselves are compared, because floats can't tell large integers apart.
        return Ok(if first.is_nan() || second.is_nan() { None } else { Some(left.cmp(right)) });
    }
    if let (Some(first), Some(second)) = (left.as_str(), right.as_str()) {
        return Ok(Some(first.cmp(second)));
    }
    if !are_like_sequences(left, right) {
        return Err(unsupported(symbol, left, right));
    }
    for (first, second) in left.try_iter()?.zip(right.try_iter()?) {
        state.consume_fuel(1)?;
        if first != second {
            return order(state, &first, symbol, &second);
        }
    }
    Ok(Some(left.len().cmp(&right.len())))
}

fn contains(state: &State, container: &Value, wanted: &Value) -> Result<bool, Error> {
    if let Some(text) = container.as_str() {
        state.consume_fuel(text.len() as u64 / 64)?;
        let part = wanted.as_str().ok_or_else(|| unsupported("in", wanted, container))?;
        return Ok(text.contains(part));
    }
    if container.kind() == ValueKind::Map {
        if !is_hashable(wanted) {
            return Err(unsupported("in", wanted, container));
        }
        return Ok(container.as_object().is_some_and(|map| map.get_value(wanted).is_some()));
    }
    for item in items(container)? {
        state.consume_fuel(1)?;
        if item == *wanted {
            return Ok(true);
        }
    }
    Ok(false)
}

pub fn is_hashable(value: &Value) -> bool {
    match value.downcast_object_ref::<Tuple>() {
        Some(tuple) => tuple.iter().all(is_hashable),
        None => !is_list(value) && value.kind() != ValueKind::Map,
    }
}

fn slice(state: &State, value: &Value, start: &Value, stop: &Value, step: &Value) -> Result<Value, Error> {
    let bound = |bound: &Value| if bound.is_none() { Ok(None) } else { integer(bound).map(Some) };
    let start = bound(start)?;
    let stop = bound(stop)?;
    let step = bound(step)?.unwrap_or(1);
    let indices = |length: usize| Range::of_slice(start, stop, step, length);

    if let Some(text) = value.as_str() {
        if step == 1 {
            let span = strings::span(text, start, stop).unwrap_or(0..0);
            return Ok(markup::like(value, &text[span]));
        }
        let letters: Vec<char> = text.chars().collect();
        let part: String = indices(letters.len())?.numbers().map(|index| letters[index as usize]).collect();
        return Ok(markup::like(value, &part));
    }
    if let Some(range) = value.downcast_object_ref::<Range>() {
        return range.select(indices(range.length())?).map(Value::from_object);
    }
    if !is_list(value) {
        return Err(invalid(format!("value of type {} cannot be sliced", value.kind())));
    }
    // A lazy list, such as the result of `*`, can be indexed only by running through it.
    let list = if value.kind() == ValueKind::Seq { value.clone() } else { Value::from(to_list(state, value)?) };
    let mut values = Vec::new();
    for index in indices(list.len().unwrap_or(0))?.numbers() {
        values.push(list.get_item_by_index(index as usize)?);
    }
    Ok(sequence_like(value, values))
}

/// Checks what a loop runs over. A string becomes a list, because `loop.last` needs to know the length.
fn iterate(value: &Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::None | ValueKind::String => Ok(items(value)?.collect()),
        _ => Ok(value.clone()),
    }
}
