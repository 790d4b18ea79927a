//! The `tojson` filter of chat templates, which prints as Python's `json.dumps` does.

use std::fmt::Write;

use minijinja::value::{Serde, ValueKind};
use minijinja::{Error, Value};

use super::arguments::{Arguments, bind, flag, indentation, invalid};
use super::repr::repr;

struct Style {
    indent: Option<String>,
    between_items: String,
    after_key: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

pub fn tojson(value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(&arguments.into_values(), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indentation(&indent)?;
    let separators: Vec<_> = separators.unwrap_or_default().try_iter()?.map(|text| text.to_string()).collect();
    let [between_items, after_key] =
        separators.try_into().unwrap_or_else(|_| [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned));
    let style =
        Style { indent, between_items, after_key, ensure_ascii: flag(&ensure_ascii), sort_keys: flag(&sort_keys) };
    let mut out = String::new();
    style.value(value, 0, &mut out)?;
    Ok(out)
}

/// Returns `value` as Python's `json.dumps(value, ensure_ascii=False)` prints it.
pub fn python_style_json(value: &serde_json::Value) -> String {
    tojson(&Serde(value).into(), minijinja::value::Rest(Vec::new())).expect("JSON has only values that JSON can hold")
}

impl Style {
    fn value(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => {
                return self.container(['[', ']'], value.try_iter()?.map(|item| (None, item)).collect(), depth, out);
            }
            ValueKind::Map => {
                let field = |key: Value| Ok((value.get_item(&key)?, key)).map(|(item, key)| (Some(key), item));
                let mut fields = value.try_iter()?.map(field).collect::<Result<Vec<_>, Error>>()?;
                if self.sort_keys {
                    fields.sort_by(|a, b| a.0.cmp(&b.0));
                }
                return self.container(['{', '}'], fields, depth, out);
            }
            ValueKind::String => self.string(value.as_str().unwrap_or_default(), out),
            _ => out.push_str(&scalar(value)?),
        }
        Ok(())
    }

    fn container(
        &self,
        brackets: [char; 2],
        items: Vec<(Option<Value>, Value)>,
        depth: usize,
        out: &mut String,
    ) -> Result<(), Error> {
        let new_line =
            |depth: usize| self.indent.as_ref().map_or(String::new(), |unit| format!("\n{}", unit.repeat(depth)));
        out.push(brackets[0]);
        for (index, (key, item)) in items.iter().enumerate() {
            if index > 0 {
                out.push_str(&self.between_items);
            }
            out.push_str(&new_line(depth + 1));
            if let Some(key) = key {
                self.string(&key.as_str().map_or_else(|| scalar(key), |text| Ok(text.to_owned()))?, out);
                out.push_str(&self.after_key);
            }
            self.value(item, depth + 1, out)?;
        }
        if !items.is_empty() {
            out.push_str(&new_line(depth));
        }
        out.push(brackets[1]);
        Ok(())
    }

    fn string(&self, text: &str, out: &mut String) {
        for letter in serde_json::Value::from(text).to_string().chars() {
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

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".to_owned()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number => repr(value),
        kind => Err(invalid(format!("a value that is {kind} can't be written as JSON"))),
    }
}
