//! Builds the Lark grammar for a reply that consists of tool calls.

use serde_json::json;

use super::call::Tool;
use super::parameters::Parameter;
use crate::grammar::{Json, JsonRule, JsonSpacing, Source, literal};

/// A grammar allows at most this many calls, so that a model can't go on calling for ever.
const MAX_ENFORCED_CALLS: usize = 16;
pub(super) const ANY_TEXT: &str = "/(?s:.*)/";
const OPENER: &str = "opener";

/// A grammar under construction. Its methods return Lark expressions, and add the rules that those refer to.
pub(super) struct Rules<'a> {
    /// The markers that are a single token, with their ids.
    markers: &'a [(&'static str, u32)],
    is_parallel: bool,
    /// Any text may come before this marker.
    opener: Option<&'static str>,
    schemas: Vec<JsonRule>,
    lines: Vec<String>,
}

impl<'a> Rules<'a> {
    pub fn new(markers: &'a [(&'static str, u32)], is_parallel: bool) -> Self {
        Self { markers, is_parallel, opener: None, schemas: Vec::new(), lines: Vec::new() }
    }

    fn token(&self, text: &str) -> Option<String> {
        self.markers.iter().find(|(known, _)| *known == text).map(|(_, id)| format!("<[{id}]>"))
    }

    pub fn marker(&self, text: &str) -> String {
        if self.opener == Some(text) { OPENER.to_owned() } else { self.token(text).unwrap_or_else(|| literal(text)) }
    }

    pub fn text_except(&mut self, excluded: &str) -> String {
        self.lines.push(format!("TEXT: /(?s:.+)/ & ~({excluded})"));
        "TEXT".to_owned()
    }

    /// Allows free text before a call. From then on, the marker for the first of `openers` matches any text followed by
    /// any of the openers. Returns an expression for text that contains no opener, or `None` if `openers` is empty.
    pub fn allow_text_before(&mut self, openers: &[&'static str]) -> Option<String> {
        let first = *openers.first()?;
        let spelled = Vec::from_iter(openers.iter().copied().map(literal)).join(" | ");
        let text = self.text_except(&format!("{ANY_TEXT} ({spelled}) {ANY_TEXT}"));
        let up_to_spelled = self.rule("[lazy]", &format!("{ANY_TEXT} ({spelled})"));
        let up_to_token = self.token(first).map_or(String::new(), |token| format!(" | {text}? {token}"));
        self.lines.push(format!("{OPENER}: {up_to_spelled}{up_to_token}"));
        self.opener = Some(first);
        Some(text)
    }

    fn rule(&mut self, attributes: &str, body: &str) -> String {
        let name = format!("part{}", self.lines.len());
        self.lines.push(format!("{name}{attributes}: {body}"));
        name
    }

    /// Matches one call, or several if the request allows that.
    pub fn repeated(&self, call: &str, separator: &str) -> String {
        // The free text that is allowed before an opener already covers the separator.
        let separator = if call.starts_with(OPENER) { "" } else { separator };
        if self.is_parallel {
            format!("{call} ({separator} {call}){{0,{}}}", MAX_ENFORCED_CALLS - 1)
        } else {
            call.to_owned()
        }
    }

    /// Matches a call of any of `tools`.
    pub fn any_of(
        &mut self,
        tools: &[Tool],
        mut call: impl FnMut(&mut Self, &Tool) -> Result<String, String>,
    ) -> Result<String, String> {
        let calls = tools.iter().map(|tool| call(self, tool)).collect::<Result<Vec<_>, _>>()?;
        Ok(self.rule("", &calls.join(" | ")))
    }

    pub fn json(&mut self, title: String, json: Json) -> String {
        let name = format!("json{}", self.schemas.len());
        self.schemas.push(JsonRule { name: name.clone(), title, json });
        name
    }

    pub fn arguments(&mut self, tool: &Tool) -> String {
        self.json(format!("the tool `{}`", tool.name), Json::new(tool.schema(), JsonSpacing::Bounded))
    }

    /// Matches a call as a JSON object, with its arguments under `key`.
    pub fn object(&mut self, tool: &Tool, key: &str) -> String {
        format!(
            "{} {} \"}}\"",
            literal(&format!("{{\"name\": {}, \"{key}\": ", json!(tool.name))),
            self.arguments(tool)
        )
    }

    /// Matches a JSON list of such objects.
    pub fn objects(&mut self, tools: &[Tool]) -> Result<String, String> {
        let call = self.any_of(tools, |rules, tool| Ok(rules.object(tool, "arguments")))?;
        Ok(format!("\"[\" {} \"]\"", self.repeated(&call, "\", \"")))
    }

    /// Matches a parameter's value as JSON.
    pub fn value(&mut self, tool: &Tool, parameter: &Parameter) -> String {
        let title = format!("`{}` of the tool `{}`", parameter.name, tool.name);
        self.json(
            title,
            Json { schema: parameter.schema.clone(), spacing: JsonSpacing::Fixed, key: parameter.name.to_owned() },
        )
    }

    /// Matches one of the strings in a parameter's `enum`.
    pub fn choice(parameter: &Parameter) -> String {
        let choices = parameter.schema["enum"].as_array().into_iter().flatten().filter_map(|choice| choice.as_str());
        format!("({})", choices.map(literal).collect::<Vec<_>>().join(" | "))
    }

    /// Matches any text, and the first `end` after it.
    pub fn text_until(&mut self, end: &str) -> String {
        match self.token(end) {
            Some(token) => format!("{ANY_TEXT} {token}"),
            None => self.rule(&format!("[suffix={}]", literal(end)), ANY_TEXT),
        }
    }

    /// Matches the parameters in their order, with `separator` between those that are given.
    pub fn members(
        &mut self,
        parameters: &[Parameter],
        separator: &str,
        mut member: impl FnMut(&mut Self, &Parameter) -> String,
    ) -> String {
        // The rules are built from the last parameter to the first. Both variables match the remaining parameters:
        // `first` if none has been written yet, and `further` if one has, so that a separator is needed.
        let mut first = literal("");
        let mut further = literal("");
        for parameter in parameters.iter().rev() {
            let member = member(self, parameter);
            let member = self.rule("", &member);
            let or_later = |later: &str| if parameter.is_required { String::new() } else { format!(" | {later}") };
            first = self.rule("", &format!("{member} {further}{}", or_later(&first)));
            further = self.rule("", &format!("{} {member} {further}{}", literal(separator), or_later(&further)));
        }
        first
    }

    pub fn finish(self, start: &str) -> Source {
        Source::Framed(self.schemas, format!("start: {start}\n{}", self.lines.join("\n")))
    }
}
