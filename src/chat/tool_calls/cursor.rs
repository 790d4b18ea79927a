//! Reads the parts of a call from a text that may not have all of it yet.

use super::call::{KnownTool, ToolCall};

pub enum Stuck {
    /// The text may become a call once more of it arrives.
    Unfinished,
    Malformed,
}

pub type Step<T = ()> = Result<T, Stuck>;

#[derive(Clone, Copy, PartialEq)]
pub enum TextEnd {
    /// More may come.
    Open,
    /// The model ended it, or a stop string did.
    Whole,
    Cut,
}

/// Arguments are written as they are read, so that a longer text only ever adds to them.
#[derive(Clone)]
pub struct Cursor<'a> {
    pub rest: &'a str,
    pub end: TextEnd,
    tools: &'a [KnownTool],
    /// The text is in a form that no grammar has checked, so it can't call a tool that is enforced.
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
        self.rest =
            next.strip_prefix(text).ok_or(if text.starts_with(next) { Stuck::Unfinished } else { Stuck::Malformed })?;
        Ok(())
    }

    pub fn takes(&mut self, text: &str) -> Step<bool> {
        match self.take(text) {
            Err(Stuck::Malformed) => Ok(false),
            other => other.map(|()| true),
        }
    }

    /// Skips white space, and returns the character after it, which is still to be read.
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
        let text;
        (text, self.rest) = self.rest.split_once(end).ok_or(Stuck::Unfinished)?;
        Ok(text)
    }

    pub fn is_at_end(&self) -> bool {
        self.end != TextEnd::Open && self.rest.trim_ascii().is_empty()
    }

    /// Skips a call's closing marker, which a stop string may have taken if no more text will come.
    pub fn close(&mut self, marker: &str) -> Step {
        if self.is_at_end() { Ok(()) } else { self.take(marker) }
    }

    /// Says which tool the call is of.
    pub(super) fn name(&mut self, name: &str) -> Step<&'a KnownTool> {
        let tool = self.tools.iter().find(|tool| tool.name == name && !(tool.is_enforced && self.is_foreign));
        Ok(*self.tool.insert(tool.filter(|_| self.tool.is_none()).ok_or(Stuck::Malformed)?))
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
