//! Arguments as Python takes them: by position or by name.

use minijinja::value::{Rest, ValueOrKwargs};
use minijinja::{Error, ErrorKind, Value};

pub type Arguments = Rest<ValueOrKwargs>;

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Returns the argument for each of `names`, if it was given.
pub fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Option<Value>; N], Error> {
    let named = arguments.last().filter(|last| last.is_kwargs());
    let positional = &arguments[..arguments.len() - usize::from(named.is_some())];
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut bound = std::array::from_fn(|index| positional.get(index).cloned());
    let Some(named) = named else { return Ok(bound) };
    for name in named.try_iter()? {
        let index = names.iter().position(|known| name.as_str() == Some(known)).filter(|&index| bound[index].is_none());
        let value = named.get_item(&name)?;
        let index = index.ok_or_else(|| invalid(format!("unexpected argument `{name}`")))?;
        bound[index] = Some(value);
    }
    Ok(bound)
}

pub fn text(argument: &Option<Value>) -> Result<&str, Error> {
    optional_text(argument)?.ok_or_else(|| invalid("a string is required"))
}

/// Reads an optional string. Python's `None` counts as an omitted argument.
pub fn optional_text(argument: &Option<Value>) -> Result<Option<&str>, Error> {
    let given = argument.as_ref().filter(|value| !value.is_none());
    given
        .map(|value| value.as_str().ok_or_else(|| invalid(format!("expected a string; got {}", value.kind()))))
        .transpose()
}

pub fn optional_integer(argument: &Option<Value>) -> Result<Option<i64>, Error> {
    argument.clone().filter(|value| !value.is_none()).map(i64::try_from).transpose()
}

pub fn flag(argument: &Option<Value>) -> bool {
    argument.as_ref().is_some_and(Value::is_true)
}

/// Reads an indentation, which is a string or a number of spaces.
pub fn indentation(argument: &Option<Value>) -> Result<Option<String>, Error> {
    const MAX_SPACES: i64 = 64;
    match argument.as_ref().and_then(Value::as_str) {
        Some(text) => Ok(Some(text.to_owned())),
        None => Ok(optional_integer(argument)?.map(|spaces| " ".repeat(spaces.clamp(0, MAX_SPACES) as usize))),
    }
}
