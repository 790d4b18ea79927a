//! Macros that take extra arguments through `varargs` and `kwargs`.

use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, Tuple};
use minijinja::{Error, ErrorKind, State, Value};

use super::arguments::split_named;

pub const VARARGS: &str = "varargs";
pub const KWARGS: &str = "kwargs";
/// The name under which a rewritten template calls [`variadic`].
pub const VARIADIC: &str = "__variadic__";

/// Wraps a macro to which the rewriter has added `varargs`, `kwargs` or both as its last parameters.
pub fn variadic(inner: &Value, has_varargs: bool, has_kwargs: bool) -> Result<Value, Error> {
    let mut parameters: Vec<Value> = inner.get_attr("arguments")?.try_iter()?.collect();
    let added = usize::from(has_varargs) + usize::from(has_kwargs);
    parameters.truncate(parameters.len().saturating_sub(added));
    let has_caller = inner.get_attr("caller")?.is_true();
    Ok(Value::from_object(Variadic { inner: inner.clone(), parameters, has_varargs, has_kwargs, has_caller }))
}

#[derive(Debug)]
struct Variadic {
    inner: Value,
    /// The names of the parameters that the template declared.
    parameters: Vec<Value>,
    has_varargs: bool,
    has_kwargs: bool,
    has_caller: bool,
}

impl Object for Variadic {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn call(self: &Arc<Self>, state: &mut State<'_, '_>, arguments: &[Value]) -> Result<Value, Error> {
        let (positional, named) = split_named(arguments);
        let (declared, extra) = positional.split_at(positional.len().min(self.parameters.len()));
        let unfilled = &self.parameters[declared.len()..];

        let mut passed: Vec<(String, Value)> = Vec::new();
        let mut extra_named: Vec<(Value, Value)> = Vec::new();
        if let Some(named) = named {
            for name in named.try_iter()? {
                let value = named.get_item(&name)?;
                if unfilled.contains(&name) || (self.has_caller && name.as_str() == Some("caller")) {
                    passed.push((name.to_string(), value));
                } else {
                    extra_named.push((name, value));
                }
            }
        }

        if self.has_varargs {
            passed.push((VARARGS.to_owned(), Value::from(Tuple::new(extra.to_vec()))));
        } else if !extra.is_empty() {
            return Err(ErrorKind::TooManyArguments.into());
        }
        if self.has_kwargs {
            passed.push((KWARGS.to_owned(), Value::from_pairs(extra_named)));
        } else if !extra_named.is_empty() {
            return Err(ErrorKind::TooManyArguments.into());
        }

        let passed: Kwargs = passed.into_iter().collect();
        let mut arguments = declared.to_vec();
        arguments.push(Value::from(passed));
        self.inner.call(state, &arguments)
    }
}
