//! Parses the values in a tool call, tolerating the mistakes that models commonly make, and writes them as JSON.

use serde_json::Value;

use super::cursor::{Cursor, Step, Stuck, TextEnd};

/// Values in a call are nested at most this deep, as in a request.
const MAX_DEPTH: usize = 60;
const MAX_KEY_BYTES: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Notation {
    /// JSON, whose white space is kept.
    Json,
    Python,
    /// A string may also be raw text between two copies of this marker.
    Marked(&'static str),
}

/// Parses a whole text as JSON, or as one of Python's `True`, `False` and `None`.
fn scalar(text: &str) -> Option<Value> {
    match text {
        "True" | "False" => Some((text == "True").into()),
        "None" => Some(Value::Null),
        _ => serde_json::from_str(text).ok(),
    }
}

/// Returns the length of the escape sequence that `text` begins with, or `None` if it is not a valid JSON escape.
fn escape_bytes(text: &str) -> Step<Option<usize>> {
    for bytes in [2, 6, 12] {
        let Some(escape) = text.get(..bytes) else {
            return if text.len() < bytes { Err(Stuck::Unfinished) } else { Ok(None) };
        };
        if serde_json::from_str::<String>(&format!("\"{escape}\"")).is_ok() {
            return Ok(Some(bytes));
        }
        if !escape.starts_with(r"\u") {
            break;
        }
    }
    Ok(None)
}

/// Decodes an escape sequence that Python has and JSON lacks, if `text` begins with one. Also returns its length.
fn python_escape(text: &str) -> Step<Option<(char, usize)>> {
    let bytes = match text.as_bytes() {
        [b'\\', b'a', ..] => return Ok(Some(('\x07', 2))),
        [b'\\', b'v', ..] => return Ok(Some(('\x0b', 2))),
        [b'\\', b'x', ..] => 4,
        [b'\\', b'U', ..] => 10,
        _ => return Ok(None),
    };
    if !text.bytes().take(bytes).skip(2).all(|byte| byte.is_ascii_hexdigit()) {
        return Ok(None);
    }
    let digits = text.get(2..bytes).ok_or(Stuck::Unfinished)?;
    Ok(u32::from_str_radix(digits, 16).ok().and_then(char::from_u32).map(|letter| (letter, bytes)))
}

/// Returns the text before `end`, and whether `end` has arrived. If it hasn't, any suffix that could be the start of
/// `end` is left out. `end` must be ASCII.
pub fn before<'a>(text: &'a str, end: &str) -> (&'a str, bool) {
    if let Some((text, _)) = text.split_once(end) {
        return (text, true);
    }
    let without_partial_end = (1..end.len()).rev().find_map(|bytes| text.strip_suffix(&end[..bytes]));
    (without_partial_end.unwrap_or(text), false)
}

