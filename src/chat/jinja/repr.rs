//! Values as Python's `str` and `repr` print them.

use std::borrow::Cow;

use minijinja::Value;
use minijinja::value::ValueKind;

pub fn to_str(value: &Value) -> Cow<'_, str> {
    match value.as_str() {
        Some(text) => text.into(),
        None if value.is_undefined() => "".into(),
        None => repr(value).into(),
    }
}

pub fn repr(value: &Value) -> String {
    let list = |print: &dyn Fn(Value) -> String| {
        value.try_iter().into_iter().flatten().map(print).collect::<Vec<_>>().join(", ")
    };
    match value.kind() {
        ValueKind::Undefined => "Undefined".to_owned(),
        ValueKind::String => quoted(value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone()).unwrap_or_default()),
        ValueKind::Seq if value.is_tuple() => {
            format!("({}{})", list(&|item| repr(&item)), if value.len() == Some(1) { "," } else { "" })
        }
        ValueKind::Seq | ValueKind::Iterable => format!("[{}]", list(&|item| repr(&item))),
        ValueKind::Map => {
            format!(
                "{{{}}}",
                list(&|key| format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default())))
            )
        }
        _ => value.to_string(),
    }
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
        match (letter, u32::from(letter)) {
            ('\n' | '\r' | '\t' | '\\', _) => out.extend(letter.escape_default()),
            _ if letter == quote => out.extend(['\\', quote]),
            (' '..='~', _) => out.push(letter),
            _ if is_printable(letter) => out.push(letter),
            (_, code @ ..0x100) => out += &format!("\\x{code:02x}"),
            (_, code @ ..0x1_0000) => out += &format!("\\u{code:04x}"),
            (_, code) => out += &format!("\\U{code:08x}"),
        }
    }
    out + quote.encode_utf8(&mut [0; 4])
}

/// Returns Python's `str.isprintable`. Rust's `escape_debug` uses the same table, but also escapes a combining mark at
/// the start of a string, so the character is tested after an `a`.
fn is_printable(letter: char) -> bool {
    String::from_iter(['a', letter]).escape_debug().count() == 2
}
