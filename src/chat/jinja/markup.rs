//! The strings that `safe` and `escape` return. In Python they are `Markup`, which escapes for HTML any plain string
//! that is added to it or formatted into it, even though a chat template escapes nothing otherwise.

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, Value};

use super::collections::items;
use super::repr::to_str;

pub fn escape_text(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter {
            '&' => out.push_str("&amp;"),
            '<' => out.push_str("&lt;"),
            '>' => out.push_str("&gt;"),
            '\'' => out.push_str("&#39;"),
            '"' => out.push_str("&#34;"),
            _ => out.push(letter),
        }
    }
    out
}

/// Returns the text of `value`, escaped unless it is already markup.
pub fn escaped(value: &Value) -> Result<String, Error> {
    let text = to_str(value)?;
    Ok(if value.is_safe() { text.into_owned() } else { escape_text(&text) })
}

pub fn escape(value: &Value) -> Result<Value, Error> {
    escaped(value).map(Value::from_safe_string)
}

pub fn safe(value: &Value) -> Result<Value, Error> {
    Ok(Value::from_safe_string(to_str(value)?.into_owned()))
}

/// Returns Python's `+` of two strings. If either is markup, so is the result.
pub fn add(left: &Value, right: &Value) -> Result<Value, Error> {
    if left.is_safe() || right.is_safe() {
        Ok(Value::from_safe_string(escaped(left)? + escaped(right)?.as_str()))
    } else {
        concatenate(left, right)
    }
}

/// Returns Jinja2's `~`, which escapes nothing and gives a plain string.
pub fn concatenate(left: &Value, right: &Value) -> Result<Value, Error> {
    let first = to_str(left)?;
    let second = to_str(right)?;
    Ok(Value::from([&*first, &*second].concat()))
}

/// Returns `text` as markup if `original` is markup, and otherwise as a plain string.
pub fn like(original: &Value, text: &str) -> Value {
    if original.is_safe() { Value::from_safe_string(text.to_owned()) } else { Value::from(text) }
}

/// Escapes the arguments that a method of markup would insert into its result.
pub fn method_arguments(method: &str, arguments: &[Value]) -> Result<Vec<Value>, Error> {
    let mut arguments = arguments.to_vec();
    match (method, arguments.as_mut_slice()) {
        ("replace" | "center" | "ljust" | "rjust", [_, inserted, ..]) => *inserted = escape(inserted)?,
        ("join", [parts]) => {
            let escaped_parts: Result<Vec<Value>, Error> = items(parts)?.map(|part| escape(&part)).collect();
            *parts = Value::from(escaped_parts?);
        }
        _ => {}
    }
    Ok(arguments)
}

/// Turns the strings that a method of markup returned into markup.
pub fn method_result(result: Value) -> Result<Value, Error> {
    match result.kind() {
        ValueKind::String => safe(&result),
        ValueKind::Seq => {
            let parts = result.try_iter()?.map(method_result).collect::<Result<Vec<Value>, Error>>()?;
            Ok(if result.is_tuple() { Value::from(Tuple::new(parts)) } else { Value::from(parts) })
        }
        _ => Ok(result),
    }
}
