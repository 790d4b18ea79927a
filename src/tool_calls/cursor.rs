//! Reads the parts of a call from a text that may not have all of it yet.

use serde_json::Value;

use super::call::{KnownTools, ToolCall};

/// Values in a call are nested at most this deep, as in JSON.
pub const MAX_DEPTH: usize = 128;

pub enum Stuck {
    /// The text may become a call once more of it arrives.
    Unfinished,
    Malformed,
}

pub struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    /// Skips white space and then `text`, or fails if `text` doesn't come next.
    pub fn take(&mut self, text: &str) -> Result<(), Stuck> {
        let next = self.0.trim_ascii_start();
        self.0 =
            next.strip_prefix(text).ok_or(if text.starts_with(next) { Stuck::Unfinished } else { Stuck::Malformed })?;
        Ok(())
    }

    pub fn takes(&mut self, text: &str) -> Result<bool, Stuck> {
        match self.take(text) {
            Err(Stuck::Malformed) => Ok(false),
            other => other.map(|()| true),
        }
    }

    pub fn word(&mut self) -> &'a str {
        let next = self.0.trim_ascii_start();
        self.0 = next.trim_start_matches(|letter: char| !letter.is_whitespace() && !"[{".contains(letter));
        &next[..next.len() - self.0.len()]
    }

    /// Returns the text up to `end`, and skips both.
    pub fn until(&mut self, end: &str) -> Result<&'a str, Stuck> {
        let text;
        (text, self.0) = self.0.split_once(end).ok_or(Stuck::Unfinished)?;
        Ok(text)
    }

    /// Skips white space, and returns the text up to the next of `ends`, which is still to be read.
    pub fn name(&mut self, ends: &[char]) -> Result<&'a str, Stuck> {
        let next = self.0.trim_ascii_start();
        let name;
        (name, self.0) = next.split_at(next.find(ends).ok_or(Stuck::Unfinished)?);
        Ok(name.trim_ascii_end())
    }

    /// Skips a call's closing marker, which a stop string may have taken if no more text will come.
    pub fn close(&mut self, marker: &str, is_last: bool) -> Result<(), Stuck> {
        if is_last && self.0.trim_ascii().is_empty() { Ok(()) } else { self.take(marker) }
    }

    /// Reads items that commas separate, and then `end`.
    pub fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Result<T, Stuck>) -> Result<Vec<T>, Stuck> {
        let mut items = Vec::new();
        while !self.takes(end)? {
            items.push(item(self)?);
            if !self.takes(",")? {
                return self.take(end).map(|()| items);
            }
        }
        Ok(items)
    }

    /// Reads a number, or a constant as JSON or Python spells it.
    pub fn scalar(&mut self) -> Result<Value, Stuck> {
        scalar(self.name(&[',', ')', ']', '}'])?).ok_or(Stuck::Malformed)
    }

    /// Reads a call that is a JSON object with a name and arguments.
    pub fn object(&mut self, tools: &KnownTools) -> Result<ToolCall, Stuck> {
        let (mut name, mut arguments) = (Value::Null, "{}".to_owned());
        self.take("{")?;
        loop {
            let (key, _) = self.json()?;
            self.take(":")?;
            match key.as_str() {
                Some("name") => name = self.json()?.0,
                Some("arguments" | "parameters") => arguments = self.arguments()?,
                Some("id" | "type") => drop(self.json()?),
                // Any other key would be lost in a call. Also, in Llama's format any JSON answer begins as a call does.
                _ => return Err(Stuck::Malformed),
            }
            if !self.takes(",")? {
                self.take("}")?;
                return tools.call(name.as_str().unwrap_or_default(), arguments).ok_or(Stuck::Malformed);
            }
        }
    }

    /// Reads a JSON list of one or more such calls.
    pub fn objects(&mut self, tools: &KnownTools) -> Result<Vec<ToolCall>, Stuck> {
        self.take("[")?;
        Some(self.list("]", |cursor| cursor.object(tools))?).filter(|calls| !calls.is_empty()).ok_or(Stuck::Malformed)
    }

    pub fn json(&mut self) -> Result<(Value, &'a str), Stuck> {
        let mut values = serde_json::Deserializer::from_str(self.0).into_iter();
        let value = values.next().ok_or(Stuck::Unfinished)?;
        let value = value.map_err(|error| if error.is_eof() { Stuck::Unfinished } else { Stuck::Malformed })?;
        let text;
        (text, self.0) = self.0.split_at(values.byte_offset());
        Ok((value, text.trim_ascii_start()))
    }

    /// Reads a call's arguments, which are a JSON object. Some models write the object as a string.
    pub fn arguments(&mut self) -> Result<String, Stuck> {
        match self.json()? {
            (Value::Object(_), text) => Ok(text.to_owned()),
            (Value::String(text), _) if matches!(serde_json::from_str(&text), Ok(Value::Object(_))) => Ok(text),
            _ => Err(Stuck::Malformed),
        }
    }
}

/// Reads a whole text as JSON, or as a constant that Python spells otherwise.
pub fn scalar(text: &str) -> Option<Value> {
    match text {
        "True" | "False" => Some((text == "True").into()),
        "None" => Some(Value::Null),
        _ => serde_json::from_str(text).ok(),
    }
}
