//! The call formats, told apart by the model's chat template.

use serde_json::{Value, json};

use crate::grammar::{Json, JsonRule, JsonSpacing, Source, literal};
use crate::text::{ChatTemplate, Tokenizer};

pub(super) const TAG_OPEN: &str = "<tool_call>";
pub(super) const TAG_CLOSE: &str = "</tool_call>";
pub(super) const PYTHON_TAG: &str = "<|python_tag|>";
pub(super) const TOOL_CALLS: &str = "[TOOL_CALLS]";
pub(super) const CALL_ID: &str = "[CALL_ID]";
pub(super) const ARGS: &str = "[ARGS]";
/// A grammar allows at most this many calls, so that a model can't go on calling for ever.
const MAX_ENFORCED_CALLS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum CallFormat {
    /// Qwen, SmolLM3 and any model without a format of its own write
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`.
    Tagged,
    /// Llama 3 writes `{"name": …, "parameters": …}` as its whole reply.
    Bare,
    /// Mistral writes `[TOOL_CALLS][{"name": …, "arguments": …}, …]`.
    Listed,
    /// Later Mistral models write `[TOOL_CALLS]name[ARGS]{…}`. Some put `[CALL_ID]id` after the name.
    Named { has_id: bool },
}

pub struct Tool {
    pub name: String,
    /// The JSON schema of the arguments, or null.
    pub parameters: Value,
}

#[derive(Clone)]
pub struct ToolStyle {
    pub(super) format: CallFormat,
    /// These two flags say what the template renders by itself. Whatever it doesn't is written into the messages as
    /// text.
    pub(super) lists_tools: bool,
    pub(super) writes_calls: bool,
    /// The format's markers that are a single token, with their ids.
    markers: Vec<(&'static str, u32)>,
}

impl ToolStyle {
    pub fn new(template: Option<&ChatTemplate>, tokenizer: &Tokenizer) -> Self {
        let has = |text: &str| template.is_some_and(|template| template.tool_source().contains(text));
        let (format, markers): (_, &[_]) = if has(TOOL_CALLS) && has(ARGS) {
            (Some(CallFormat::Named { has_id: has(CALL_ID) }), &[TOOL_CALLS, CALL_ID, ARGS])
        } else if has(TOOL_CALLS) {
            (Some(CallFormat::Listed), &[TOOL_CALLS])
        } else if has("ipython") && has("tool_calls") {
            (Some(CallFormat::Bare), &[PYTHON_TAG])
        } else {
            (has(TAG_OPEN).then_some(CallFormat::Tagged), &[TAG_OPEN, TAG_CLOSE])
        };
        Self {
            format: format.unwrap_or(CallFormat::Tagged),
            lists_tools: format.is_some() && has("tools"),
            writes_calls: format.is_some() && has("tool_calls"),
            markers: markers.iter().filter_map(|&text| Some((text, tokenizer.marker_id(text)?))).collect(),
        }
    }

    pub fn marker_ids(&self) -> Vec<u32> {
        self.markers.iter().map(|&(_, id)| id).collect()
    }

    fn marker(&self, text: &str) -> String {
        self.markers
            .iter()
            .find(|(known, _)| *known == text)
            .map_or_else(|| literal(text), |(_, id)| format!("<[{id}]>"))
    }

    /// Returns a grammar that accepts calls of `tools` or, if `answer` is given, JSON that fits it instead.
    pub fn grammar(&self, tools: &[Tool], is_parallel: bool, answer: Option<Json>) -> Source {
        let further =
            |rule: &str| if is_parallel { format!("({rule}){{0,{}}}", MAX_ENFORCED_CALLS - 1) } else { String::new() };
        let calls = match self.format {
            CallFormat::Tagged => {
                let tagged = format!("{} \"\\n\" call \"\\n\" {}", self.marker(TAG_OPEN), self.marker(TAG_CLOSE));
                format!("{tagged} {}", further(&format!("\"\\n\" {tagged}")))
            }
            CallFormat::Bare => "call".to_owned(),
            CallFormat::Listed => format!("{} \"[\" call {} \"]\"", self.marker(TOOL_CALLS), further("\", \" call")),
            CallFormat::Named { .. } => {
                let named = format!("{} call", self.marker(TOOL_CALLS));
                format!("{named} {}", further(&named))
            }
        };
        let call = |(index, Tool { name, .. }): (usize, &Tool)| match self.format {
            CallFormat::Named { has_id } => {
                let id = if has_id { format!("{} /[a-zA-Z0-9]{{9}}/", self.marker(CALL_ID)) } else { String::new() };
                format!("{} {id} {} arguments{index}", literal(name), self.marker(ARGS))
            }
            format => {
                let key = if format == CallFormat::Bare { "parameters" } else { "arguments" };
                format!("{} arguments{index} \"}}\"", literal(&format!("{{\"name\": {}, \"{key}\": ", json!(name))))
            }
        };
        let frame = format!(
            "start: {calls}{}\ncall: {}",
            if answer.is_some() { " | answer" } else { "" },
            tools.iter().enumerate().map(call).collect::<Vec<_>>().join(" | ")
        );
        let arguments = |(index, tool): (usize, &Tool)| JsonRule {
            name: format!("arguments{index}"),
            title: format!("the tool `{}`", tool.name),
            json: Json { schema: tool.schema(), spacing: JsonSpacing::Bounded },
        };
        let answer = answer.map(|json| JsonRule { name: "answer".to_owned(), title: "the answer".to_owned(), json });
        Source::Framed(tools.iter().enumerate().map(arguments).chain(answer).collect(), frame)
    }
}

impl Tool {
    pub fn takes_object(&self) -> bool {
        match &self.parameters["type"] {
            Value::Null => true,
            Value::Array(types) => types.contains(&json!("object")),
            other => *other == "object",
        }
    }

    /// Returns the schema of the arguments. A function takes only the arguments that it names, unless it says
    /// otherwise.
    fn schema(&self) -> Value {
        let mut schema = self.parameters.as_object().cloned().unwrap_or_default();
        schema.insert("type".to_owned(), "object".into());
        let sources_of_names = ["$ref", "allOf", "anyOf", "oneOf"];
        let requires_none = self.parameters["required"].as_array().is_none_or(Vec::is_empty);
        if requires_none && sources_of_names.iter().all(|keyword| !schema.contains_key(*keyword)) {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        schema.into()
    }
}
