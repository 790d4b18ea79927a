//! A cursor for parsing a tool call from text that may still be incomplete.

use super::call::{KnownTool, ToolCall};

/// This leaves room for a namespace before the longest name that a request may have.
const MAX_NAME_BYTES: usize = 512;

pub enum Stuck {
    /// The text may become a call once more of it arrives.
    Unfinished,
    Malformed,
}

pub type Step<T = ()> = Result<T, Stuck>;

#[derive(Clone, Copy, PartialEq)]
pub enum TextEnd {
    /// More text may arrive.
    Open,
    /// The model or a stop string ended the text.
    Whole,
    /// The text was cut off, for example by the token limit.
    Cut,
}

/// What comes before a place in a reply's text.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Place {
    #[default]
    Start,
    AfterContent,
    AfterCall,
}

/// Parses a call and writes its arguments as JSON along the way. Parsing a longer text only ever appends to the
/// arguments, so they can be streamed.
#[derive(Clone)]
pub struct Cursor<'a> {
    pub rest: &'a str,
    /// The text from the end of what `arguments` stands for.
    unwritten: &'a str,
    /// The text from the end of the last finished call.
    after_calls: &'a str,
    pub end: TextEnd,
    pub place: Place,
    tools: &'a [KnownTool],
    /// Whether a grammar would have taken this text for content. It then may not call a tool whose schema is enforced.
    pub is_unchecked: bool,
    calls: Vec<ToolCall>,
    name: Option<String>,
    pub arguments: String,
}

fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || "_-.:/".contains(letter)
}

impl<'a> Cursor<'a> {
    pub(super) fn new(rest: &'a str, end: TextEnd, tools: &'a [KnownTool]) -> Self {
        Self {
            rest,
            unwritten: rest,
            after_calls: rest,
            end,
            place: Place::Start,
            tools,
            is_unchecked: false,
            calls: Vec::new(),
            name: None,
            arguments: String::new(),
        }
    }

    /// Returns a cursor for looking ahead at `rest`, which has no calls of its own.
    pub fn at(&self, rest: &'a str) -> Self {
        Self::new(rest, self.end, &[])
    }

    /// Skips white space and then `text`, or fails if `text` doesn't come next.
    pub fn take(&mut self, text: &str) -> Step {
        let next = self.rest.trim_ascii_start();
        match next.strip_prefix(text) {
            Some(rest) => {
                self.rest = rest;
                Ok(())
            }
            None if text.starts_with(next) => Err(Stuck::Unfinished),
            None => Err(Stuck::Malformed),
        }
    }

    pub fn takes(&mut self, text: &str) -> Step<bool> {
        match self.take(text) {
            Err(Stuck::Malformed) => Ok(false),
            other => other.map(|()| true),
        }
    }

    /// Skips white space, and returns the next character without consuming it.
    pub fn peek(&mut self) -> Step<char> {
        let next = self.rest.trim_ascii_start();
        let letter = next.chars().next().ok_or(Stuck::Unfinished)?;
        self.rest = next;
        Ok(letter)
    }

    /// Skips white space, and reads a name, a number or a constant.
    pub fn word(&mut self) -> Step<&'a str> {
        let next = self.rest.trim_ascii_start();
        let word = |letter: char| letter.is_alphanumeric() || "_-+.$@".contains(letter);
        let (text, rest) = next.split_at(next.find(|letter| !word(letter)).ok_or(Stuck::Unfinished)?);
        self.rest = rest;
        Ok(text)
    }

    /// Returns the text up to `end`, and skips both.
    pub fn until(&mut self, end: &str) -> Step<&'a str> {
        let (text, rest) = self.rest.split_once(end).ok_or(Stuck::Unfinished)?;
        self.rest = rest;
        Ok(text)
    }

    pub fn is_at_end(&self) -> bool {
        self.end != TextEnd::Open && self.rest.trim_ascii().is_empty()
    }

    /// Skips a call's closing marker. The marker may be missing at the end of the text, because a stop string may have
    /// removed it.
    pub fn close(&mut self, marker: &str) -> Step {
        if self.is_at_end() { Ok(()) } else { self.take(marker) }
    }

    /// Skips white space, and reads a text that could be a tool's name.
    pub fn name_text(&mut self) -> Step<&'a str> {
        let next = self.rest.trim_ascii_start();
        let length = next.find(|letter| !is_in_name(letter)).unwrap_or(next.len());
        if length > MAX_NAME_BYTES {
            return Err(Stuck::Malformed);
        }
        if length == next.len() {
            return Err(Stuck::Unfinished);
        }
        self.rest = &next[length..];
        Ok(&next[..length])
    }

    /// Sets the name of the call, and returns its tool if the request has that tool. A call of an unknown tool is still
    /// a call, so that the client can tell the model its mistake.
    pub(super) fn set_name(&mut self, name: &str) -> Step<Option<&'a KnownTool>> {
        let tool = self.tools.iter().find(|tool| tool.name == name);
        let is_allowed = match tool {
            Some(tool) => !(tool.is_enforced && self.is_unchecked),
            // A grammar lets the model call only known tools, so this text is part of an answer.
            None if self.tools.iter().any(|tool| tool.is_enforced) => false,
            None => (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_in_name),
        };
        if self.name.is_some() || !is_allowed {
            return Err(Stuck::Malformed);
        }
        self.name = Some(name.to_owned());
        Ok(tool)
    }

    /// Reads the tool's name, and does what [`Self::set_name`] does.
    pub(super) fn name(&mut self) -> Step<Option<&'a KnownTool>> {
        let name = self.name_text()?;
        self.set_name(name)
    }

    /// Returns true if the last finished call is of one of the request's tools.
    pub fn has_called_known_tool(&self) -> bool {
        self.calls.last().is_some_and(|call| self.tools.iter().any(|tool| tool.name == call.name))
    }

    /// Appends the JSON for the text that has been read since the last write.
    pub fn write(&mut self, json: &str) {
        self.arguments.push_str(json);
        self.unwritten = self.rest;
    }

    pub fn finish_call(&mut self) -> Step {
        let name = self.name.take().ok_or(Stuck::Malformed)?;
        self.calls.push(ToolCall { name, arguments: std::mem::take(&mut self.arguments), ..ToolCall::default() });
        self.unwritten = self.rest;
        self.after_calls = self.rest;
        Ok(())
    }

    /// Returns the calls so far, and the one that is being read if it has its name and its arguments have begun.
    pub fn into_calls(mut self) -> Vec<ToolCall> {
        if !self.arguments.is_empty() {
            self.finish_call().ok();
        }
        self.calls
    }

    /// Returns the text that is in none of [`Self::into_calls`].
    pub fn unclaimed(&self) -> &'a str {
        if self.name.is_some() && !self.arguments.is_empty() { self.unwritten } else { self.after_calls }
    }

    /// Returns true in the middle of a named call's arguments.
    pub fn is_in_arguments(&self) -> bool {
        let is_whole = || serde_json::from_str::<serde::de::IgnoredAny>(&self.arguments).is_ok();
        self.name.is_some() && !self.arguments.is_empty() && !is_whole()
    }
}
