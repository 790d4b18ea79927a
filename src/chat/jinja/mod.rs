//! A Jinja environment set up like the one in transformers. These modules add Python's behaviour where minijinja
//! differs from Jinja2.

mod arguments;
mod filters;
mod json;
mod methods;
mod repr;
mod strings;

use std::fmt::Write;

use arguments::{Arguments, invalid};
use chrono::{DateTime, NaiveDate, NaiveTime, Utc};
pub use json::python_style_json;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, State, Value, functions};

/// One rendering may run this many instructions. That is ample for thousands of messages, and stops an endless loop.
const FUEL: u64 = 50_000_000;

/// The name of the variable that may hold the time of the rendering. The name has a space, so no template can use it.
pub const TIME: &str = "the time";

/// Creates the environment. If `date` is given, templates see it as today's date.
pub fn environment(date: Option<NaiveDate>) -> Environment<'static> {
    let mut environment = Environment::new();
    environment
        .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().expect("valid syntax"));
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment.set_formatter(|output, _, value| Ok(output.write_str(&repr::to_str(value))?));
    environment.set_unknown_method_callback(methods::call);
    filters::add_all(&mut environment);

    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
    environment.add_test("callable", |value: &Value| matches!(value.kind(), ValueKind::Undefined | ValueKind::Plain));

    environment.add_function("dict", dict);
    environment.add_function("namespace", |arguments: Arguments| functions::namespace(Some(dict(arguments)?.into())));
    environment.add_function("raise_exception", |message: &Value| Err::<Value, _>(invalid(repr::to_str(message))));
    environment.add_function("strftime_now", move |state: &State, format: &str| strftime(state, date, format));
    environment
}

/// Compiles `source` under `name`.
pub fn add_template(environment: &mut Environment<'static>, name: &'static str, source: &str) -> Result<(), Error> {
    let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
    // transformers' `{% generation %}` tag only marks text for training, and otherwise acts as a scope, so it is
    // replaced with `with`. The tags are located through the parser's errors, which leaves the same word untouched in
    // strings and raw text.
    loop {
        let Err(error) = environment.add_template_owned(name, source.clone()) else { return Ok(()) };
        match error.range().and_then(|range| Some((source.get(range.clone())?, range))) {
            Some(("generation", range)) => source.replace_range(range, "with"),
            Some(("endgeneration", range)) => source.replace_range(range, "endwith"),
            _ => return Err(error),
        }
    }
}

/// As in Jinja2, `None` is not a collection, and an undefined value is an empty one.
fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
}

fn dict(arguments: Arguments) -> Result<Value, Error> {
    let mut pairs = Vec::new();
    for source in arguments.into_values() {
        for item in source.try_iter()? {
            pairs.push(match source.kind() {
                ValueKind::Map => (source.get_item(&item).map(|value| (item, value)))?,
                _ if item.len() == Some(2) => (item.get_item_by_index(0)?, item.get_item_by_index(1)?),
                _ => return Err(invalid("dict takes a mapping or pairs")),
            });
        }
    }
    functions::dict(Some(Value::from_pairs(pairs)), Kwargs::from_iter::<[(&str, Value); 0]>([]))
}

fn strftime(state: &State, date: Option<NaiveDate>, format: &str) -> Result<String, Error> {
    let given = state.lookup(TIME).and_then(|time| DateTime::from_timestamp(time.as_i64()?, 0));
    let now = date.map_or_else(|| given.unwrap_or_else(Utc::now).naive_utc(), |date| date.and_time(NaiveTime::MIN));
    // Python's `datetime.now()` has no time zone, and its `%f` is microseconds.
    let translate = |part: &str| part.replace("%z", "").replace("%Z", "").replace("%f", "%6f");
    let format = format.split("%%").map(translate).collect::<Vec<_>>().join("%%");
    let mut text = String::new();
    write!(text, "{}", now.and_utc().format(&format)).map_err(|_| invalid("bad strftime format"))?;
    Ok(text)
}
