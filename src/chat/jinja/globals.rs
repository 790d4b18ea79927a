//! Jinja2's global functions.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use minijinja::value::{Object, ObjectRepr, Rest, Tuple, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value, functions};

use super::arguments::{Arguments, bind, integer, invalid};
use super::collections::{Range, items, to_list};
use super::operators::is_hashable;

pub fn add_all(environment: &mut Environment<'static>) {
    environment.add_global("dict", Value::from_object(DictClass));
    environment.add_function("namespace", namespace);
    environment.add_function("range", range);
    environment.add_function("cycler", cycler);
    environment.add_function("joiner", joiner);
}

#[derive(Debug)]
struct DictClass;

impl Object for DictClass {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn call(self: &Arc<Self>, _state: &mut State<'_, '_>, arguments: &[Value]) -> Result<Value, Error> {
        dict(arguments)
    }

    fn call_method(
        self: &Arc<Self>,
        state: &mut State<'_, '_>,
        method: &str,
        arguments: &[Value],
    ) -> Result<Value, Error> {
        if method == "fromkeys" { fromkeys(state, arguments) } else { Err(ErrorKind::UnknownMethod.into()) }
    }
}

fn dict(arguments: &[Value]) -> Result<Value, Error> {
    let mut pairs = Vec::new();
    for source in arguments {
        for item in items(source)? {
            pairs.push(match source.kind() {
                ValueKind::Map => (item.clone(), source.get_item(&item)?),
                _ if item.len() == Some(2) => (item.get_item_by_index(0)?, item.get_item_by_index(1)?),
                _ => return Err(invalid("dict takes a mapping or pairs")),
            });
        }
    }
    Ok(Value::from_pairs(pairs))
}

pub fn fromkeys(state: &State, arguments: &[Value]) -> Result<Value, Error> {
    let [keys, value] = bind(arguments, ["iterable", "value"])?;
    let keys = keys.ok_or_else(|| invalid("fromkeys needs the keys"))?;
    let keys = to_list(state, &keys)?;
    if !keys.iter().all(is_hashable) {
        return Err(invalid("a list or a dict can't be a key"));
    }
    let value = value.unwrap_or(Value::from(()));
    Ok(Value::from_pairs(keys.into_iter().map(|key| (key, value.clone()))))
}

fn namespace(arguments: Arguments) -> Result<Value, Error> {
    functions::namespace(Some(dict(&arguments.into_values())?.into()))
}

fn range(arguments: Rest<Value>) -> Result<Value, Error> {
    // Jinja2's sandbox has the same limit.
    const MAX_LENGTH: usize = 100_000;
    let numbers = arguments.0.iter().map(integer).collect::<Result<Vec<i64>, Error>>()?;
    let range = match numbers[..] {
        [stop] => Range::new(0, stop, 1)?,
        [start, stop] => Range::new(start, stop, 1)?,
        [start, stop, step] => Range::new(start, stop, step)?,
        _ => return Err(invalid("range takes one to three integers")),
    };
    if range.length() > MAX_LENGTH {
        return Err(invalid("range has too many elements"));
    }
    Ok(Value::from_object(range))
}

fn cycler(arguments: Rest<Value>) -> Result<Value, Error> {
    if arguments.0.is_empty() {
        return Err(invalid("a cycler needs at least one item"));
    }
    Ok(Value::from_object(Cycler { values: arguments.0, position: AtomicUsize::new(0) }))
}

#[derive(Debug)]
pub struct Cycler {
    values: Vec<Value>,
    position: AtomicUsize,
}

impl Object for Cycler {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let position = self.position.load(Ordering::Relaxed);
        match key.as_str()? {
            "current" => Some(self.values[position].clone()),
            "pos" => Some(Value::from(position)),
            "items" => Some(Value::from(Tuple::new(self.values.clone()))),
            _ => None,
        }
    }

    fn call_method(
        self: &Arc<Self>,
        _state: &mut State<'_, '_>,
        method: &str,
        arguments: &[Value],
    ) -> Result<Value, Error> {
        let position = self.position.load(Ordering::Relaxed);
        match (method, arguments) {
            ("next", []) => {
                self.position.store((position + 1) % self.values.len(), Ordering::Relaxed);
                Ok(self.values[position].clone())
            }
            ("reset", []) => {
                self.position.store(0, Ordering::Relaxed);
                Ok(Value::from(()))
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}

/// Returns a function that gives an empty string on its first call, and the separator on every later one.
fn joiner(arguments: Arguments) -> Result<Value, Error> {
    let [separator] = bind(&arguments.into_values(), ["sep"])?;
    let separator = separator.unwrap_or(Value::from(", "));
    let is_used = AtomicBool::new(false);
    let join = move || if is_used.swap(true, Ordering::Relaxed) { separator.clone() } else { Value::from("") };
    Ok(Value::from_function(join))
}
