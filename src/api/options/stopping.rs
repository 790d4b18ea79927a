//! The fields that say where a reply ends, and which of its tokens are shown.

use schemars::JsonSchema;
use serde_json::Value;

use super::check_agrees;
use crate::api::reading::{Field, FromField, List, Result, Text, TokenIds, request_type};
use crate::engine::OutputRules;
use crate::model::GenerationDefaults;
use crate::text::StopStrings;

request_type! {
    pub struct StopFields<'a> {
        stop: Option<Stop<'a>>,
        stop_token_ids: Option<TokenIds<0, 1024>>,
        include_stop_str_in_output: Option<bool>,
        ignore_eos: Option<bool>,
        skip_special_tokens: Option<bool>,
    }
}

pub type StopString<'a> = Text<'a, 4096>;

#[derive(JsonSchema)]
#[serde(untagged)]
enum Stop<'a> {
    One(StopString<'a>),
    Many(List<StopString<'a>, 0, 256>),
}

impl<'a> Stop<'a> {
    fn texts(&self) -> Vec<&'a str> {
        match self {
            Self::One(text) => vec![text.0],
            Self::Many(List(texts)) => texts.iter().map(|text| text.0).collect(),
        }
    }
}

impl<'a> FromField<'a> for Stop<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.value {
            Value::String(_) => field.read().map(Self::One),
            Value::Array(_) => field.read().map(Self::Many),
            _ => Err(field.must_be("a string or a list of strings")),
        }
    }
}

impl<'a> StopFields<'a> {
    /// Sets the stop strings from the route-specific field `origin`. Fails if `stop` differs.
    pub fn set_stop(&mut self, texts: List<StopString<'a>, 0, 256>, origin: &str) -> Result<()> {
        let stop = Stop::Many(texts);
        check_agrees("stop", self.stop.as_ref().map(Stop::texts), origin, stop.texts())?;
        self.stop = Some(stop);
        Ok(())
    }

    /// Adds the stopping rules to the output rules that the route has already set.
    pub fn into_rules(self, model: &GenerationDefaults, route: OutputRules) -> OutputRules {
        let stop_strings = match self.stop {
            Some(stop) => stop.texts().into_iter().map(str::to_owned).collect(),
            None => model.stop_strings.clone(),
        };
        OutputRules {
            end_ids: if self.ignore_eos == Some(true) { Vec::new() } else { model.end_ids.clone() },
            stop_ids: self.stop_token_ids.map_or_else(Vec::new, |ids| ids.0),
            stop_strings: StopStrings::new(stop_strings),
            show_stop: self.include_stop_str_in_output == Some(true),
            show_special_tokens: self.skip_special_tokens == Some(false),
            ..route
        }
    }
}
