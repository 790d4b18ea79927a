//! Builds the grammar for a reply that consists of tool calls.

use std::cell::RefCell;

use serde_json::json;

use super::call::Tool;
use crate::grammar::{Frame, FrameRule, Json, JsonSpacing, RuleId, SchemaId, Source};

/// A grammar allows at most this many calls, so that a model can't go on calling for ever.
const MAX_ENFORCED_CALLS: usize = 16;

/// Returns a regex for the texts that contain one of `parts`.
pub(super) fn containing(parts: &[&str]) -> String {
    let escaped = Vec::from_iter(parts.iter().map(|part| regex_syntax::escape(part)));
    format!("(?s:.*)(?:{})(?s:.*)", escaped.join("|"))
}

/// A grammar under construction.
pub(super) struct Rules<'a> {
    /// The markers that are a single token, with their ids.
    markers: &'a [(&'static str, u32)],
    is_parallel: bool,
    /// If text may come before a call, these are the markers that end that text.
    openers: &'a [&'static str],
    /// The white space of the answer, if the reply may be a JSON answer in place of calls.
    pub answer_spacing: Option<JsonSpacing>,
    frame: RefCell<Frame>,
}

impl<'a> Rules<'a> {
    pub fn new(markers: &'a [(&'static str, u32)], is_parallel: bool, openers: &'a [&'static str]) -> Self {
        Self { markers, is_parallel, openers, answer_spacing: None, frame: RefCell::default() }
    }

    pub fn add(&self, rule: FrameRule) -> RuleId {
        self.frame.borrow_mut().add(rule)
    }

    pub fn sequence(&self, parts: impl IntoIterator<Item = RuleId>) -> RuleId {
        self.add(FrameRule::Sequence(parts.into_iter().collect()))
    }

    pub fn any_of(&self, branches: impl IntoIterator<Item = RuleId>) -> RuleId {
        self.add(FrameRule::AnyOf(branches.into_iter().collect()))
    }

    pub fn optional(&self, rule: RuleId) -> RuleId {
        self.add(FrameRule::AtMost(rule, 1))
    }

    pub fn token(&self, text: &str) -> Option<RuleId> {
        self.markers.iter().find(|(known, _)| *known == text).map(|&(_, id)| self.add(FrameRule::Token(id)))
    }

    /// Matches `text`, as its token if it is a marker.
    pub fn text(&self, text: &str) -> RuleId {
        if text.is_empty() {
            return self.sequence([]);
        }
        self.token(text).unwrap_or_else(|| self.add(FrameRule::Literal(text.to_owned())))
    }

    /// Matches the text, if any, that contains no opener.
    pub fn text_without_calls(&self) -> RuleId {
        self.optional(self.add(FrameRule::TextExcept(containing(self.openers))))
    }

    /// Matches the marker that begins the calls, and any text that may come before it.
    pub fn opener(&self, marker: &str) -> RuleId {
        if self.openers.is_empty() {
            return self.text(marker);
        }
        let spelled = self.add(FrameRule::TextThrough(self.openers.iter().map(|&text| text.to_owned()).collect()));
        let as_token = self.token(marker).map(|token| self.sequence([self.text_without_calls(), token]));
        self.any_of([spelled].into_iter().chain(as_token))
    }

    /// Matches one call, or several if the request allows that.
    pub fn repeated(&self, call: RuleId, separator: &str) -> RuleId {
        if !self.is_parallel {
            return call;
        }
        let further = self.sequence([self.text(separator), call]);
        self.sequence([call, self.add(FrameRule::AtMost(further, MAX_ENFORCED_CALLS - 1))])
    }

    /// Does what [`Self::repeated`] does, for calls that each begin with `marker`.
    pub fn repeated_after(&self, marker: &str, rest: impl IntoIterator<Item = RuleId>, separator: &str) -> RuleId {
        // The text that is allowed before an opener already covers the separator.
        let separator = if self.openers.is_empty() { separator } else { "" };
        self.repeated(self.sequence([self.opener(marker)].into_iter().chain(rest)), separator)
    }

    /// Matches a call of any of `tools`, which is a sequence of rules.
    pub fn any_tool<Call: IntoIterator<Item = RuleId>>(
        &self,
        tools: &[Tool],
        call: impl Fn(&Tool) -> Result<Call, String>,
    ) -> Result<RuleId, String> {
        let calls = tools.iter().map(|tool| Ok(self.sequence(call(tool)?)));
        Ok(self.any_of(calls.collect::<Result<Vec<_>, String>>()?))
    }

    pub fn add_schema(&self, tool: &Tool, json: Json) -> SchemaId {
        self.frame.borrow_mut().add_schema(Json { title: format!("the tool `{}`", tool.name), ..json })
    }

    fn whole_value(&self, schema: SchemaId) -> RuleId {
        self.add(FrameRule::Value { schema, pointer: String::new(), raw_strings: None })
    }

    pub fn answer(&self, json: Json) -> RuleId {
        let schema = self.frame.borrow_mut().add_schema(Json { title: "the answer".to_owned(), ..json });
        self.whole_value(schema)
    }

    pub fn arguments(&self, tool: &Tool) -> RuleId {
        self.whole_value(self.add_schema(tool, Json::new(tool.schema(), JsonSpacing::Bounded)))
    }

    /// Matches a call as a JSON object, with its arguments under `key`.
    pub fn object(&self, tools: &[Tool], key: &str) -> Result<RuleId, String> {
        self.any_tool(tools, |tool| {
            let start = format!("{{\"name\": {}, \"{key}\": ", json!(tool.name));
            Ok([self.text(&start), self.arguments(tool), self.text("}")])
        })
    }

    /// Returns the grammar that matches any of `branches`.
    pub fn finish(self, branches: &[RuleId]) -> Source {
        self.any_of(branches.iter().copied());
        Source::Framed(self.frame.into_inner())
    }
}
