//! Python's methods, where minijinja-contrib lacks them or gives other results.

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::arguments::{bind, checked_width, flag, invalid, optional_integer, optional_text, split_named, text, width};
use super::collections::{View, items};
use super::{format, globals, markup, repr, strings};

pub fn call(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    if !value.is_safe() {
        return dispatch(state, value, method, arguments);
    }
    let arguments = markup::method_arguments(method, arguments)?;
    markup::method_result(dispatch(state, value, method, &arguments)?)
}

fn dispatch(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    if let Some(string) = value.as_str() {
        state.consume_fuel(string.len() as u64 / 64)?;
        if let Some(result) = of_string(string, method, arguments)? {
            return Ok(result);
        }
    }
    match (value.kind(), method, arguments) {
        (ValueKind::String, "format", _) => {
            let (positional, named) = split_named(arguments);
            format::braces(state, value, positional, named)
        }
        (ValueKind::String, "format_map", [named]) if !named.is_kwargs() => {
            format::braces(state, value, &[], Some(named))
        }
        (ValueKind::Map, "keys" | "values" | "items", []) => {
            let values: Vec<Value> =
                pycompat::unknown_method_callback(state, value, method, &[])?.try_iter()?.collect();
            state.consume_fuel(values.len() as u64 / 2)?;
            Ok(Value::from_object(View { method: method.to_owned(), values }))
        }
        (ValueKind::Map, "fromkeys", _) => globals::fromkeys(state, arguments),
        // Templates can't mutate a value, so the value itself serves as its copy.
        (ValueKind::Map | ValueKind::Seq, "copy", []) => Ok(value.clone()),
        (ValueKind::Map, "get", [key, default]) if default.is_undefined() => value.get_item(key),
        (ValueKind::Seq, "index", [wanted]) => value
            .try_iter()?
            .position(|item| item == *wanted)
            .map(Value::from)
            .ok_or_else(|| invalid("not in the list")),
        _ => pycompat::unknown_method_callback(state, value, method, arguments),
    }
}

fn of_string(string: &str, method: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    let only = |name| bind(arguments, [name]).map(|[argument]| argument);
    let is_all = |test: fn(char) -> bool| Value::from(!string.is_empty() && string.chars().all(test));
    Ok(Some(match method {
        "strip" => string.trim_matches(strings::stripped(optional_text(&only("chars")?)?)).into(),
        "lstrip" => string.trim_start_matches(strings::stripped(optional_text(&only("chars")?)?)).into(),
        "rstrip" => string.trim_end_matches(strings::stripped(optional_text(&only("chars")?)?)).into(),
        "removeprefix" => string.strip_prefix(text(&only("prefix")?)?).unwrap_or(string).into(),
        "removesuffix" => string.strip_suffix(text(&only("suffix")?)?).unwrap_or(string).into(),
        "split" | "rsplit" => split(string, method == "split", arguments)?,
        "splitlines" => strings::lines(string, flag(&only("keepends")?)).into_iter().collect(),
        "partition" | "rpartition" => partition(string, method == "partition", text(&only("sep")?)?),
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => {
            search(string, method, arguments)?
        }
        "join" => {
            let parts: Vec<_> = items(&only("iterable")?.unwrap_or_default())?.map(Some).collect();
            parts.iter().map(text).collect::<Result<Vec<_>, _>>()?.join(string).into()
        }
        "title" => strings::title(string).into(),
        "swapcase" => strings::swapcase(string).into(),
        "casefold" => strings::casefold(string).into(),
        "center" | "ljust" | "rjust" => justify(string, method, arguments)?.into(),
        "zfill" => zfill(string, width(&only("width")?)?).into(),
        "expandtabs" => expand_tabs(string, optional_integer(&only("tabsize")?)?.unwrap_or(8))?.into(),
        "istitle" => strings::is_title(string).into(),
        "isdecimal" => strings::is_decimal(string).into(),
        "isidentifier" => strings::is_identifier(string).into(),
        "isprintable" => string.chars().all(repr::is_printable).into(),
        "isspace" => is_all(strings::is_space),
        // Fractions and Roman numerals are numeric characters, but Python doesn't count them as digits.
        "isdigit" => is_all(|letter| letter.is_numeric() && !matches!(letter, '¼'..='¾' | '⅐'..='↉')),
        _ => return Ok(None),
    }))
}

