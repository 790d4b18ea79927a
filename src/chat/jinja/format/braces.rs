//! Python's `str.format`, as Jinja2's sandbox runs it.

use minijinja::{Error, State, Value};

use super::Cursor;
use super::field::{Field, character};
use crate::chat::jinja::arguments::invalid;
use crate::chat::jinja::markup;
use crate::chat::jinja::operators::{as_float, as_integer};
use crate::chat::jinja::repr::{ascii, repr, to_str};

/// A field's options may contain fields, as in `{:{width}}`, but those may not.
const MAX_DEPTH: usize = 2;

/// Returns `pattern.format(*positional, **named)`.
pub fn braces(state: &State, pattern: &Value, positional: &[Value], named: Option<&Value>) -> Result<Value, Error> {
    let mut formatter =
        Formatter { positional, named, is_markup: pattern.is_safe(), next_index: 0, is_numbered: false };
    let text = formatter.expand(state, &to_str(pattern)?, 1)?;
    Ok(markup::like(pattern, &text))
}

struct Formatter<'a> {
    positional: &'a [Value],
    named: Option<&'a Value>,
    is_markup: bool,
    /// The argument that the next `{}` takes.
    next_index: usize,
    /// Whether a field such as `{0}` was seen.
    is_numbered: bool,
}

impl Formatter<'_> {
    fn expand(&mut self, state: &State, pattern: &str, depth: usize) -> Result<String, Error> {
        let mut cursor = Cursor { rest: pattern };
        let mut out = String::new();
        loop {
            out.push_str(cursor.take_until(|letter| matches!(letter, '{' | '}')));
            let Some(brace) = cursor.take_any() else { return Ok(out) };
            if cursor.skip(brace) {
                out.push(brace);
                continue;
            }
            if brace == '}' || depth > MAX_DEPTH {
                return Err(invalid(format!("unexpected `{brace}` in the format")));
            }
            let field = cursor.take_enclosed('{', '}')?;
            let printed = self.field(state, field, depth)?;
            state.consume_fuel(1 + printed.len() as u64 / 64)?;
            out.push_str(&printed);
        }
    }

    /// Prints a field of the form `name!conversion:options`.
    fn field(&mut self, state: &State, field: &str, depth: usize) -> Result<String, Error> {
        let mut cursor = Cursor { rest: field };
        let mut value = self.look_up(&mut cursor)?;
        if cursor.skip('!') {
            let text = match cursor.take_any() {
                Some('s') => to_str(&value)?.into_owned(),
                Some('r') => repr(&value)?,
                Some('a') => ascii(&value)?,
                _ => return Err(invalid("unknown conversion in the format")),
            };
            value = Value::from(text);
        }
        if !cursor.skip(':') && !cursor.rest.is_empty() {
            return Err(invalid("expected `:` in the format"));
        }
        let options = self.expand(state, cursor.rest, depth + 1)?;
        if self.is_markup && value.is_safe() && !options.is_empty() {
            return Err(invalid("markup takes no format options"));
        }
        let printed = print(&value, &options)?;
        Ok(if self.is_markup && !value.is_safe() { markup::escape_text(&printed) } else { printed })
    }

    /// Reads a field's name, such as `0`, `user.name` or `rows[1]`, and returns its value.
    fn look_up(&mut self, cursor: &mut Cursor<'_>) -> Result<Value, Error> {
        let ends_name = |letter: char| matches!(letter, '.' | '[' | '!' | ':');
        let name = cursor.take_until(ends_name);
        let has_path = cursor.rest.starts_with(['.', '[']);
        let argument = if name.is_empty() && !has_path {
            self.next_index += 1;
            self.positional.get(self.next_index - 1).cloned()
        } else if let Some(index) = as_index(name) {
            self.is_numbered |= !has_path;
            self.positional.get(index).cloned()
        } else {
            self.named.and_then(Value::as_object).and_then(|named| named.get_value(&Value::from(name)))
        };
        if self.is_numbered && self.next_index > 0 {
            return Err(invalid("a format can't mix numbered and automatic fields"));
        }
        let mut value = argument.ok_or_else(|| invalid(format!("no argument for the field `{{{name}}}`")))?;
        while let Some(opening) = cursor.take_one_of(".[") {
            let key = if opening == '.' { cursor.take_until(ends_name) } else { cursor.take_enclosed('[', ']')? };
            if key.is_empty() {
                return Err(invalid("empty attribute in the format"));
            }
            value = match as_index(key) {
                Some(index) if opening == '[' => value.get_item_by_index(index)?,
                _ => value.get_attr(key)?,
            };
        }
        Ok(value)
    }
}

fn as_index(name: &str) -> Option<usize> {
    if name.starts_with('+') { None } else { name.parse().ok() }
}

/// Returns Python's `format(value, options)`.
fn print(value: &Value, options: &str) -> Result<String, Error> {
    if options.is_empty() {
        return Ok(to_str(value)?.into_owned());
    }
    let mismatch = || invalid(format!("`{options}` can't format a value of type {}", value.kind()));
    let field = read_field(options, value.as_str().is_none())?;
    let has_number_options = field.sign.is_some() || field.is_alternate || field.grouping.is_some();
    if let Some(text) = value.as_str() {
        let fits = matches!(field.kind, None | Some('s')) && !has_number_options && field.align != Some('=');
        return if fits { field.text(text) } else { Err(mismatch()) };
    }
    let float = as_float(value).ok_or_else(mismatch)?;
    match (field.kind, as_integer(value)) {
        (Some('e' | 'E' | 'f' | 'F' | 'g' | 'G' | '%'), _) => field.float(float),
        (None, None) if !value.is_integer() => field.float(float),
        _ if field.precision.is_some() => Err(mismatch()),
        (None | Some('d'), Some(number)) => field.integer(number),
        (Some('b' | 'o' | 'x' | 'X'), Some(number)) if field.grouping != Some(',') => field.integer(number),
        (Some('c'), Some(code)) if !has_number_options => {
            let aligned = Field { align: field.align.or(Some('>')), ..field };
            aligned.text(&character(code)?)
        }
        _ => Err(mismatch()),
    }
}

/// Reads options of the form `[[fill]align][sign][#][0][width][grouping][.precision][kind]`.
fn read_field(options: &str, is_number: bool) -> Result<Field, Error> {
    const ALIGNMENTS: &str = "<>^=";
    let malformed = || invalid(format!("invalid format options `{options}`"));
    let mut cursor = Cursor { rest: options };
    let has_fill = options.chars().nth(1).is_some_and(|letter| ALIGNMENTS.contains(letter));
    let mut fill = if has_fill { cursor.take_any() } else { None };
    let mut align = cursor.take_one_of(ALIGNMENTS);
    let sign = cursor.take_one_of("+- ");
    let is_alternate = cursor.skip('#');
    if !has_fill && cursor.skip('0') {
        fill = Some('0');
        if is_number && align.is_none() {
            align = Some('=');
        }
    }
    let width = cursor.take_number()?.unwrap_or(0);
    let grouping = cursor.take_one_of(",_");
    let precision = if cursor.skip('.') { Some(cursor.take_number()?.ok_or_else(malformed)?) } else { None };
    let kind = cursor.take_any();
    if !cursor.rest.is_empty() {
        return Err(malformed());
    }
    Ok(Field { fill, align, sign, is_alternate, width, grouping, precision, kind })
}
