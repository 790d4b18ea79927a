//! Python's `%` operator on a string.

use std::vec::IntoIter;

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};

use super::Cursor;
use super::field::{Field, character};
use crate::chat::jinja::arguments::{integer, invalid};
use crate::chat::jinja::collections::is_sequence;
use crate::chat::jinja::markup;
use crate::chat::jinja::operators::{as_float, as_integer};
use crate::chat::jinja::repr::{ascii, repr, to_str};

/// Returns `pattern % operand`.
pub fn percent(state: &State, pattern: &Value, operand: &Value) -> Result<Value, Error> {
    let text = to_str(pattern)?;
    let mut cursor = Cursor { rest: &text };
    let values: Vec<Value> = if operand.is_tuple() { operand.try_iter()?.collect() } else { vec![operand.clone()] };
    let mut values = values.into_iter();
    let mut out = String::new();
    loop {
        out.push_str(cursor.take_until(|letter| letter == '%'));
        if !cursor.skip('%') {
            break;
        }
        if cursor.skip('%') {
            out.push('%');
            continue;
        }
        if cursor.skip('(') {
            let key = cursor.take_enclosed('(', ')')?;
            values = vec![look_up(operand, key)?].into_iter();
        }
        let field = read_field(&mut cursor, &mut values)?;
        let value = next_value(&mut values)?;
        let printed = print(field, &value, pattern.is_safe())?;
        state.consume_fuel(1 + printed.len() as u64 / 64)?;
        out.push_str(&printed);
    }
    // Python takes anything else that has `[]` for a mapping, and a format needn't use a mapping.
    let may_stay_unused = is_sequence(operand) && !operand.is_tuple() && operand.kind() != ValueKind::String;
    if values.next().is_some() && !may_stay_unused {
        return Err(invalid("not all arguments converted during string formatting"));
    }
    Ok(markup::like(pattern, &out))
}

fn look_up(operand: &Value, key: &str) -> Result<Value, Error> {
    let mapping = operand.as_object().filter(|_| operand.kind() == ValueKind::Map);
    let mapping = mapping.ok_or_else(|| invalid("format requires a mapping"))?;
    mapping.get_value(&Value::from(key)).ok_or_else(|| invalid(format!("the mapping has no key `{key}`")))
}

fn next_value(values: &mut IntoIter<Value>) -> Result<Value, Error> {
    values.next().ok_or_else(|| invalid("not enough arguments for format string"))
}

/// Reads the flags, the width, the precision and the kind. A `*` takes its number from `values`.
fn read_field(cursor: &mut Cursor<'_>, values: &mut IntoIter<Value>) -> Result<Field, Error> {
    let mut flags = String::new();
    while let Some(flag) = cursor.take_one_of("-+ #0") {
        flags.push(flag);
    }
    let width = if cursor.skip('*') {
        let width = integer(&next_value(values)?)?;
        if width < 0 {
            flags.push('-');
        }
        width.unsigned_abs() as usize
    } else {
        cursor.take_number()?.unwrap_or(0)
    };
    let precision = if !cursor.skip('.') {
        None
    } else if cursor.skip('*') {
        Some(integer(&next_value(values)?)?.max(0) as usize)
    } else {
        Some(cursor.take_number()?.unwrap_or(0))
    };
    // Python accepts and ignores C's length modifiers.
    cursor.take_one_of("hlL");
    let kind = cursor.take_any().ok_or_else(|| invalid("incomplete format"))?;

    let mut field = Field {
        align: Some('>'),
        sign: ['+', ' '].into_iter().find(|&sign| flags.contains(sign)),
        is_alternate: flags.contains('#'),
        width,
        precision,
        kind: Some(kind),
        ..Field::default()
    };
    if flags.contains('-') {
        field.align = Some('<');
    } else if flags.contains('0') && !matches!(kind, 's' | 'r' | 'a' | 'c') {
        field.align = Some('=');
        field.fill = Some('0');
    }
    Ok(field)
}

/// Prints one value. Markup escapes its values, and Python's wrapper for that can't serve as a code or in another base.
fn print(field: Field, value: &Value, is_markup: bool) -> Result<String, Error> {
    let kind = field.kind.unwrap_or('s');
    let mismatch = || invalid(format!("`%{kind}` can't format a value of type {}", value.kind()));
    match kind {
        's' if is_markup => field.text(&markup::escaped(value)?),
        's' => field.text(&to_str(value)?),
        'r' | 'a' => {
            let text = if kind == 'r' { repr(value)? } else { ascii(value)? };
            let text = if is_markup { markup::escape_text(&text) } else { text };
            field.text(&text)
        }
        'd' | 'i' | 'u' => field.integer(whole_part(value).ok_or_else(mismatch)?),
        'o' | 'x' | 'X' if !is_markup => field.integer(as_integer(value).ok_or_else(mismatch)?),
        'e' | 'E' | 'f' | 'F' | 'g' | 'G' => field.float(as_float(value).ok_or_else(mismatch)?),
        'c' if !is_markup => {
            let letter = match value.as_str() {
                Some(text) if text.chars().count() == 1 => text.to_owned(),
                _ => character(as_integer(value).ok_or_else(mismatch)?)?,
            };
            let uncut = Field { precision: None, ..field };
            uncut.text(&letter)
        }
        _ => Err(mismatch()),
    }
}

fn whole_part(value: &Value) -> Option<i128> {
    if let Some(number) = as_integer(value) {
        return Some(number);
    }
    let number = as_float(value)?;
    // The cast would clamp a larger number, and would turn NaN into zero.
    (number.abs() < i128::MAX as f64).then_some(number as i128)
}
