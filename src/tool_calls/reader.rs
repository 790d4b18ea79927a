//! Finds calls in a reply's text as it grows. What isn't a whole call of a known tool is content.

use super::call::{KnownTools, Tool, ToolCall};
use super::cursor::{Cursor, Stuck};
use super::families::DIALECTS;
use super::format::{ARGS, CALL_ID, CallFormat, PYTHON_TAG, TAG_CLOSE, TAG_OPEN, TOOL_CALLS, ToolStyle};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Place {
    #[default]
    Start,
    AfterContent,
    AfterCall,
}

/// The next stretch of a reply's text, and the calls that it holds.
#[derive(Debug, PartialEq)]
pub struct Reading {
    pub bytes: usize,
    /// The list is empty for content, and for the white space after the last call.
    pub calls: Vec<ToolCall>,
    /// The reader's place at the end of this stretch.
    pub place: Place,
}

#[derive(Clone)]
pub struct CallReader {
    format: CallFormat,
    marker_ids: Vec<u32>,
    tools: KnownTools,
    pub most_calls: usize,
}

impl CallReader {
    pub fn new(style: &ToolStyle, tools: &[Tool], is_parallel: bool) -> Self {
        let most_calls = if is_parallel { usize::MAX } else { 1 };
        Self { format: style.format, marker_ids: style.marker_ids(), tools: KnownTools::new(tools), most_calls }
    }

    /// Returns true if a token that is in no text may still be part of a call.
    pub fn is_marker(&self, id: u32) -> bool {
        self.marker_ids.contains(&id) || matches!(self.format, CallFormat::Family(index) if DIALECTS[index].has_headers)
    }

    /// Reads the stretch that `text` begins with, or returns `None` if it takes more text to tell. `is_last` says that
    /// no more will come.
    pub fn read(&self, text: &str, place: Place, is_last: bool) -> Option<Reading> {
        let content = |bytes| (bytes > 0).then_some(Reading { bytes, calls: Vec::new(), place: Place::AfterContent });
        let (mut cursor, trimmed) = (Cursor(text), text.trim_ascii_start());
        if is_last && place == Place::AfterCall && trimmed.is_empty() {
            return content(text.len()).map(|space| Reading { place, ..space });
        }
        match self.calls(&mut cursor, place, is_last) {
            Ok(calls) => Some(Reading { bytes: text.len() - cursor.0.len(), calls, place: Place::AfterCall }),
            Err(Stuck::Unfinished) if !is_last => None,
            Err(_) if self.format == CallFormat::Bare => content(text.len()),
            Err(_) => {
                // The content runs up to the white space before the next character that could open a call.
                let from = text.ceil_char_boundary(text.len() - trimmed.len() + 1);
                let next = text[from..].find(['<', '[']).map_or(text.len(), |next| from + next);
                content(text[..next].trim_ascii_end().len().max(from))
            }
        }
    }

