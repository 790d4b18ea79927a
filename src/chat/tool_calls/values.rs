//! Parses the values in a tool call, tolerating the mistakes that models commonly make, and writes them as JSON.

use serde_json::Value;

use super::cursor::{Cursor, Step, Stuck, TextEnd};

/// Values in a call are nested at most this deep, as in a request.
const MAX_DEPTH: usize = 60;

#[derive(Clone, Copy, PartialEq)]
pub enum Notation {
    /// JSON, whose white space is kept.
    Json,
    Python,
    /// A string may also be raw text between two copies of this marker.
    Marked(&'static str),
}

/// Parses a whole text as JSON, or as one of Python's `True`, `False` and `None`.
pub fn scalar(text: &str) -> Option<Value> {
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

impl Cursor<'_> {
    pub fn write_escaped(&mut self, text: &str) {
        let json = Value::from(text).to_string();
        self.write(&json[1..json.len() - 1]);
    }

    pub fn write_key(&mut self, key: &str) {
        self.write(&format!("{}: ", Value::from(key)));
    }

    /// Returns the text before `end`, and whether `end` has arrived. If it hasn't, any suffix that could be the start
    /// of `end` is left out.
    pub fn before(&self, end: &str) -> (&str, bool) {
        if let Some((text, _)) = self.rest.split_once(end) {
            return (text, true);
        }
        let without_partial_end = (1..end.len()).rev().find_map(|bytes| self.rest.strip_suffix(&end[..bytes]));
        (without_partial_end.unwrap_or(self.rest), false)
    }

    fn quoted(&mut self, quote: char) -> Step {
        self.rest = &self.rest[1..];
        self.write("\"");
        loop {
            let plain = self
                .rest
                .find(|letter| [quote, '"', '\\'].contains(&letter) || letter < ' ')
                .unwrap_or(self.rest.len());
            self.arguments.push_str(&self.rest[..plain]);
            self.rest = &self.rest[plain..];
            let rest = self.rest;
            let letter = self.rest.chars().next().ok_or(Stuck::Unfinished)?;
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
            let text = self.before(mark).0.to_owned();
            self.write("\"");
            self.write_escaped(&text);
            self.until(mark)?;
            self.write("\"");
            return Ok(true);
        }
        match self.peek()? {
            quote @ ('"' | '\'') => self.quoted(quote).map(|()| true),
            _ => Ok(false),
        }
    }

    /// Reads a string or a bare word, without writing it.
    fn text(&mut self) -> Step<String> {
        let arguments = std::mem::take(&mut self.arguments);
        let is_string = self.string(Notation::Json);
        let json = std::mem::replace(&mut self.arguments, arguments);
        if is_string? {
            serde_json::from_str(&json).map_err(|_| Stuck::Malformed)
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

    fn member(&mut self, notation: Notation, depth: usize) -> Step {
        if !self.string(notation)? {
            let key = self.word()?;
            if key.is_empty() {
                return Err(Stuck::Malformed);
            }
            self.write(&format!("\"{key}\""));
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
                    let name = self.text()?;
                    self.name(&name)?;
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

    /// Reads a JSON list of one or more such calls. Returns whether all had arguments.
    pub fn json_calls(&mut self) -> Step<bool> {
        self.take("[")?;
        let mut have_arguments = true;
        loop {
            have_arguments &= self.json_call()?;
            let has_comma = self.takes(",")?;
            if self.takes("]")? {
                return Ok(have_arguments);
            }
            if !has_comma {
                return Err(Stuck::Malformed);
            }
        }
    }
}
