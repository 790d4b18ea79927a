//! Prevents control token injection: text in a message that spells a control token is encoded as plain text.
//!
//! Escaping whole tokens isn't enough, since a template may cut a word out of a message and so join two halves of a
//! token. We therefore render the chat a second time, with a random mark before each character of a message that could
//! start a control token. The marks show which parts of the prompt came from messages.

use std::collections::HashSet;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, BuildError, Match, MatchKind};
use rand::distr::{Alphanumeric, SampleString};
use serde_json::{Map, Value};

/// The most marks that one chat may need. The limit bounds the memory that they take.
const MAX_MARKS: usize = 1 << 20;
const MARK_BYTES: usize = 12;
/// Templates write these markers too, but clients send them back inside messages, where templates look for them.
const MARKERS_WITHIN_TURNS: [&str; 6] =
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"];

#[derive(Debug, thiserror::Error)]
#[error("more than {MAX_MARKS} of their characters could begin a control token")]
pub struct TooManyMarks;

#[derive(Clone)]
pub struct PromptText {
    pub text: String,
    /// The byte offsets at which no control token may begin, in ascending order.
    pub typed: Vec<usize>,
    pub(super) controls: Option<Arc<ControlTokens>>,
}

impl From<String> for PromptText {
    fn from(text: String) -> Self {
        Self { text, typed: Vec::new(), controls: None }
    }
}

impl PromptText {
    /// Appends text in which control tokens count as such.
    pub fn push_str(&mut self, text: &str) {
        self.typed.retain(|&offset| offset < self.text.len());
        self.text.push_str(text);
    }

    /// Appends a client's text, in which none of `controls` can appear as a token.
    pub fn push_typed(&mut self, text: &str, controls: &Arc<ControlTokens>) {
        let start = self.text.len();
        self.push_str(text);
        self.typed.extend(text.char_indices().map(|(offset, _)| start + offset));
        self.controls = Some(Arc::clone(controls));
    }

    /// Removes `suffix` from the end of the text, or returns false if it isn't there.
    pub fn remove_suffix(&mut self, suffix: &str) -> bool {
        let Some(length) = self.text.strip_suffix(suffix).map(str::len) else { return false };
        self.text.truncate(length);
        self.typed.retain(|&offset| offset < length);
        true
    }

    /// Yields the offsets of `token` in the text, except where a client typed it.
    pub fn written<'a>(&'a self, token: &'a str) -> impl Iterator<Item = usize> {
        let next_typed = |start: usize| self.typed.get(self.typed.partition_point(|&offset| offset < start));
        let starts = self.text.match_indices(token).map(|(start, _)| start);
        starts.filter(move |&start| next_typed(start).is_none_or(|&offset| offset >= start + token.len()))
    }

    /// Puts the next of `replacements` in the place of each [`Self::written`] `token`.
    pub fn replacing<'a>(&self, token: &str, replacements: impl Iterator<Item = &'a str>) -> Self {
        let mut replaced = Self { controls: self.controls.clone(), ..String::new().into() };
        let mut typed = self.typed.iter().peekable();
        let mut copied = 0;
        for (start, replacement) in self.written(token).zip(replacements).chain([(self.text.len(), "")]) {
            while let Some(offset) = typed.next_if(|&&offset| offset < start) {
                replaced.typed.push(replaced.text.len() + offset - copied);
            }
            replaced.text.extend([&self.text[copied..start], replacement]);
            copied = start + token.len();
        }
        replaced
    }

    /// Returns about the last `bytes` of the text.
    pub fn tail(&self, bytes: usize) -> Self {
        let start = self.text.floor_char_boundary(self.text.len().saturating_sub(bytes));
        let typed = &self.typed[self.typed.partition_point(|&offset| offset < start)..];
        let typed = typed.iter().map(|offset| offset - start).collect();
        Self { text: self.text[start..].to_owned(), typed, controls: self.controls.clone() }
    }
}

pub struct ControlTokens {
    /// This matcher finds every added token, whether or not it is a control token.
    added: AhoCorasick,
    is_control: Vec<bool>,
    ids: HashSet<u32>,
    openers: Vec<char>,
}

impl Default for ControlTokens {
    fn default() -> Self {
        let added = AhoCorasick::new::<_, &str>([]).expect("no pattern is too many");
        Self { added, is_control: Vec::new(), ids: HashSet::new(), openers: Vec::new() }
    }
}

