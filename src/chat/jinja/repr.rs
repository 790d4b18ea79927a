//! Values as Python's `str` and `repr` print them.

use std::borrow::Cow;

use minijinja::value::ValueKind;
use minijinja::{Error, Value};

use super::arguments::invalid;
use super::collections::{Range, View};

pub fn to_str(value: &Value) -> Result<Cow<'_, str>, Error> {
    match value.as_str() {
        Some(text) => Ok(Cow::Borrowed(text)),
        None if value.is_undefined() => Ok(Cow::Borrowed("")),
        None => repr(value).map(Cow::Owned),
    }
}

/// Fails for a generator or a function. Python prints their address, which nothing can reproduce.
pub fn repr(value: &Value) -> Result<String, Error> {
    let text = value.as_str().unwrap_or_default();
    Ok(match value.kind() {
        ValueKind::Undefined => "Undefined".to_owned(),
        ValueKind::String if value.is_safe() => format!("Markup({})", quoted(text)),
        ValueKind::String => quoted(text),
        ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone()).unwrap_or_default()),
        ValueKind::Seq if value.is_tuple() => {
            format!("({}{})", listed(value)?, if value.len() == Some(1) { "," } else { "" })
        }
        ValueKind::Seq | ValueKind::Iterable => format!("[{}]", listed(value)?),
        ValueKind::Map => {
            let mut entries = Vec::new();
            for key in value.try_iter()? {
                entries.push(format!("{}: {}", repr(&key)?, repr(&value.get_item(&key)?)?));
            }
            format!("{{{}}}", entries.join(", "))
        }
        ValueKind::Plain if value.downcast_object_ref::<Range>().is_none() => {
            let view = value.downcast_object_ref::<View>();
            let view = view.ok_or_else(|| invalid("a generator or a function can't be printed"))?;
            format!("dict_{}([{}])", view.method, listed(value)?)
        }
        _ => value.to_string(),
    })
}

/// Returns Python's `ascii`, which is `repr` with all other characters escaped.
pub fn ascii(value: &Value) -> Result<String, Error> {
    let mut out = String::new();
    for letter in repr(value)?.chars() {
        if letter.is_ascii() {
            out.push(letter);
        } else {
            out.push_str(&escape_sequence(letter));
        }
    }
    Ok(out)
}

fn listed(value: &Value) -> Result<String, Error> {
    let texts = value.try_iter()?.map(|item| repr(&item)).collect::<Result<Vec<String>, Error>>()?;
    Ok(texts.join(", "))
}

/// Rust switches to an exponent at the same point as Python, but Python signs the exponent and gives it two digits.
pub fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for letter in text.chars() {
        match letter {
            '\n' | '\r' | '\t' | '\\' => out.extend(letter.escape_default()),
            _ if letter == quote => out.extend(['\\', quote]),
            _ if is_printable(letter) => out.push(letter),
            _ => out.push_str(&escape_sequence(letter)),
        }
    }
    out + quote.encode_utf8(&mut [0; 4])
}

fn escape_sequence(letter: char) -> String {
    match u32::from(letter) {
        code @ ..0x100 => format!("\\x{code:02x}"),
        code @ ..0x1_0000 => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    }
}

/// Returns Python's `str.isprintable`. Rust's `escape_debug` uses the same table, but also escapes a combining mark at
/// the start of a string, so the character is tested after an `a`.
pub fn is_printable(letter: char) -> bool {
    matches!(letter, ' '..='~') || String::from_iter(['a', letter]).escape_debug().count() == 2
}
