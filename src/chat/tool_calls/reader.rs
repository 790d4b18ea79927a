//! The streaming tool call parser. Any text that is not a call of a known tool is content.

use super::call::{KnownTool, Tool, ToolCall};
use super::cursor::{Cursor, Step, Stuck, TextEnd};
use super::families::DIALECTS;
use super::format::{CallFormat, ToolStyle};

/// A stream holds a call back until it is complete or its arguments reach this length. From then on the text counts as
/// a call even if it turns out to be malformed, because part of it has been sent.
const STREAMED_BYTES: usize = 40;
const FENCE: &str = "```";
const MAX_LANGUAGE_BYTES: usize = 20;
/// A code block is taken as an illustration, not as a call, if the line before it contains one of these phrases.
const SIGNS_OF_TALK: [&str; 7] = ["example", "e.g.", "would", "could", "you can", "like this", "such as"];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Place {
    #[default]
    Start,
    AfterContent,
    AfterCall,
}

/// The next span of a reply's text, and the calls that it contains.
pub struct Stretch {
    pub bytes: usize,
    /// The list is empty for content, and for the white space after the last call.
    pub calls: Vec<ToolCall>,
    /// The reader's place at the end of this stretch.
    pub place: Place,
}

pub enum Reading {
    Done(Stretch),
    /// More text is needed to decide. The list has the partial calls that are already long enough to stream.
    Waiting(Vec<ToolCall>),
}

#[derive(Clone, Copy)]
enum Form {
    Marked(CallFormat),
    Fenced,
    /// Calls that run to the end of the text, in any format that has markers. With `takes_json`, plain JSON counts too.
    Final {
        takes_json: bool,
    },
}

#[derive(Clone)]
pub struct CallReader {
    pub(super) format: CallFormat,
    pub(super) marker_ids: Vec<u32>,
    pub(super) tools: Vec<KnownTool>,
    pub(super) streams: bool,
    pub most_calls: usize,
}

/// Returns true if the text after `before` only describes a call: it is inline code, or in a code block that is an
/// illustration.
fn is_talk(before: &str, opens_block: bool) -> bool {
    let is_in_block = before.matches(FENCE).count() % 2 == 1;
    let introduction = match before.rsplit_once(FENCE) {
        Some(_) if is_in_block && opens_block => return true,
        Some((introduction, _)) if is_in_block => introduction,
        _ if opens_block => before,
        _ => return before.ends_with('`') && !before.ends_with(FENCE),
    };
    let sentence = introduction.trim_end().rsplit('\n').next().unwrap_or_default().to_lowercase();
    SIGNS_OF_TALK.iter().any(|sign| sentence.contains(sign))
}

impl CallReader {
    pub fn new(style: &ToolStyle, tools: &[Tool], is_parallel: bool, streams: bool) -> Self {
        let most_calls = if is_parallel { usize::MAX } else { 1 };
        let tools = tools.iter().map(KnownTool::new).collect();
        Self { format: style.format, marker_ids: style.marker_ids(), tools, streams, most_calls }
    }

    /// Returns true if each call is a separate message whose header names the tool, as in Harmony.
    pub fn has_headers(&self) -> bool {
        matches!(self.format, CallFormat::Family(index) if DIALECTS[index].has_headers)
    }

    /// Returns true if this token may be part of a call even though it is left out of the reply's text.
    pub fn is_marker(&self, id: u32) -> bool {
        self.marker_ids.contains(&id) || self.has_headers()
    }

    /// Reads the next span of an answer, starting at the byte offset `from`.
    pub fn read(&self, text: &str, from: usize, place: Place, end: TextEnd) -> Reading {
        let siblings = CallFormat::marked().filter(|&format| format != self.format);
        let forms = [self.format].into_iter().chain(siblings).map(Form::Marked).chain([Form::Fenced]);
        let final_form = (place == Place::Start).then_some(Form::Final { takes_json: true });
        self.read_as(forms.chain(final_form), text, from, place, end)
    }

    /// Reads the next span of reasoning. A model may call a tool from within its reasoning and never write an answer.
    /// Such calls count only if they are at the very end of the reasoning.
    pub fn read_reasoning(&self, text: &str, from: usize, place: Place, end: TextEnd) -> Reading {
        let form = (end != TextEnd::Cut).then_some(Form::Final { takes_json: false });
        self.read_as(form.into_iter(), text, from, place, end)
    }

