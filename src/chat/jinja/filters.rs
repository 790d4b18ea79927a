//! Jinja2's filters, where minijinja's give other results.

use minijinja::value::{Kwargs, Tuple};
use minijinja::{Environment, Error, State, Value, filters};

use super::arguments::{
    Arguments, bind, flag, indentation, invalid, optional_integer, optional_text, split_named, text, width,
};
use super::collections::items;
use super::format::percent;
use super::json::tojson;
use super::repr::to_str;
use super::{markup, strings};

pub fn add_all(environment: &mut Environment<'static>) {
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", string);
    environment.add_filter("trim", trim);
    environment.add_filter("indent", indent);
    environment.add_filter("center", center);
    environment.add_filter("truncate", truncate);
    environment.add_filter("wordcount", wordcount);
    environment.add_filter("format", format);
    environment.add_filter("join", join);
    environment.add_filter("dictsort", dictsort);
    for name in ["default", "d"] {
        environment.add_filter(name, default);
    }
    for name in ["escape", "e"] {
        environment.add_filter(name, markup::escape);
    }
    environment.add_filter("safe", markup::safe);
    add_number(environment, "int", Value::from_function(filters::int), 0.into());
    add_number(environment, "float", Value::from_function(filters::float), 0.0.into());
}

/// Adds a filter that converts to a number. It ignores surrounding white space, and returns its default for a value
/// that it can't convert.
fn add_number(environment: &mut Environment<'static>, name: &'static str, convert: Value, zero: Value) {
    environment.add_filter(name, move |state: &mut State, value: &Value, arguments: Arguments| {
        let [default, base] = bind(&arguments.into_values(), ["default", "base"])?;
        if value.is_undefined() {
            return Err(invalid("an undefined value is no number"));
        }
        let value = value.as_str().map_or(value.clone(), |text| text.trim_matches(strings::is_space).into());
        let default = default.unwrap_or(zero.clone());
        let arguments: Vec<_> = [value, default.clone()].into_iter().chain(base).collect();
        Ok(convert.call(state, &arguments).unwrap_or(default))
    });
}

fn string(value: &Value) -> Result<Value, Error> {
    Ok(markup::like(value, &to_str(value)?))
}

fn trim(value: &Value, arguments: Arguments) -> Result<Value, Error> {
    let [letters] = bind(&arguments.into_values(), ["chars"])?;
    let text = to_str(value)?;
    Ok(markup::like(value, text.trim_matches(strings::stripped(optional_text(&letters)?))))
}

fn indent(state: &State, value: &Value, arguments: Arguments) -> Result<Value, Error> {
    let text = value.as_str().ok_or_else(|| invalid("only a string can be indented"))?;
    let [width, first, blank] = bind(&arguments.into_values(), ["width", "first", "blank"])?;
    let unit = indentation(&width)?.unwrap_or(" ".repeat(4));
    let text = format!("{text}\n");
    let lines = strings::lines(&text, false);
    state.consume_fuel((lines.len() * unit.len()) as u64 / 64)?;
    let indented = lines.iter().enumerate().map(|(index, line)| {
        let is_indented = if index == 0 { flag(&first) } else { flag(&blank) || !line.is_empty() };
        [if is_indented { &unit } else { "" }, line].concat()
    });
    Ok(markup::like(value, &indented.collect::<Vec<_>>().join("\n")))
}

fn center(value: &Value, arguments: Arguments) -> Result<Value, Error> {
    let [given] = bind(&arguments.into_values(), ["width"])?;
    let columns = if given.is_some() { width(&given)? } else { 80 };
    Ok(markup::like(value, &strings::center(&to_str(value)?, columns, ' ')))
}

fn truncate(value: &Value, arguments: Arguments) -> Result<Value, Error> {
    let [length, cuts_words, end, leeway] = bind(&arguments.into_values(), ["length", "killwords", "end", "leeway"])?;
    let length = optional_integer(&length)?.unwrap_or(255);
    let leeway = optional_integer(&leeway)?.unwrap_or(5);
    let ending = if end.is_some() { text(&end)? } else { "..." };
    let ending_length = ending.chars().count() as i64;
    if length < ending_length || leeway < 0 {
        return Err(invalid("truncate needs room for its ending, and a leeway that isn't negative"));
    }
    if filters::length(value)? as i64 <= length.saturating_add(leeway) {
        return Ok(value.clone());
    }

    let whole = value.as_str().ok_or_else(|| invalid("only a string can be truncated"))?;
    let mut kept: String = whole.chars().take((length - ending_length) as usize).collect();
    if !flag(&cuts_words) {
        let end_of_words = kept.rfind(' ').unwrap_or(kept.len());
        kept.truncate(end_of_words);
    }
    let ending = end.clone().unwrap_or(Value::from(ending));
    markup::add(&markup::like(value, &kept), &ending)
}

fn wordcount(value: &Value) -> Result<usize, Error> {
    Ok(strings::count_words(&to_str(value)?))
}

fn format(state: &State, pattern: &Value, arguments: Arguments) -> Result<Value, Error> {
    let arguments = arguments.into_values();
    let operand = match split_named(&arguments) {
        ([], Some(named)) => named.clone(),
        (_, Some(named)) if named.is_true() => {
            return Err(invalid("format takes positional or named arguments, not both"));
        }
        (positional, _) => Value::from(Tuple::new(positional.to_vec())),
    };
    percent(state, &string(pattern)?, &operand)
}

fn join(state: &mut State, value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [separator, attribute] = bind(&arguments.into_values(), ["d", "attribute"])?;
    let value = match attribute {
        Some(name) => state.apply_filter("map", &[value.clone(), Kwargs::from_iter([("attribute", name)]).into()])?,
        None => value.clone(),
    };
    let separator = separator.unwrap_or_default();
    let separator = to_str(&separator)?;
    let mut texts = Vec::new();
    for item in items(&value)? {
        texts.push(to_str(&item)?.into_owned());
    }
    state.consume_fuel((texts.len() * (1 + separator.len() / 64)) as u64)?;
    Ok(texts.join(&*separator))
}

fn dictsort(value: &Value, arguments: Arguments) -> Result<Value, Error> {
    const NAMES: [&str; 3] = ["case_sensitive", "by", "reverse"];
    let given = NAMES.into_iter().zip(bind(&arguments.into_values(), NAMES)?);
    filters::dictsort(value, given.filter_map(|(name, argument)| Some((name, argument?))).collect())
}

fn default(value: &Value, arguments: Arguments) -> Result<Value, Error> {
    let [default, if_false] = bind(&arguments.into_values(), ["default_value", "boolean"])?;
    let is_missing = value.is_undefined() || (flag(&if_false) && !value.is_true());
    Ok(if is_missing { default.unwrap_or("".into()) } else { value.clone() })
}
