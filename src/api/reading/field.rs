//! A JSON value in a request, together with the path that error messages use for it.

use std::fmt::Display;
use std::ops::RangeInclusive;

use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::api::error::{ApiError, shown};
use crate::api::parsing::Parsing;
use crate::api::service::Service;
use crate::chat::EarlierCall;

pub type Result<T> = std::result::Result<T, ApiError>;

/// A type that can be read from a request field.
pub trait FromField<'a>: JsonSchema + Sized {
    fn read(field: Field<'a>) -> Result<Self>;

    /// Returns the value of a field that was left out, or `None` if it is required.
    fn absent() -> Option<Self> {
        None
    }
}

/// A type that `request_type!` declared.
pub trait Declared {
    /// Returns whether the type reads or refuses a member of this name.
    fn declares(name: &str) -> bool;
}

fn copy_bytes(value: &Value) -> usize {
    const MEMBER_BYTES: usize = 96;
    const OBJECT_BYTES: usize = 256;
    let heap_bytes: usize = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(copy_bytes).sum(),
        Value::Object(members) => {
            let member_bytes = members.iter().map(|(name, value)| MEMBER_BYTES + name.len() + copy_bytes(value));
            OBJECT_BYTES + member_bytes.sum::<usize>()
        }
        _ => 0,
    };
    size_of::<Value>() + heap_bytes
}

#[derive(Clone)]
pub struct Field<'a> {
    /// The path looks like `messages[2].content`, and is empty for the body itself.
    path: String,
    pub value: &'a Value,
    /// A field carries the service because some limits depend on the model or on the server's flags.
    pub service: &'a Service,
    pub parsing: &'a Parsing<'a>,
}

impl<'a> Field<'a> {
    pub fn body(value: &'a Value, parsing: &'a Parsing<'a>) -> Self {
        Self { path: String::new(), value, service: parsing.service, parsing }
    }

