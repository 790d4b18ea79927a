//! Jinja2's filters, where minijinja's give other results.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, State, Value, filters};

use super::arguments::{Arguments, bind, flag, indentation, invalid, optional_text};
use super::json::tojson;
use super::repr::to_str;
use super::strings;

pub fn add_all(environment: &mut Environment<'static>) {
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", |value: &Value| to_str(value).into_owned());
    environment.add_filter("trim", trim);
    environment.add_filter("indent", indent);
    environment.add_filter("join", join);
    environment.add_filter("dictsort", dictsort);
    for name in ["default", "d"] {
        environment.add_filter(name, default);
    }
    for name in ["escape", "e"] {
        environment.add_filter(name, escape);
    }
    environment.add_filter("list", |value: &Value| Ok::<Value, Error>(items(value)?.collect()));
    add_number(environment, "int", Value::from_function(filters::int), 0.into());
    add_number(environment, "float", Value::from_function(filters::float), 0.0.into());

    let format = Value::from_function(filters::format);
    environment.add_filter("format", move |state: &mut State, pattern: &Value, arguments: Arguments| {
        let has_numeric_field = to_str(pattern).replace("%s", "").contains('%');
        let arguments = printable_arguments(&arguments.into_values(), has_numeric_field);
        format.call(state, &[vec![pattern.clone()], arguments].concat())
    });

    // In Jinja2, these filters treat any falsy value as an empty list.
    let generators = [
        ("map", Value::from_function(filters::map)),
        ("select", Value::from_function(filters::select)),
        ("reject", Value::from_function(filters::reject)),
        ("selectattr", Value::from_function(filters::selectattr)),
        ("rejectattr", Value::from_function(filters::rejectattr)),
    ];
    for (name, filter) in generators {
        environment.add_filter(name, move |state: &mut State, value: &Value, arguments: Arguments| {
            let value = if value.is_true() { value.clone() } else { Vec::<Value>::new().into() };
            filter.call(state, &[vec![value], arguments.into_values()].concat())
        });
    }
}

/// Converts the lists and floats among a format's arguments to the text that Python would print. With `keeps_floats`,
/// floats stay numbers, because the format may have a numeric field for them.
pub fn printable_arguments(arguments: &[Value], keeps_floats: bool) -> Vec<Value> {
    let printable = |value: &Value| match value.kind() {
        ValueKind::Number if !keeps_floats && !value.is_integer() => to_str(value).into(),
        ValueKind::Seq => to_str(value).into(),
        _ => value.clone(),
    };
    arguments.iter().map(printable).collect()
}

fn items(value: &Value) -> Result<impl Iterator<Item = Value>, Error> {
    if value.is_none() { Err(invalid("none is not iterable")) } else { value.try_iter() }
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

fn trim(value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [letters] = bind(&arguments.into_values(), ["chars"])?;
    Ok(to_str(value).trim_matches(strings::stripped(optional_text(&letters)?)).to_owned())
}

fn indent(state: &State, text: &str, arguments: Arguments) -> Result<String, Error> {
    let [width, first, blank] = bind(&arguments.into_values(), ["width", "first", "blank"])?;
    let unit = indentation(&width)?.unwrap_or(" ".repeat(4));
    let text = format!("{text}\n");
    let lines = strings::lines(&text, false);
    state.consume_fuel((lines.len() * unit.len()) as u64 / 64)?;
    let indented = lines.iter().enumerate().map(|(index, line)| {
        let is_indented = if index == 0 { flag(&first) } else { flag(&blank) || !line.is_empty() };
        [if is_indented { &unit } else { "" }, line].concat()
    });
    Ok(indented.collect::<Vec<_>>().join("\n"))
}

fn join(state: &mut State, value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [separator, attribute] = bind(&arguments.into_values(), ["d", "attribute"])?;
    let value = match attribute {
        Some(name) => state.apply_filter("map", &[value.clone(), Kwargs::from_iter([("attribute", name)]).into()])?,
        None => value.clone(),
    };
    let separator = separator.unwrap_or_default();
    let texts = items(&value)?.map(|item| to_str(&item).into_owned());
    let separator = to_str(&separator);
    let texts = texts.collect::<Vec<_>>();
    state.consume_fuel((texts.len() * (1 + separator.len() / 64)) as u64)?;
    Ok(texts.join(&separator))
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

fn escape(value: &Value) -> Value {
    const ENTITIES: [(char, &str); 5] = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    let escape = |text: String, &(letter, entity): &(char, &str)| text.replace(letter, entity);
    if value.is_safe() {
        value.clone()
    } else {
        Value::from_safe_string(ENTITIES.iter().fold(to_str(value).into(), escape))
    }
}