fn justify(string: &str, method: &str, arguments: &[Value]) -> Result<String, Error> {
    let [columns, fill] = bind(arguments, ["width", "fillchar"])?;
    let columns = width(&columns)?;
    let fill = if fill.is_some() { text(&fill)? } else { " " };
    let letter = fill.parse::<char>().map_err(|_| invalid("the fill must be exactly one character"))?;
    let missing = columns.saturating_sub(string.chars().count());
    Ok(match method {
        "ljust" => format!("{string}{}", fill.repeat(missing)),
        "rjust" => format!("{}{string}", fill.repeat(missing)),
        _ => strings::center(string, columns, letter),
    })
}

fn zfill(string: &str, columns: usize) -> String {
    let (sign, digits) = string.split_at(usize::from(string.starts_with(['+', '-'])));
    let zeros = "0".repeat(columns.saturating_sub(string.chars().count()));
    format!("{sign}{zeros}{digits}")
}

fn expand_tabs(string: &str, size: i64) -> Result<String, Error> {
    let size = checked_width(size.max(0) as usize)?;
    let mut out = String::new();
    let mut column = 0;
    let mut all_spaces = 0;
    for letter in string.chars() {
        if letter != '\t' {
            out.push(letter);
            column = if matches!(letter, '\n' | '\r') { 0 } else { column + 1 };
        } else if size > 0 {
            let spaces = size - column % size;
            all_spaces = checked_width(all_spaces + spaces)?;
            out.push_str(&" ".repeat(spaces));
            column += spaces;
        }
    }
    Ok(out)
}

fn split(string: &str, from_left: bool, arguments: &[Value]) -> Result<Value, Error> {
    let [separator, most] = bind(arguments, ["sep", "maxsplit"])?;
    let max_parts =
        optional_integer(&most)?.and_then(|most| usize::try_from(most).ok()).map_or(usize::MAX, |most| most + 1);
    let mut parts = match optional_text(&separator)? {
        None => strings::words(string, max_parts, from_left),
        Some("") => return Err(invalid("empty separator")),
        Some(separator) if from_left => string.splitn(max_parts, separator).collect(),
        Some(separator) => string.rsplitn(max_parts, separator).collect(),
    };
    if !from_left {
        parts.reverse();
    }
    Ok(parts.into_iter().collect())
}

fn partition(string: &str, from_left: bool, separator: &str) -> Value {
    let found = if from_left { string.split_once(separator) } else { string.rsplit_once(separator) };
    let parts = match found {
        Some((before, after)) => [before, separator, after],
        None if from_left => [string, "", ""],
        None => ["", "", string],
    };
    Tuple::from(parts.map(Value::from)).into()
}

/// Runs one of the methods that look for a text between two positions.
fn search(string: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let [wanted, start, end] = bind(arguments, ["sub", "start", "end"])?;
    let span = strings::span(string, optional_integer(&start)?, optional_integer(&end)?);
    let offset = span.as_ref().map_or(0, |span| span.start);
    let part = span.map(|span| &string[span]);
    if method.ends_with("with") {
        let choices = match &wanted {
            Some(tuple) if tuple.kind() == ValueKind::Seq => tuple.try_iter()?.map(Some).collect(),
            _ => vec![wanted],
        };
        let fits = |end: &&str| {
            part.is_some_and(|part| if method == "startswith" { part.starts_with(end) } else { part.ends_with(end) })
        };
        return Ok(choices.iter().map(text).collect::<Result<Vec<_>, _>>()?.iter().any(fits).into());
    }
    let wanted = text(&wanted)?;
    if method == "count" {
        return Ok(part.map_or(0, |part| part.matches(wanted).count()).into());
    }
    match part.and_then(|part| if method.starts_with('r') { part.rfind(wanted) } else { part.find(wanted) }) {
        Some(found) => Ok(string[..offset + found].chars().count().into()),
        None if method.ends_with("index") => Err(invalid("substring not found")),
        None => Ok((-1).into()),
    }
}
