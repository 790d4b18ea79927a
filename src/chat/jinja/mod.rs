//! A Jinja environment set up like the one in transformers. These modules add Python's behaviour where minijinja
//! differs from Jinja2.

mod arguments;
mod collections;
mod filters;
mod format;
mod globals;
mod iteration;
mod json;
mod macros;
mod markup;
mod methods;
mod operators;
mod repr;
mod rewrite;
mod strings;

use std::fmt::Write;

use arguments::invalid;
use chrono::{DateTime, NaiveDate, NaiveTime, Utc};
pub use json::python_style_json;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, State, Value};

/// One rendering may run this many instructions. That is ample for thousands of messages, and stops an endless loop.
const FUEL: u64 = 50_000_000;

/// The name of the variable that may hold the time of the rendering. The name has a space, so no template can use it.
pub const TIME: &str = "the time";

/// Creates the environment. If `date` is given, templates see it as today's date.
pub fn environment(date: Option<NaiveDate>) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_syntax(syntax());
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment.set_formatter(|output, _, value| Ok(output.write_str(&repr::to_str(value)?)?));
    environment.set_unknown_method_callback(methods::call);
    filters::add_all(&mut environment);
    iteration::add_all(&mut environment);
    operators::add_all(&mut environment);
    globals::add_all(&mut environment);
    environment.add_filter(macros::VARIADIC, macros::variadic);

    environment.add_test("iterable", collections::is_iterable);
    environment.add_test("sequence", collections::is_sequence);
    environment.add_test("callable", is_callable);

    environment.add_function("raise_exception", raise_exception);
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
        let error = match rewrite::rewrite(name, &source, syntax()) {
            Ok(rewritten) => return environment.add_template_owned(name, rewritten),
            Err(error) => error,
        };
        match error.range().and_then(|range| Some((source.get(range.clone())?, range))) {
            Some(("generation", range)) => source.replace_range(range, "with"),
            Some(("endgeneration", range)) => source.replace_range(range, "endwith"),
            _ => return Err(error),
        }
    }
}

fn syntax() -> SyntaxConfig {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().expect("valid syntax")
}

/// As in Jinja2, an undefined value counts as callable.
fn is_callable(value: &Value) -> bool {
    match value.kind() {
        ValueKind::Undefined => true,
        ValueKind::Plain => {
            !collections::is_iterable(value) && value.downcast_object_ref::<globals::Cycler>().is_none()
        }
        _ => false,
    }
}

fn raise_exception(message: &Value) -> Result<Value, Error> {
    Err(invalid(repr::to_str(message)?))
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