    fn read_as(
        &self,
        forms: impl Iterator<Item = Form>,
        text: &str,
        from: usize,
        place: Place,
        end: TextEnd,
    ) -> Reading {
        let done = |bytes, calls, place| Reading::Done(Stretch { bytes, calls, place });
        let rest = &text[from..];
        let trimmed = text[from..].trim_ascii_start();
        if rest.is_empty() || (trimmed.is_empty() && end == TextEnd::Open) {
            return Reading::Waiting(Vec::new());
        }
        if trimmed.is_empty() {
            return done(rest.len(), Vec::new(), if place == Place::AfterCall { place } else { Place::AfterContent });
        }
        for form in forms {
            let mut cursor = Cursor::new(rest, end, &self.tools);
            cursor.is_foreign = !matches!(form, Form::Marked(format) if format == self.format);
            let outcome = Self::calls(form, &mut cursor, place);
            let bytes = rest.len() - cursor.rest.len();
            let calls = cursor.into_calls();
            let has_begun = self.streams
                && matches!(form, Form::Marked(_))
                && calls.iter().map(|call| call.arguments.len()).sum::<usize>() >= STREAMED_BYTES;
            match outcome {
                Err(Stuck::Malformed) if !has_begun => {}
                _ if is_talk(&text[..text.len() - trimmed.len()], matches!(form, Form::Fenced)) => {}
                Err(Stuck::Unfinished) if end == TextEnd::Open => {
                    return Reading::Waiting(if has_begun { calls } else { Vec::new() });
                }
                Err(Stuck::Unfinished) if !has_begun => {}
                Err(Stuck::Unfinished) => return done(rest.len(), calls, Place::AfterCall),
                Ok(()) | Err(Stuck::Malformed) => return done(bytes, calls, Place::AfterCall),
            }
        }
        // The content runs up to the white space before the next character that could open a call.
        let first = rest.ceil_char_boundary(rest.len() - trimmed.len() + 1);
        let next = rest[first..].find(['<', '[', '`']).map_or(rest.len(), |next| first + next);
        done(rest[..next].trim_ascii_end().len().max(first), Vec::new(), Place::AfterContent)
    }

    fn calls(form: Form, cursor: &mut Cursor, place: Place) -> Step {
        match form {
            Form::Marked(CallFormat::Bare) if place == Place::AfterContent => Err(Stuck::Malformed),
            Form::Marked(format) => format.read(cursor, place == Place::Start),
            Form::Fenced => {
                cursor.take(FENCE)?;
                if cursor.rest.bytes().take_while(|&byte| byte != b'\n').count() > MAX_LANGUAGE_BYTES {
                    return Err(Stuck::Malformed);
                }
                cursor.until("\n")?;
                let mut has_json = false;
                loop {
                    has_json |= Self::any_call(cursor, true)?;
                    if cursor.is_at_end() || cursor.takes(FENCE)? {
                        break;
                    }
                }
                // Plain JSON that is followed by more text is an illustration, not a call.
                if has_json && !cursor.is_at_end() {
                    cursor.peek()?;
                    return Err(Stuck::Malformed);
                }
                Ok(())
            }
            Form::Final { takes_json } => loop {
                Self::any_call(cursor, takes_json)?;
                if cursor.is_at_end() {
                    return Ok(());
                }
            },
        }
    }

    /// Reads calls in whichever format they have, and returns true if that is plain JSON.
    fn any_call(cursor: &mut Cursor, takes_json: bool) -> Step<bool> {
        for format in CallFormat::marked() {
            let mut trial = cursor.clone();
            match format.read(&mut trial, false) {
                Err(Stuck::Malformed) => {}
                outcome => {
                    *cursor = trial;
                    return outcome.map(|()| false);
                }
            }
        }
        let has_arguments = match cursor.peek()? {
            '{' if takes_json => cursor.json_call()?,
            '[' if takes_json => cursor.json_calls()?,
            _ => false,
        };
        if has_arguments { Ok(true) } else { Err(Stuck::Malformed) }
    }
}
