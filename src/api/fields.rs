//! Reads values out of a request, with errors that name the field, the limit and the value. Null means left out, and
//! unknown fields are ignored.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use super::error::{ApiError, shown};
use super::request_types::is_declared;

type Result<T> = std::result::Result<T, ApiError>;

pub struct Field<'a> {
    /// Such as `messages[2].content`; empty for the body itself.
    path: String,
    pub value: &'a Value,
}

impl<'a> Field<'a> {
    pub fn body(value: &'a Value) -> Self {
        Self { path: String::new(), value }
    }

    pub fn path(&self) -> &str {
        if self.path.is_empty() { "body" } else { &self.path }
    }

    pub fn must_be(&self, wanted: impl Display) -> ApiError {
        ApiError::invalid(self.path(), format!("must be {wanted}; got {}", shown(self.value)))
    }

    pub fn boolean(&self) -> Result<bool> {
        self.value.as_bool().ok_or_else(|| self.must_be("true or false"))
    }

    pub fn string(&self) -> Result<&'a str> {
        self.value.as_str().ok_or_else(|| self.must_be("a string"))
    }

    pub fn number(&self, range: RangeInclusive<f64>) -> Result<f64> {
        let number = self.value.as_f64().filter(|number| range.contains(number));
        number.ok_or_else(|| self.must_be(format!("a number from {} to {}", range.start(), range.end())))
    }

    pub fn positive_number(&self, most: f64) -> Result<f64> {
        let number = self.value.as_f64().filter(|&number| number > 0.0 && number <= most);
        number.ok_or_else(|| self.must_be(format!("a number above 0 and at most {most}")))
    }

    pub fn integer(&self, range: RangeInclusive<i128>) -> Result<i128> {
        let integer = whole_number(self.value).filter(|integer| range.contains(integer));
        integer.ok_or_else(|| self.must_be(format!("an integer from {} to {}", range.start(), range.end())))
    }

    pub fn count(&self, range: RangeInclusive<usize>) -> Result<usize> {
        Ok(self.integer(*range.start() as i128..=*range.end() as i128)? as usize)
    }

    /// A count of alternatives, where true means one and false means no logprobs at all.
    pub fn count_or_flag(&self, most: usize) -> Result<Option<usize>> {
        match self.value {
            Value::Bool(wanted) => Ok(wanted.then_some(1)),
            _ => self.count(0..=most).map(Some),
        }
    }

    pub fn items(&self, count: RangeInclusive<usize>) -> Result<impl Iterator<Item = Field<'a>> + use<'a, '_>> {
        let items = self.value.as_array().ok_or_else(|| self.must_be("a list"))?;
        self.check_count(items.len(), count)?;
        Ok(items.iter().enumerate().map(|(index, value)| Field { path: format!("{}[{index}]", self.path), value }))
    }

    pub fn check_count(&self, found: usize, count: RangeInclusive<usize>) -> Result<()> {
        let (bound, limit) = if found < *count.start() { ("least", count.start()) } else { ("most", count.end()) };
        let problem =
            || format!("must have at {bound} {limit} item{}; got {found}", if *limit == 1 { "" } else { "s" });
        if count.contains(&found) { Ok(()) } else { Err(ApiError::invalid(self.path(), problem())) }
    }

    pub fn token_ids(&self, count: RangeInclusive<usize>, vocabulary: usize) -> Result<Vec<u32>> {
        self.items(count)?.map(|id| Ok(id.count(0..=vocabulary - 1)? as u32)).collect()
    }

    pub fn object(&self) -> Result<Object<'a>> {
        let fields = self.value.as_object().ok_or_else(|| self.must_be("an object"))?;
        Ok(Object { prefix: if self.path.is_empty() { String::new() } else { format!("{}.", self.path) }, fields })
    }
}

/// Some clients write 16 as 16.0.
fn whole_number(value: &Value) -> Option<i128> {
    let as_float = || value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
    value.as_number()?.as_i128().or_else(as_float)
}

pub struct Object<'a> {
    prefix: String,
    pub fields: &'a Map<String, Value>,
}

impl<'a> Object<'a> {
    pub fn path_of(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn get(&self, name: &str) -> Option<Field<'a>> {
        debug_assert!(is_declared(name), "`{name}` is read, but no request type declares it");
        self.entry(name)
    }

    /// For a key that is data, or a field that is refused.
    pub fn entry(&self, name: &str) -> Option<Field<'a>> {
        self.fields.get(name).filter(|value| !value.is_null()).map(|value| Field { path: self.path_of(name), value })
    }

    pub fn require(&self, name: &str) -> Result<Field<'a>> {
        self.get(name).ok_or_else(|| ApiError::invalid(&self.path_of(name), "is required"))
    }

    pub fn read<T>(&self, name: &str, read: impl FnOnce(&Field<'a>) -> Result<T>) -> Result<Option<T>> {
        self.get(name).as_ref().map(read).transpose()
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.read(name, Field::boolean)?.unwrap_or(default))
    }

    /// Refuses a feature that this server lacks, unless the field's value asks for nothing.
    pub fn refuse_unless(&self, name: &str, harmless: impl FnOnce(&Value) -> bool) -> Result<()> {
        match self.entry(name).filter(|field| !harmless(field.value)) {
            Some(field) => {
                let problem = format!("is not supported by this server; got {}", shown(field.value));
                Err(ApiError::invalid(field.path(), problem).with_code("unsupported_parameter"))
            }
            None => Ok(()),
        }
    }

    /// Refuses each of `names` unless it is false or empty.
    pub fn refuse(&self, names: &[&str]) -> Result<()> {
        let is_off = |value: &Value| match value {
            Value::Array(items) => items.is_empty(),
            Value::Object(fields) => fields.is_empty(),
            value => *value == false || *value == "",
        };
        names.iter().try_for_each(|name| self.refuse_unless(name, is_off))
    }
}