    fn calls(&self, cursor: &mut Cursor, place: Place, is_last: bool) -> Result<Vec<ToolCall>, Stuck> {
        match self.format {
            CallFormat::Tagged => {
                cursor.take(TAG_OPEN)?;
                let call = cursor.object(&self.tools)?;
                cursor.close(TAG_CLOSE, is_last).map(|()| vec![call])
            }
            CallFormat::Bare if place == Place::AfterContent => Err(Stuck::Malformed),
            CallFormat::Bare => {
                cursor.takes(if place == Place::Start { PYTHON_TAG } else { ";" })?;
                Ok(vec![cursor.object(&self.tools)?])
            }
            CallFormat::Listed => {
                cursor.take(TOOL_CALLS)?;
                cursor.objects(&self.tools)
            }
            CallFormat::Named { .. } => {
                cursor.take(TOOL_CALLS)?;
                let name = cursor.word();
                if cursor.takes(CALL_ID)? {
                    cursor.word();
                }
                cursor.take(ARGS)?;
                Ok(vec![self.tools.call(name, cursor.arguments()?).ok_or(Stuck::Malformed)?])
            }
            CallFormat::Family(index) => (DIALECTS[index].read)(cursor, &self.tools, is_last),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the content and the calls that are read when the text comes `step` characters at a time.
    fn read(format: CallFormat, text: &str, step: usize) -> (String, String) {
        let properties = serde_json::json!({"properties": {"a": {"type": "string"}, "n": {"type": "number"}}});
        let tools =
            KnownTools::new(&["f", "g"].map(|name| Tool { name: name.to_owned(), parameters: properties.clone() }));
        let reader = CallReader { format, marker_ids: Vec::new(), tools, most_calls: 9 };
        let (mut content, mut calls, mut read, mut place) = (String::new(), String::new(), 0, Place::Start);
        let ends = text.char_indices().step_by(step).map(|(end, _)| (end, false)).chain([(text.len(), true)]);
        for (end, is_last) in ends {
            while let Some(reading) = reader.read(&text[read..end], place, is_last) {
                if reading.place == Place::AfterContent {
                    content += &text[read..][..reading.bytes];
                }
                calls.extend(reading.calls.iter().map(|call| format!("{}{} ", call.name, call.arguments)));
                (read, place) = (read + reading.bytes, reading.place);
            }
        }
        assert_eq!(read, text.len());
        (content, calls)
    }

    #[test]
    fn each_format_reads_alike_however_the_text_is_cut() {
        let named = CallFormat::Named { has_id: false };
        let cases = [
            (
                CallFormat::Tagged,
                "é <b>\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"</tool_call>\", \"n\": 1.50}}\n</tool_call>\n\
                 <tool_call>{\"arguments\": \"{\\\"b\\\":1}\", \"name\": \"g\"}</tool_call>\n",
                "é <b>",
                r#"f{"a": "</tool_call>", "n": 1.50} g{"b":1} "#,
            ),
            (CallFormat::Tagged, "<tool_call>{\"name\": \"f\"}</tool_call> Done. ", " Done. ", "f{} "),
            (CallFormat::Tagged, "<tool_call>{\"name\": \"f\"}\n", "", "f{} "),
            (
                CallFormat::Bare,
                r#"<|python_tag|>{"name": "f", "parameters": {"a": 1}}; {"name": "g"}"#,
                "",
                r#"f{"a": 1} g{} "#,
            ),
            (
                CallFormat::Listed,
                r#"[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "x"}, {"name": "g"}]"#,
                "",
                "f{} g{} ",
            ),
            (
                named,
                r#"So[TOOL_CALLS]f[ARGS]{"a": [1]}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}"#,
                "So",
                r#"f{"a": [1]} g{} "#,
            ),
        ];
        for (format, text, content, calls) in cases {
            for step in [1, 2, 7, 999] {
                assert_eq!(read(format, text, step), (content.to_owned(), calls.to_owned()), "{text} by {step}");
            }
        }
    }

    /// But for the last of each family, the texts are what its published template writes for these calls.
    #[test]
    fn each_familys_own_format_gives_json() {
        let both = r#"f{"a": "1\"\nt", "b": true, "l": [1, "x"], "n": 1.5, "o": {"k": "v"}, "z": null} g{} "#;
        let cases = [
            (
                "<function=",
                "<tool_call>\n<function=f>\n<parameter=a>\n1\"\nt\n</parameter>\n<parameter=b>\nTrue\n</parameter>\n\
                 <parameter=l>\n[1, \"x\"]\n</parameter>\n<parameter=n>\n1.5\n</parameter>\n<parameter=o>\n{\"k\": \"v\"}\n\
                 </parameter>\n<parameter=z>\nNone\n</parameter>\n</function>\n</tool_call>\n\
                 <tool_call>\n<function=g>\n</function>\n</tool_call>",
                both,
            ),
            (
                "<function=",
                "<tool_call><function=f><parameter=a>\n 12\n\n</parameter></function>",
                r#"f{"a": " 12\n"} "#,
            ),
            (
                "<|tool_call>",
                "<|tool_call>call:f{a:<|\"|>1\"\nt<|\"|>,b:true,l:[1,<|\"|>x<|\"|>],n:1.5,o:{k:<|\"|>v<|\"|>},z:None}\
                 <tool_call|><|tool_call>call:g{}<tool_call|>",
                both,
            ),
            ("<|tool_call>", r#"<|tool_call>call:f{o:{"k": ["v"]}}<tool_call|>"#, r#"f{"o": {"k": ["v"]}} "#),
            (
                "<function_calls>",
                "<function_calls>f(a=\"1\\\"\\nt\", b=true, l=[1, \"x\"], n=1.5, o={\"k\": \"v\"}, z=null)\ng()</function_calls>",
                both,
            ),
            (
                "<function_calls>",
                r"<function_calls>f(a='it\'s', l=[True, None])</function_calls>",
                r#"f{"a": "it's", "l": [true, null]} "#,
            ),
            (
                "<|channel|>",
                r#"<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{"n": 1}<|call|>"#,
                r#"f{"n": 1} "#,
            ),
            ("<|channel|>", r#"<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}"#, "g{} "),
            (
                "<|tool_call|>",
                r#"<|tool_call|>[{"name": "f", "arguments": {"n": 1}}, {"name": "g"}]"#,
                r#"f{"n": 1} g{} "#,
            ),
        ];
        for (sign, text, calls) in cases {
            let format = CallFormat::Family(DIALECTS.iter().position(|dialect| dialect.signs[0] == sign).unwrap());
            for step in [1, 2, 7, 999] {
                assert_eq!(
                    read(format, &format!("So\n{text}"), step),
                    ("So".to_owned(), calls.to_owned()),
                    "{text} by {step}"
                );
                let (unknown, cut) = (
                    ["=", ":", ">", ".", "\"", "\n"].iter().fold(text.to_owned(), |text, before| {
                        text.replace(&format!("{before}f"), &format!("{before}fh"))
                            .replace(&format!("{before}g"), &format!("{before}gh"))
                    }),
                    &text[..text.len() / 2 - 12],
                );
                for text in [&unknown, cut] {
                    assert_eq!(read(format, text, step), (text.to_owned(), String::new()), "{text} by {step}");
                }
            }
        }
    }

    #[test]
    fn what_is_no_call_stays_content_to_the_last_byte() {
        let cases = [
            (CallFormat::Tagged, "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": }}\n</tool_call>\n"),
            (CallFormat::Tagged, "<tool_call>{\"name\": \"unknown\"}</tool_call>"),
            (CallFormat::Tagged, "<tool_call>{\"name\": \"f\", \"arguments\": [1]}</tool_call>"),
            (CallFormat::Tagged, " a <tool_call>{\"name\": \"f\", \"argum"),
            (CallFormat::Tagged, " \n"),
            (CallFormat::Bare, r#"{"name": "f", "age": 3}"#),
            (CallFormat::Bare, r#"Call {"name": "f"}"#),
            (CallFormat::Listed, r#"[TOOL_CALLS][{"name": "f"}, 3]"#),
        ];
        for (format, text) in cases {
            [1, 3, 999]
                .into_iter()
                .for_each(|step| assert_eq!(read(format, text, step), (text.to_owned(), String::new())));
        }
    }
}
