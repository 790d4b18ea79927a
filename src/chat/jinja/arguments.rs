//! Arguments as Python takes them: by position or by name.

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Error, ErrorKind, Value};

pub type Arguments = Rest<ValueOrKwargs>;

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Returns the positional arguments, and the map of the named ones if there are any.
pub fn split_named(arguments: &[Value]) -> (&[Value], Option<&Value>) {
    match arguments.split_last() {
        Some((named, positional)) if named.is_kwargs() => (positional, Some(named)),
        _ => (arguments, None),
    }
}

/// Returns the argument for each of `names`, if it was given.
pub fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Option<Value>; N], Error> {
    let (positional, named) = split_named(arguments);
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

/// Reads an integer. Python accepts a boolean, but not a float such as `2.0`.
pub fn integer(value: &Value) -> Result<i64, Error> {
    if value.is_integer() || value.kind() == ValueKind::Bool {
        i64::try_from(value.clone())
    } else {
        Err(invalid(format!("expected an integer; got {}", value.kind())))
    }
}

pub fn optional_integer(argument: &Option<Value>) -> Result<Option<i64>, Error> {
    argument.as_ref().filter(|value| !value.is_none()).map(integer).transpose()
}

/// Refuses a width whose padding would take much memory. Fuel is charged only after the padding exists.
pub fn checked_width(width: usize) -> Result<usize, Error> {
    const MAX_WIDTH: usize = 1_000_000;
    if width > MAX_WIDTH { Err(invalid("the width is too large")) } else { Ok(width) }
}

/// Reads the width to which a text is padded. A negative width counts as zero.
pub fn width(argument: &Option<Value>) -> Result<usize, Error> {
    let width = optional_integer(argument)?.ok_or_else(|| invalid("a width is required"))?;
    checked_width(width.max(0) as usize)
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
