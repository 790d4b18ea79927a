//! A cursor for parsing a tool call from text that may still be incomplete.

use super::call::{KnownTool, ToolCall};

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

/// Parses a call and writes its arguments as JSON along the way. Parsing a longer text only ever appends to the
/// arguments, so they can be streamed.
#[derive(Clone)]
pub struct Cursor<'a> {
    pub rest: &'a str,
    pub end: TextEnd,
    tools: &'a [KnownTool],
    /// Whether the text is in a format other than the model's own. No grammar has checked such text, so it may not call
    /// a tool whose schema is enforced.
    pub is_foreign: bool,
    calls: Vec<ToolCall>,
    tool: Option<&'a KnownTool>,
    pub arguments: String,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(rest: &'a str, end: TextEnd, tools: &'a [KnownTool]) -> Self {
        Self { rest, end, tools, is_foreign: false, calls: Vec::new(), tool: None, arguments: String::new() }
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

    /// Sets the tool that is being called. Fails if the tool is unknown or not allowed here, or if the call already has
    /// a name.
    pub(super) fn name(&mut self, name: &str) -> Step<&'a KnownTool> {
        if self.tool.is_some() {
            return Err(Stuck::Malformed);
        }
        let tool = self.tools.iter().find(|tool| tool.name == name && !(tool.is_enforced && self.is_foreign));
        let tool = tool.ok_or(Stuck::Malformed)?;
        self.tool = Some(tool);
        Ok(tool)
    }

    pub fn write(&mut self, json: &str) {
        self.arguments.push_str(json);
    }

    pub fn finish_call(&mut self) -> Step {
        let name = self.tool.take().ok_or(Stuck::Malformed)?.name.clone();
        self.calls.push(ToolCall { name, arguments: std::mem::take(&mut self.arguments), ..ToolCall::default() });
        Ok(())
    }

    /// Returns the calls so far, and the one that is being read if its tool is known.
    pub fn into_calls(mut self) -> Vec<ToolCall> {
        self.finish_call().ok();
        self.calls
    }
}