impl ControlTokens {
    /// Finds the control tokens. `written` is the text that the chat template itself can produce: its source, and its
    /// output for chats that contain no added tokens.
    pub(super) fn new(tokenizer: &tokenizers::Tokenizer, written: &str) -> Result<Self, BuildError> {
        let added: Vec<_> =
            tokenizer.get_added_tokens_decoder().into_iter().filter(|(_, token)| !token.content.is_empty()).collect();
        let controls = |token: &tokenizers::AddedToken| {
            let text = token.content.as_str();
            // A template's prose may contain an added token that is only a word or a run of spaces. That isn't a
            // marker.
            let is_marker = text.contains(char::is_alphanumeric)
                && text.contains(|letter: char| !letter.is_alphanumeric() && !letter.is_whitespace());
            let marks_turns = is_marker && written.contains(text) && !MARKERS_WITHIN_TURNS.contains(&text);
            // Some fine-tunes don't declare their family's `<|...|>` markers as special, so we also go by that form.
            let is_reserved = token.special || (text.starts_with("<|") && text.ends_with("|>"));
            marks_turns || (is_reserved && !MARKERS_WITHIN_TURNS[..2].contains(&text))
        };
        let control_tokens = || added.iter().filter(|(_, token)| controls(token));
        let openers: HashSet<char> = control_tokens().filter_map(|(_, token)| token.content.chars().next()).collect();
        let matcher = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(added.iter().map(|(_, token)| &token.content));
        Ok(Self {
            added: matcher?,
            is_control: added.iter().map(|(_, token)| controls(token)).collect(),
            ids: control_tokens().map(|(id, _)| *id).collect(),
            openers: openers.into_iter().collect(),
        })
    }

    pub(super) fn contains(&self, id: u32) -> bool {
        self.ids.contains(&id)
    }

    /// Returns the most bytes that marking adds to `text`.
    pub fn mark_bytes(&self, text: &str) -> usize {
        text.matches(&self.openers[..]).count().min(MAX_MARKS) * MARK_BYTES
    }

    fn find<'a>(&'a self, text: &'a str, control: bool) -> impl Iterator<Item = Match> + 'a {
        self.added.find_iter(text).filter(move |found| self.is_control[found.pattern()] == control)
    }

    /// Renders a chat. The result is exactly what `render` gives, unless a control token in it came from a message or a
    /// variable. In that case, the result also lists the offsets that must be encoded as plain text.
    pub fn guard<E: From<TooManyMarks>>(
        self: &Arc<Self>,
        messages: Vec<Value>,
        variables: Map<String, Value>,
        render: impl Fn(Vec<Value>, Map<String, Value>) -> Result<String, E>,
    ) -> Result<PromptText, E> {
        // The mark is random letters and digits, so it passes a template's filters and a client can't guess it.
        let mark = Alphanumeric.sample_string(&mut rand::rng(), MARK_BYTES);
        let mut marker = Marker { tokens: self, mark: &mark, count: 0 };
        let marked_messages = messages.iter().map(|message| marker.value(message)).collect();
        let marked_variables = marker.fields(&variables);
        if marker.count > MAX_MARKS {
            return Err(TooManyMarks.into());
        }
        let plain = render(messages, variables)?;
        if marker.count == 0 {
            return Ok(plain.into());
        }
        let marked = render(marked_messages, marked_variables)?;
        let of_template = self.find(&marked, true).filter(|found| !marked[..found.start()].ends_with(&mark));
        if of_template.map(|found| found.pattern()).eq(self.find(&plain, true).map(|found| found.pattern())) {
            return Ok(plain.into());
        }
        let mut prompt = PromptText { controls: Some(Arc::clone(self)), ..String::new().into() };
        for piece in marked.split(&mark) {
            prompt.text.push_str(piece);
            prompt.typed.push(prompt.text.len());
        }
        Ok(prompt)
    }
}

struct Marker<'a> {
    tokens: &'a ControlTokens,
    mark: &'a str,
    count: usize,
}

impl Marker<'_> {
    /// Puts a mark before each character that could open a control token. Other added tokens stay unmarked, because
    /// templates look for them.
    fn text(&mut self, text: &str) -> String {
        let mut harmless = self.tokens.find(text, false).map(|found| found.start()).peekable();
        let mut marked = String::new();
        let mut copied = 0;
        for (offset, _) in text.match_indices(&self.tokens.openers[..]) {
            while harmless.next_if(|&start| start < offset).is_some() {}
            if harmless.peek() != Some(&offset) && self.count <= MAX_MARKS {
                marked.extend([&text[copied..offset], self.mark]);
                copied = offset;
                self.count += 1;
            }
        }
        marked + &text[copied..]
    }

    fn fields(&mut self, fields: &Map<String, Value>) -> Map<String, Value> {
        fields.iter().map(|(name, value)| (self.text(name), self.value(value))).collect()
    }

    fn value(&mut self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.value(item)).collect(),
            Value::Object(fields) => self.fields(fields).into(),
            other => other.clone(),
        }
    }
}
