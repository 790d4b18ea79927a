//! The `tojson` filter of chat templates, which prints as Python's `json.dumps` does.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

struct Style {
    indent: Option<String>,
    between_items: String,
    after_key: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

pub fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| " ".repeat(width.min(64)));
    let (between_items, after_key) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([items, key]) => (items.clone(), key.clone()),
        _ => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let style =
        Style { indent, between_items, after_key, ensure_ascii: flag("ensure_ascii")?, sort_keys: flag("sort_keys")? };
    options.assert_all_used()?;
    let json =
        serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    let mut out = String::new();
    style.value(&json, 0, &mut out);
    Ok(out)
}

/// Returns `value` as Python's `json.dumps(value, ensure_ascii=False)` prints it.
pub fn python_style_json(value: &Value) -> String {
    let (between_items, after_key, mut out) = (", ".to_owned(), ": ".to_owned(), String::new());
    Style { indent: None, between_items, after_key, ensure_ascii: false, sort_keys: false }.value(value, 0, &mut out);
    out
}

impl Style {
    fn value(&self, value: &Value, depth: usize, out: &mut String) {
        match value {
            Value::Array(items) => {
                self.container(['[', ']'], items.iter().map(|item| (None, item)).collect(), depth, out)
            }
            Value::Object(fields) => {
                let mut fields: Vec<_> = fields.iter().map(|(key, item)| (Some(key.as_str()), item)).collect();
                if self.sort_keys {
                    fields.sort_by_key(|(key, _)| *key);
                }
                self.container(['{', '}'], fields, depth, out);
            }
            Value::String(text) => self.string(text, out),
            Value::Number(number) if number.is_f64() => out.push_str(&float(number.as_f64().unwrap_or_default())),
            _ => out.push_str(&value.to_string()),
        }
    }

    fn container(&self, brackets: [char; 2], items: Vec<(Option<&str>, &Value)>, depth: usize, out: &mut String) {
        let new_line =
            |depth: usize| self.indent.as_ref().map_or(String::new(), |unit| format!("\n{}", unit.repeat(depth)));
        out.push(brackets[0]);
        for (index, (key, item)) in items.iter().enumerate() {
            if index > 0 {
                out.push_str(&self.between_items);
            }
            out.push_str(&new_line(depth + 1));
            if let Some(key) = key {
                self.string(key, out);
                out.push_str(&self.after_key);
            }
            self.value(item, depth + 1, out);
        }
        if !items.is_empty() {
            out.push_str(&new_line(depth));
        }
        out.push(brackets[1]);
    }

    fn string(&self, text: &str, out: &mut String) {
        for letter in Value::from(text).to_string().chars() {
            if letter <= '~' || !self.ensure_ascii {
                out.push(letter);
                continue;
            }
            for unit in letter.encode_utf16(&mut [0; 2]) {
                write!(out, "\\u{unit:04x}").expect("a string takes any write");
            }
        }
    }
}

/// Formats a float as Python does. Rust switches to an exponent at the same point, but Python signs the exponent and
/// gives it two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
