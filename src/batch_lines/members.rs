//! The top-level members of a line. Their values stay as text, so that no body is built before it is needed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::problem::LineProblem;
use crate::api::shown;

pub struct Members<'a> {
    values: BTreeMap<String, &'a RawValue>,
    /// The names that come more than once. Their values are never given out, since we can't know which was meant.
    repeated: BTreeSet<String>,
}

impl<'a> Members<'a> {
    pub fn parse(text: &'a str) -> Result<Self, LineProblem> {
        serde_json::from_str(text).map_err(|error| {
            if error.is_data() {
                return LineProblem::new("invalid_json_line", "is not a JSON object");
            }
            let predicate = format!("is not one JSON value (at column {})", error.column());
            LineProblem::new("invalid_json_line", predicate).with_line_end_advice(text.as_bytes())
        })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    pub fn check_none_is_repeated(&self) -> Result<(), LineProblem> {
        match self.repeated.first() {
            Some(name) => Err(repeated(name)),
            None => Ok(()),
        }
    }

    pub fn value(&self, name: &str) -> Result<&'a RawValue, LineProblem> {
        if self.repeated.contains(name) {
            return Err(repeated(name));
        }
        let missing = || LineProblem::new("missing_required_parameter", format!("has no `{name}`"));
        self.values.get(name).copied().ok_or_else(missing)
    }

    pub fn string(&self, name: &str) -> Result<String, LineProblem> {
        serde_json::from_str(self.value(name)?.get())
            .map_err(|_| LineProblem::new("invalid_type", format!("must have a string as its `{name}`")))
    }

    pub fn custom_id(&self) -> Result<String, LineProblem> {
        self.string("custom_id")
    }
}

fn repeated(name: &str) -> LineProblem {
    LineProblem::new("duplicate_parameter", format!("has the member {} more than once", shown(&name.into())))
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(MembersVisitor)
    }
}

/// A plain map would keep a repeated member's last value in silence.
struct MembersVisitor;

impl<'de> Visitor<'de> for MembersVisitor {
    type Value = Members<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Members { values: BTreeMap::new(), repeated: BTreeSet::new() };
        while let Some((name, value)) = map.next_entry::<String, &'de RawValue>()? {
            if members.values.insert(name.clone(), value).is_some() {
                members.repeated.insert(name);
            }
        }
        Ok(members)
    }
}
