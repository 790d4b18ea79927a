//! Jinja2's filters over a collection. They wrap minijinja's, which accept `None` and return lists.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, State, Value, filters};

use super::arguments::{Arguments, invalid, split_named};
use super::collections::{Generator, is_generator, is_iterable, to_list};

pub fn add_all(environment: &mut Environment<'static>) {
    // In Jinja2, these filters treat any falsy value as an empty list.
    let lenient = [
        ("map", Value::from_function(filters::map)),
        ("select", Value::from_function(filters::select)),
        ("reject", Value::from_function(filters::reject)),
        ("selectattr", Value::from_function(filters::selectattr)),
        ("rejectattr", Value::from_function(filters::rejectattr)),
    ];
    for (name, filter) in lenient {
        environment.add_filter(name, move |state: &mut State, value: &Value, arguments: Arguments| {
            let value = if value.is_true() { value.clone() } else { Value::from(Vec::<Value>::new()) };
            generate(state, &filter, &value, &arguments.into_values())
        });
    }

    let strict = [
        ("items", Value::from_function(filters::items)),
        ("unique", Value::from_function(filters::unique)),
        ("batch", Value::from_function(filters::batch)),
        ("slice", Value::from_function(filters::slice)),
    ];
    for (name, filter) in strict {
        environment.add_filter(name, move |state: &mut State, value: &Value, arguments: Arguments| {
            generate(state, &filter, value, &arguments.into_values())
        });
    }

    let consumers = [
        ("sort", Value::from_function(filters::sort)),
        ("min", Value::from_function(filters::min)),
        ("max", Value::from_function(filters::max)),
        ("sum", Value::from_function(filters::sum)),
    ];
    for (name, filter) in consumers {
        environment.add_filter(name, move |state: &mut State, value: &Value, arguments: Arguments| {
            apply(state, &filter, value, &arguments.into_values())
        });
    }

    environment.add_filter("list", list);
    environment.add_filter("reverse", reverse);
    environment.add_filter("last", last);
}

fn apply(state: &mut State, filter: &Value, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    if value.is_none() {
        return Err(invalid("none is not iterable"));
    }
    let (positional, named) = split_named(arguments);
    let mut all = vec![value.clone()];
    all.extend_from_slice(positional);
    if let Some(named) = named {
        all.push(with_attribute_as_text(named)?);
    }
    filter.call(state, &all)
}

/// minijinja takes an index as `attribute` only in the form of a string.
fn with_attribute_as_text(named: &Value) -> Result<Value, Error> {
    let mut pairs: Vec<(String, Value)> = Vec::new();
    for name in named.try_iter()? {
        let value = named.get_item(&name)?;
        let is_index = name.as_str() == Some("attribute") && value.is_integer() && value.as_usize().is_some();
        pairs.push((name.to_string(), if is_index { Value::from(value.to_string()) } else { value }));
    }
    Ok(Value::from(pairs.into_iter().collect::<Kwargs>()))
}

fn generate(state: &mut State, filter: &Value, value: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let result = apply(state, filter, value, arguments)?;
    Ok(Generator::over(to_list(state, &result)?))
}

fn list(state: &State, value: &Value) -> Result<Value, Error> {
    Ok(Value::from(to_list(state, value)?))
}

fn reverse(state: &State, value: &Value) -> Result<Value, Error> {
    if value.kind() == ValueKind::String {
        return filters::reverse(value);
    }
    let mut values = to_list(state, value)?;
    state.consume_fuel(values.len() as u64 / 2)?;
    values.reverse();
    // Python can't run through a generator backwards, so Jinja2 makes a list of it.
    Ok(if is_generator(value) { Value::from(values) } else { Generator::over(values) })
}

fn last(state: &State, value: &Value) -> Result<Value, Error> {
    if is_generator(value) || !is_iterable(value) {
        return Err(invalid("cannot get last item from value"));
    }
    if matches!(value.kind(), ValueKind::String | ValueKind::Seq) {
        return filters::last(value.clone());
    }
    let mut values = to_list(state, value)?;
    state.consume_fuel(values.len() as u64 / 2)?;
    Ok(values.pop().unwrap_or_default())
}
