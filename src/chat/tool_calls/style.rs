//! A model's format of tool calls, which is found from its chat template.

use serde_json::{Value, json};

use super::call::Tool;
use super::cursor::{Cursor, TextEnd};
use super::families::{DIALECTS, Dialect, TAGGED};
use super::rules::Rules;
use crate::chat::jinja::python_style_json;
use crate::grammar::{FrameRule, Json, Source};

/// What a reply may contain other than tool calls.
pub enum Answer {
    None,
    Json(Json),
    /// Any text, which may also come before or after the calls.
    Text,
}

/// A prompt in which the template has written one call.
pub struct SampleCall<'a> {
    pub prompt: &'a str,
    /// Where the text of an ordinary answer would begin in the prompt.
    pub answer_start: usize,
    /// The call as the template got it.
    pub call: &'a Value,
}

impl SampleCall<'_> {
    fn is_read_by(&self, dialect: &Dialect) -> bool {
        let is_read_from = |start: usize| {
            let mut cursor = Cursor::new(&self.prompt[start..], TextEnd::Whole, &[]);
            // Some templates leave out the marker after the last call.
            (dialect.read)(&mut cursor).ok();
            cursor.into_calls().iter().any(|call| {
                call.name == self.call["function"]["name"]
                    && serde_json::from_str(&call.arguments)
                        .is_ok_and(|read: Value| read == self.call["function"]["arguments"])
            })
        };
        if dialect.unmarked_call.is_some() {
            return is_read_from(self.answer_start);
        }
        self.prompt.char_indices().any(|(start, _)| is_read_from(start))
    }
}

#[derive(Clone)]
pub struct ToolStyle {
    pub(super) dialect: &'static Dialect,
    /// The format's markers that are a single token, with their ids.
    markers: Vec<(&'static str, u32)>,
}

impl ToolStyle {
    /// Returns the format of the template with this `source`, or `None` if the template has a format that we can't
    /// read. A template that has neither tools nor calls gets the tagged format.
    pub fn find(
        source: &str,
        lists_tools: bool,
        sample: Option<SampleCall>,
        marker_id: impl Fn(&str) -> Option<u32>,
    ) -> Option<Self> {
        let mut mentioned =
            DIALECTS.iter().copied().filter(|dialect| dialect.signs.iter().all(|sign| source.contains(sign)));
        let own = match &sample {
            // Several families use the same marker for different formats, so the sample decides. A template that only
            // prints the call as it got it shows no format.
            Some(sample) if !sample.prompt.contains(&python_style_json(sample.call)) => {
                mentioned.find(|dialect| sample.is_read_by(dialect))
            }
            _ => mentioned.next(),
        };
        // Our own list of the tools has to show the model how to call one.
        let own = own.filter(|dialect| lists_tools || dialect.write.is_some());
        let dialect = own.or((!lists_tools && sample.is_none()).then_some(&TAGGED))?;
        let markers = dialect.markers.iter().filter_map(|&text| Some((text, marker_id(text)?))).collect();
        Some(Self { dialect, markers })
    }

    pub fn marker_ids(&self) -> Vec<u32> {
        self.markers.iter().map(|&(_, id)| id).collect()
    }

    /// Writes earlier calls as the model would, for a template that leaves them out. Each has a name and arguments.
    pub fn write_calls(&self, functions: &[&Value]) -> Option<String> {
        self.dialect.write.map(|write| write(functions))
    }

    /// Returns the text that tells a model of `tools`, for a template that leaves them out.
    pub fn instructions(&self, tools: &[Value], tags_results: bool) -> String {
        let listed = Vec::from_iter(tools.iter().map(|tool| python_style_json(&tool["function"]))).join("\n");
        let example = json!({"name": "function_name", "arguments": {"argument_name": "value"}});
        let call = self.write_calls(&[&example]).unwrap_or_default();
        let results =
            if tags_results { "\nIts result will come back between <tool_response> and </tool_response>." } else { "" };
        format!(
            "You can call these functions:\n<tools>\n{listed}\n</tools>\nTo call one, write its name and arguments as \
             JSON in this form:\n{call}{results}"
        )
    }

    /// Returns a grammar that accepts calls of `tools`, or the `answer`. An error names the part of a tool's schema
    /// that this format can't enforce.
    pub fn grammar(&self, tools: &[Tool], is_parallel: bool, answer: Answer) -> Result<Source, String> {
        let dialect = self.dialect;
        let openers = if matches!(answer, Answer::Text) { dialect.openers } else { &[] };
        let mut rules = Rules::new(&self.markers, is_parallel, openers);
        if let Answer::Json(json) = &answer {
            rules.answer_spacing = Some(json.spacing.clone());
        }
        let calls = (dialect.calls)(&rules, tools)?;
        let after_header =
            |body| rules.sequence(dialect.answer_header.iter().map(|text| rules.text(text)).chain([body]));
        let branches = match (answer, dialect.unmarked_call) {
            (Answer::None, _) => vec![calls],
            (Answer::Json(json), _) => vec![calls, after_header(rules.answer(json))],
            (Answer::Text, _) if !openers.is_empty() => {
                vec![rules.sequence([rules.optional(calls), rules.text_without_calls()])]
            }
            (Answer::Text, Some(call_regex)) => {
                let tag = rules.optional(rules.text(dialect.markers[0]));
                vec![rules.sequence([tag, calls]), rules.optional(rules.add(FrameRule::TextExcept(call_regex(tools))))]
            }
            (Answer::Text, None) => vec![calls, after_header(rules.add(FrameRule::Regex("(?s:.*)".to_owned())))],
        };
        Ok(rules.finish(&branches))
    }
}
