//! Finds calls in a reply's text as it grows. What isn't a whole call of a known tool is content.

use serde_json::Value;

use super::format::{ARGS, CALL_ID, CallFormat, PYTHON_TAG, TAG_CLOSE, TAG_OPEN, TOOL_CALLS, Tool, ToolStyle};

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    /// The call's index among the calls of its choice.
    pub index: usize,
    pub name: String,
    /// The arguments as a JSON object, exactly as the model wrote it.
    pub arguments: String,
}

impl ToolCall {
    /// Derives the call's id from `reply`, a hash of what determines the reply, so that a seeded request repeats its
    /// ids too.
    pub fn id(&self, reply: u64) -> String {
        short_id(xxhash_rust::xxh3::xxh3_64_with_seed(&(self.index as u64).to_le_bytes(), reply))
    }
}

/// Turns a hash into nine letters and digits, an id that every family's template accepts back.
pub(super) fn short_id(hash: u64) -> String {
    const LETTERS: &[u8; 62] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    (0..9).map(|place| char::from(LETTERS[(hash / 62_u64.pow(place) % 62) as usize])).collect()
}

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

enum Stuck {
    /// The text may become a call once more of it arrives.
    Unfinished,
    Malformed,
}

struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    /// Skips white space and then `text`, or fails if `text` doesn't come next.
    fn take(&mut self, text: &str) -> Result<(), Stuck> {
        let next = self.0.trim_ascii_start();
        self.0 =
            next.strip_prefix(text).ok_or(if text.starts_with(next) { Stuck::Unfinished } else { Stuck::Malformed })?;
        Ok(())
    }

    fn takes(&mut self, text: &str) -> Result<bool, Stuck> {
        match self.take(text) {
            Err(Stuck::Malformed) => Ok(false),
            other => other.map(|()| true),
        }
    }

    fn word(&mut self) -> &'a str {
        let next = self.0.trim_ascii_start();
        self.0 = next.trim_start_matches(|letter: char| !letter.is_whitespace() && !"[{".contains(letter));
        &next[..next.len() - self.0.len()]
    }

    fn json(&mut self) -> Result<(Value, &'a str), Stuck> {
        let mut values = serde_json::Deserializer::from_str(self.0).into_iter();
        let value = values.next().ok_or(Stuck::Unfinished)?;
        let value = value.map_err(|error| if error.is_eof() { Stuck::Unfinished } else { Stuck::Malformed })?;
        let text;
        (text, self.0) = self.0.split_at(values.byte_offset());
        Ok((value, text.trim_ascii_start()))
    }

    /// Reads a call's arguments, which are a JSON object. Some models write the object as a string.
    fn arguments(&mut self) -> Result<String, Stuck> {
        match self.json()? {
            (Value::Object(_), text) => Ok(text.to_owned()),
            (Value::String(text), _) if matches!(serde_json::from_str(&text), Ok(Value::Object(_))) => Ok(text),
            _ => Err(Stuck::Malformed),
        }
    }
}

#[derive(Clone)]
pub struct CallReader {
    format: CallFormat,
    marker_ids: Vec<u32>,
    names: Vec<String>,
    pub most_calls: usize,
}

impl CallReader {
    pub fn new(style: &ToolStyle, tools: &[Tool], is_parallel: bool) -> Self {
        let (names, most_calls) =
            (tools.iter().map(|tool| tool.name.clone()).collect(), if is_parallel { usize::MAX } else { 1 });
        Self { format: style.format, marker_ids: style.marker_ids(), names, most_calls }
    }

    pub fn is_marker(&self, id: u32) -> bool {
        self.marker_ids.contains(&id)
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
                let call = self.object(cursor)?;
                // A stop string may have taken the closing tag.
                if !(is_last && cursor.0.trim_ascii().is_empty()) {
                    cursor.take(TAG_CLOSE)?;
                }
                Ok(vec![call])
            }
            CallFormat::Bare if place == Place::AfterContent => Err(Stuck::Malformed),
            CallFormat::Bare => {
                cursor.takes(if place == Place::Start { PYTHON_TAG } else { ";" })?;
                Ok(vec![self.object(cursor)?])
            }
            CallFormat::Listed => {
                cursor.take(TOOL_CALLS)?;
                cursor.take("[")?;
                let mut calls = vec![self.object(cursor)?];
                while cursor.takes(",")? {
                    calls.push(self.object(cursor)?);
                }
                cursor.take("]").map(|()| calls)
            }
            CallFormat::Named { .. } => {
                cursor.take(TOOL_CALLS)?;
                let name = cursor.word();
                if cursor.takes(CALL_ID)? {
                    cursor.word();
                }
                cursor.take(ARGS)?;
                Ok(vec![self.call(Some(name), cursor.arguments()?)?])
            }
        }
    }

    fn object(&self, cursor: &mut Cursor) -> Result<ToolCall, Stuck> {
        let (mut name, mut arguments) = (Value::Null, "{}".to_owned());
        cursor.take("{")?;
        loop {
            let (key, _) = cursor.json()?;
            cursor.take(":")?;
            match key.as_str() {
                Some("name") => name = cursor.json()?.0,
                Some("arguments" | "parameters") => arguments = cursor.arguments()?,
                Some("id" | "type") => drop(cursor.json()?),
                // Any other key would be lost in a call. Also, in Llama's format any JSON answer begins as a call does.
                _ => return Err(Stuck::Malformed),
            }
            if !cursor.takes(",")? {
                cursor.take("}")?;
                return self.call(name.as_str(), arguments);
            }
        }
    }

    fn call(&self, name: Option<&str>, arguments: String) -> Result<ToolCall, Stuck> {
        let name = self.names.iter().find(|known| Some(known.as_str()) == name).ok_or(Stuck::Malformed)?;
        Ok(ToolCall { index: 0, name: name.clone(), arguments })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the content and the calls that are read when the text comes `step` characters at a time.
    fn read(format: CallFormat, text: &str, step: usize) -> (String, String) {
        let reader = CallReader { format, marker_ids: Vec::new(), names: vec!["f".into(), "g".into()], most_calls: 9 };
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