impl Cursor<'_> {
    pub fn write_escaped(&mut self, text: &str) {
        let json = Value::from(text).to_string();
        self.write(&json[1..json.len() - 1]);
    }

    pub fn write_key(&mut self, key: &str) {
        self.write(&format!("{}: ", Value::from(key)));
    }

    /// Writes the text up to `end` as a string, and skips both. Any text that can't be the start of `end` is written at
    /// once, so that it can be streamed.
    pub fn raw_string(&mut self, end: &str) -> Step {
        self.write("\"");
        let (text, is_whole) = before(self.rest, end);
        self.rest = &self.rest[text.len()..];
        self.write_escaped(text);
        if !is_whole {
            return Err(Stuck::Unfinished);
        }
        self.rest = &self.rest[end.len()..];
        self.write("\"");
        Ok(())
    }

    fn quoted(&mut self, quote: char, notation: Notation) -> Step {
        self.rest = &self.rest[1..];
        self.write("\"");
        loop {
            let plain = self
                .rest
                .find(|letter| [quote, '"', '\\'].contains(&letter) || letter < ' ')
                .unwrap_or(self.rest.len());
            let (text, rest) = self.rest.split_at(plain);
            self.rest = rest;
            self.write(text);
            let letter = self.rest.chars().next().ok_or(Stuck::Unfinished)?;
            if notation == Notation::Python
                && let Some((decoded, bytes)) = python_escape(rest)?
            {
                self.rest = &rest[bytes..];
                self.write_escaped(&decoded.to_string());
                continue;
            }
            let escape = if letter == '\\' { escape_bytes(rest)? } else { None };
            self.rest = &rest[escape.unwrap_or(1)..];
            match escape {
                Some(bytes) => self.write(&rest[..bytes]),
                None if letter == quote => break,
                None if rest.starts_with(r"\'") => {
                    self.rest = &rest[2..];
                    self.write("'");
                }
                None => self.write_escaped(&rest[..1]),
            }
        }
        self.write("\"");
        Ok(())
    }

    /// Returns false if no string comes next.
    fn string(&mut self, notation: Notation) -> Step<bool> {
        if let Notation::Marked(mark) = notation
            && self.takes(mark)?
        {
            return self.raw_string(mark).map(|()| true);
        }
        match self.peek()? {
            quote @ ('"' | '\'') => self.quoted(quote, notation).map(|()| true),
            _ => Ok(false),
        }
    }

    /// Reads a string or a bare word, without writing it.
    fn text(&mut self) -> Step<String> {
        let mut ahead = self.at(self.rest);
        if ahead.string(Notation::Json)? {
            self.rest = ahead.rest;
            serde_json::from_str(&ahead.arguments).map_err(|_| Stuck::Malformed)
        } else {
            self.word().map(str::to_owned)
        }
    }

    /// Reads comma-separated items up to `end`, and writes them followed by `written_end`. It tolerates a trailing
    /// comma, a missing comma at the end of a line, and a missing `end` before a closing tag.
    pub fn items(
        &mut self,
        [end, written_end]: [&str; 2],
        notation: Notation,
        mut item: impl FnMut(&mut Self) -> Step,
    ) -> Step {
        let mut is_first = true;
        loop {
            let before = self.rest;
            let has_comma = !is_first && self.takes(",")?;
            let has_end = self.takes(end)?;
            let is_over = has_end || (self.peek()? == '<' && self.rest.get(..2).ok_or(Stuck::Unfinished)? == "</");
            let gap = &before[..before.len() - self.rest.len()];
            if !(is_over || is_first || has_comma || gap.contains('\n')) {
                return Err(Stuck::Malformed);
            }
            let is_well_formed = if is_over { has_end && !has_comma } else { is_first || has_comma };
            // Well-formed JSON keeps the model's own white space.
            let punctuation = if notation == Notation::Json && is_well_formed {
                gap
            } else if is_over {
                written_end
            } else if is_first {
                ""
            } else {
                ", "
            };
            self.write(punctuation);
            if is_over {
                return Ok(());
            }
            item(self)?;
            is_first = false;
        }
    }

    /// Reads a key that has no quotes. It may have nearly any character, so it runs to the first colon before a value.
    fn bare_key(&mut self, string_mark: &str) -> Step<String> {
        let text = self.rest;
        for (offset, letter) in text.char_indices() {
            if offset > MAX_KEY_BYTES || "<{}\n".contains(letter) {
                return Err(Stuck::Malformed);
            }
            if letter != ':' {
                continue;
            }
            let mut ahead = self.at(&text[offset + 1..]);
            if ahead.takes(string_mark)?
                || "{[\"'".contains(ahead.peek()?)
                || (scalar(ahead.word()?).is_some() && ",}<".contains(ahead.peek()?))
            {
                self.rest = &text[offset..];
                return Ok(text[..offset].to_owned());
            }
        }
        Err(Stuck::Unfinished)
    }

    fn member(&mut self, notation: Notation, depth: usize) -> Step {
        if !self.string(notation)? {
            let key =
                if let Notation::Marked(mark) = notation { self.bare_key(mark)? } else { self.word()?.to_owned() };
            if key.is_empty() {
                return Err(Stuck::Malformed);
            }
            self.write(&Value::from(key).to_string());
        }
        let before = self.rest;
        self.take(":")?;
        self.peek()?;
        self.write(if notation == Notation::Json { &before[..before.len() - self.rest.len()] } else { ": " });
        self.value(notation, depth + 1)
    }

    pub fn value(&mut self, notation: Notation, depth: usize) -> Step {
        if depth > MAX_DEPTH {
            Err(Stuck::Malformed)
        } else if self.string(notation)? {
            Ok(())
        } else if self.takes("{")? {
            self.write("{");
            self.items(["}"; 2], notation, |cursor| cursor.member(notation, depth))
        } else if self.takes("[")? {
            self.write("[");
            self.items(["]"; 2], notation, |cursor| cursor.value(notation, depth + 1))
        } else {
            let word = self.word()?;
            let value = scalar(word).ok_or(Stuck::Malformed)?;
            self.write(&if value.is_number() { word.to_owned() } else { value.to_string() });
            Ok(())
        }
    }

    /// Reads a call's arguments, which are a JSON object. Some models write the object as a string, or write null.
    pub fn json_arguments(&mut self) -> Step {
        if self.peek()? == '{' {
            return self.value(Notation::Json, 0);
        }
        let text = self.text()?;
        let mut inner =
            Cursor::new(if ["null", "None"].contains(&text.as_str()) { "{}" } else { &text }, TextEnd::Whole, &[]);
        if !(matches!(inner.peek(), Ok('{')) && inner.value(Notation::Json, 0).is_ok() && inner.is_at_end()) {
            return Err(Stuck::Malformed);
        }
        self.write(&inner.arguments);
        Ok(())
    }

    /// Reads a call that is a JSON object with a name and arguments. Returns whether it had the arguments.
    pub fn json_call(&mut self) -> Step<bool> {
        self.take("{")?;
        let mut has_arguments = false;
        loop {
            let key = self.text()?;
            self.take(":")?;
            match key.as_str() {
                "name" => {
                    let is_quoted = "\"'".contains(self.peek()?);
                    let name = self.text()?;
                    // A bare word such as `null` is no name, unless a tool has it.
                    if self.set_name(&name)?.is_none() && !is_quoted {
                        return Err(Stuck::Malformed);
                    }
                }
                "arguments" | "parameters" if !std::mem::replace(&mut has_arguments, true) => self.json_arguments()?,
                "id" | "type" => drop(self.text()?),
                // Treating this object as a call would lose the unknown key. Also, in Llama's format an ordinary JSON
                // answer begins just like a call, and only its keys tell the two apart.
                _ => return Err(Stuck::Malformed),
            }
            // The last brace may be missing.
            if self.end == TextEnd::Whole && self.is_at_end() && has_arguments {
                break;
            }
            let has_comma = self.takes(",")?;
            if self.takes("}")? || (has_arguments && self.peek()? == '<') {
                break;
            }
            if !has_comma {
                return Err(Stuck::Malformed);
            }
        }
        if !has_arguments {
            self.write("{}");
        }
        self.finish_call()?;
        Ok(has_arguments)
    }

    /// Reads a JSON list of one or more such calls.
    pub fn json_calls(&mut self) -> Step {
        self.take("[")?;
        loop {
            self.json_call()?;
            let has_comma = self.takes(",")?;
            if self.takes("]")? {
                return Ok(());
            }
            if !has_comma {
                return Err(Stuck::Malformed);
            }
        }
    }
}