    pub fn read<T: FromField<'a>>(self) -> Result<T> {
        T::read(self)
    }

    pub fn path(&self) -> &str {
        if self.path.is_empty() { "body" } else { &self.path }
    }

    pub fn path_of(&self, member: &str) -> String {
        if self.path.is_empty() { member.to_owned() } else { format!("{}.{member}", self.path) }
    }

    /// Makes a 400 error whose message is this field's path followed by `problem`.
    pub fn invalid(&self, problem: impl Display) -> ApiError {
        ApiError::invalid(self.path(), problem)
    }

    pub fn must_be(&self, wanted: impl Display) -> ApiError {
        self.invalid(format!("must be {wanted}; got {}", shown(self.value)))
    }

    pub fn missing(&self, member: &str) -> ApiError {
        ApiError::invalid(&self.path_of(member), "is required")
    }

    pub fn unsupported(&self) -> ApiError {
        self.invalid(format!("is not supported by this server; got {}", shown(self.value)))
            .with_code("unsupported_parameter")
    }

    /// Makes the error for a known field that was sent in a place where it would be ignored.
    pub fn unread(&self) -> ApiError {
        self.invalid("is not read here, and leaving it out would change the result").with_code("unsupported_parameter")
    }

    pub fn integer(&self, range: RangeInclusive<i128>) -> Result<i128> {
        // Some clients write 16 as 16.0.
        let whole_float = || self.value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
        let integer = self.value.as_number().and_then(|number| number.as_i128()).or_else(whole_float);
        let wanted = || self.must_be(format!("an integer from {} to {}", range.start(), range.end()));
        integer.filter(|integer| range.contains(integer)).ok_or_else(wanted)
    }

    pub fn count(&self, range: RangeInclusive<usize>) -> Result<usize> {
        Ok(self.integer(*range.start() as i128..=*range.end() as i128)? as usize)
    }

    pub fn keyword<T: Copy>(&self, known: &[(&str, T)]) -> Result<T> {
        if let Some(&(_, meaning)) = known.iter().find(|(text, _)| self.value == text) {
            return Ok(meaning);
        }
        let texts: Vec<_> = known.iter().map(|&(text, _)| text).collect();
        let (last, others) = texts.split_last().expect("there are keywords");
        Err(self.must_be(format!("one of {} and {last}", others.join(", "))))
    }

    pub fn items(&self, count: RangeInclusive<usize>) -> Result<impl Iterator<Item = Self>> {
        let items = self.value.as_array().ok_or_else(|| self.must_be("a list"))?;
        self.check_count(items.len(), count)?;
        Ok(items.iter().enumerate().map(|(index, value)| Self {
            path: format!("{}[{index}]", self.path),
            value,
            ..*self
        }))
    }

    /// Returns the members of an object whose keys the client chose. A key that isn't a plain word is quoted in the
    /// path, as in `questions["a.b"]`.
    pub fn entries(&self, count: RangeInclusive<usize>) -> Result<Vec<(&'a str, Self)>> {
        // Every field below a member has a copy of its path, so a long key is cut short there.
        const SHOWN_KEY_BYTES: usize = 80;
        let members = self.object()?;
        self.check_count(members.len(), count)?;
        let mut entries = Vec::with_capacity(members.len());
        for (key, value) in members {
            let name = &key[..key.floor_char_boundary(SHOWN_KEY_BYTES)];
            let is_word = !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
            let path = if is_word { self.path_of(name) } else { format!("{}[{}]", self.path, Value::from(name)) };
            entries.push((key.as_str(), Self { path, value, ..*self }));
        }
        Ok(entries)
    }

    pub fn check_count(&self, found: usize, count: RangeInclusive<usize>) -> Result<()> {
        let (bound, limit) = if found < *count.start() { ("least", count.start()) } else { ("most", count.end()) };
        let problem =
            || format!("must have at {bound} {limit} item{}; got {found}", if *limit == 1 { "" } else { "s" });
        if count.contains(&found) { Ok(()) } else { Err(self.invalid(problem())) }
    }

    /// Parses the JSON inside a string. Returns `None` if the value is not a string, or its text is not valid JSON.
    pub fn inner_json(&self) -> Result<Option<Value>> {
        let is_json = |text: &&str| serde_json::from_str::<IgnoredAny>(text).is_ok();
        let Some(text) = self.value.as_str().filter(is_json) else { return Ok(None) };
        self.parsing.admit_json(self.path(), text.as_bytes())?;
        Ok(serde_json::from_str(text).ok())
    }

    /// Returns a tool call's arguments, parsed if they are sent as text.
    pub fn call_arguments(&self) -> Result<Value> {
        let Some(text) = self.value.as_str() else { return Ok(self.value.clone()) };
        if serde_json::from_str::<IgnoredAny>(text).is_ok() {
            self.parsing.admit_json(self.path(), text.as_bytes())?;
        }
        Ok(EarlierCall::parse_arguments(text))
    }

    /// Charges the memory for `copies` copies of a value, before they are made.
    pub fn hold_copies(&self, value: &Value, copies: usize) -> Result<()> {
        self.parsing.hold(copies * copy_bytes(value))
    }

    pub fn object(&self) -> Result<&'a Map<String, Value>> {
        self.value.as_object().ok_or_else(|| self.must_be("an object"))
    }

    /// Returns an object's member, unless it is null or left out.
    pub fn get(&self, name: &str) -> Option<Self> {
        self.value.get(name).filter(|value| !value.is_null()).map(|value| Self {
            path: self.path_of(name),
            value,
            ..*self
        })
    }

    /// Reads the member that is declared as the Rust field `identifier`.
    pub fn member<T: FromField<'a>>(&self, identifier: &str) -> Result<T> {
        let name = identifier.trim_start_matches("r#");
        match self.get(name) {
            Some(member) => T::read(member),
            None => T::absent().ok_or_else(|| self.missing(name)),
        }
    }

    /// Returns whether the value is false or empty, which means that it turns no feature on.
    pub fn is_off(&self) -> bool {
        match self.value {
            Value::Array(items) => items.is_empty(),
            Value::Object(members) => members.is_empty(),
            value => *value == false || *value == "",
        }
    }

    /// Fails with an "unsupported" error, unless the value is false or empty.
    pub fn refuse(&self) -> Result<()> {
        if self.is_off() { Ok(()) } else { Err(self.unsupported()) }
    }

    pub fn refuse_members<'n>(&self, names: impl IntoIterator<Item = &'n str>) -> Result<()> {
        names.into_iter().filter_map(|name| self.get(name)).try_for_each(|member| member.refuse())
    }
}
