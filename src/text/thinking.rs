//! The reasoning parser: it separates a model's reasoning from its answer by the markers around the reasoning.

use super::harmony::{Header, HeaderIds};
use super::spelled_markers::{self, ClosingMatch};
use super::token_bytes::TokenBytes;
use super::tokenizer::Tokenizer;

/// An opening marker contains one of these, as in `[THINK]`, `<|begin_of_thought|>` and `<|inner_prefix|>`.
const STEMS: [&str; 4] = ["think", "thought", "reason", "inner_"];

/// Returns the possible spellings of the closing marker that matches `open`.
fn closings(open: &str) -> impl Iterator<Item = String> {
    let (bracket, name) = open.split_at(open.find(char::is_alphabetic).unwrap_or(0));
    let words = [("start", "end"), ("START", "END"), ("begin", "end"), ("BEGIN", "END"), ("prefix", "suffix")];
    words.into_iter().map(|(first, last)| open.replace(first, last)).chain([format!("{bracket}/{name}")])
}

#[derive(Clone, Copy, PartialEq)]
pub enum ThinkingMarkers {
    /// One token opens the reasoning and another closes it. If `has_title` is set, the rest of the opening marker's
    /// line is part of that marker.
    Pair {
        open: u32,
        close: u32,
        has_title: bool,
    },
    Headers(HeaderIds),
    /// The markers are plain text.
    Spelled,
}

impl ThinkingMarkers {
    /// Detects the model's markers. A pair that appears in `template`, the chat template's source, is preferred.
    pub fn find(tokenizer: &Tokenizer, template: &str) -> Option<Self> {
        let id_of = |text: &str| tokenizer.id_of(text);
        let pair = |open: &str, close: &str, has_title| {
            Some(Self::Pair { open: id_of(open)?, close: id_of(close)?, has_title })
        };
        let named = tokenizer.added_texts().filter(|text| STEMS.iter().any(|stem| text.to_lowercase().contains(stem)));
        let written = named
            .flat_map(|open| closings(open).map(move |close| (open, close)))
            .filter(|(open, close)| *open != close && (template.contains(open) || template.contains(close)));
        let first_written = written
            .filter_map(|(open, close)| Some((open != "<think>", open, pair(open, &close, false)?)))
            .min_by_key(|&(is_unusual, open, _)| (is_unusual, open));
        if let Some((_, _, markers)) = first_written {
            return Some(markers);
        }
        pair("<think>", "</think>", false)
            .or_else(|| pair("<|channel>", "<channel|>", true))
            .or_else(|| HeaderIds::find(id_of).map(Self::Headers))
            .or_else(|| spelled_markers::are_written_by(template).then_some(Self::Spelled))
    }

    /// Returns the tokens that end the reasoning.
    pub fn closing_ids(self, tokenizer: &Tokenizer) -> Vec<u32> {
        match self {
            Self::Pair { close, .. } => vec![close],
            Self::Headers(HeaderIds { end, start, assistant, channel, .. }) => vec![end, start, assistant, channel],
            Self::Spelled => tokenizer.encode(spelled_markers::CLOSE, false).unwrap_or_default(),
        }
    }

    /// Returns the tokens that are never plain text.
    pub fn ids(self) -> Vec<u32> {
        match self {
            Self::Pair { open, close, .. } => vec![open, close],
            Self::Headers(HeaderIds { start, channel, message, end, .. }) => vec![start, channel, message, end],
            Self::Spelled => Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// The reply has only white space so far, so the model may still begin to think.
    Opening,
    Title,
    Header(Header),
    Reasoning,
    /// The reply is in reasoning that a plain-text marker will close.
    SpelledReasoning(ClosingMatch),
    /// The reply is in the white space that separates the reasoning from the answer.
    Closed,
    /// From here on, a pair's markers are ordinary tokens.
    Answer,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    /// A marker, a header, or the white space after the closing marker.
    Divider,
    Reasoning,
    Answer,
}

/// Says which part of the reply a token belongs to. A plain-text marker may share its first and last token with the
/// text around it.
pub struct Placing {
    pub part: Part,
    /// The number of bytes at the start of the token that belong to the marker and not to the answer.
    pub skipped_bytes: usize,
    /// The number of bytes to remove from the end of the reasoning, because this token shows them to be the marker or
    /// white space after it.
    pub retracted_bytes: usize,
}

impl From<Part> for Placing {
    fn from(part: Part) -> Self {
        Self { part, skipped_bytes: 0, retracted_bytes: 0 }
    }
}

/// The tokens that are allowed next when a grammar constrains the answer.
#[derive(PartialEq)]
pub enum Next {
    /// Any token that doesn't end the reply.
    Reasoning,
    OneOf([u32; 2]),
    Answer,
    AnswerOr(u32),
    AnswerOrBlank,
}

#[derive(Clone, Copy)]
pub struct Thinking {
    stage: Stage,
    markers: Option<ThinkingMarkers>,
    /// This is set under a grammar, to prevent endless white space. No white space may come before the reasoning, and
    /// only one token of it after.
    is_strict: bool,
    /// This is set if the answer starts with its channel name, as it does under a tool call grammar.
    answer_has_header: bool,
}

impl Thinking {
    /// Returns the state after `prompt`. The template or a continued message may have opened or closed the reasoning.
    pub fn after(prompt: &[u32], markers: Option<ThinkingMarkers>, starts_text: bool, tokens: &TokenBytes) -> Self {
        // Any other special token ends an earlier turn, whose markers don't count.
        let last_of = |ids: [u32; 2]| prompt.iter().copied().rfind(|id| ids.contains(id) || tokens.is_special(*id));
        let stage = match markers {
            Some(ThinkingMarkers::Pair { open, close, .. }) => match last_of([open, close]) {
                Some(last) if last == open => Stage::Reasoning,
                last if starts_text && last != Some(close) => Stage::Opening,
                _ => Stage::Answer,
            },
            Some(ThinkingMarkers::Headers(ids)) if last_of([ids.start, ids.message]) == Some(ids.start) => {
                Stage::Header(Header::after(ids.assistant))
            }
            Some(ThinkingMarkers::Spelled) if spelled_markers::is_open_after(prompt, tokens) => {
                Stage::SpelledReasoning(ClosingMatch::default())
            }
            _ => Stage::Answer,
        };
        Self { stage, markers, is_strict: false, answer_has_header: false }
    }

    pub fn strict(self, is_strict: bool) -> Self {
        Self { is_strict, ..self }
    }

    pub fn with_header_in_answer(self, answer_has_header: bool) -> Self {
        Self { answer_has_header, ..self }
    }

    pub fn next(&self) -> Next {
        match (self.stage, self.markers) {
            (Stage::Title | Stage::Reasoning | Stage::SpelledReasoning(_), _) => Next::Reasoning,
            (Stage::Opening, Some(ThinkingMarkers::Pair { open, .. })) => Next::AnswerOr(open),
            (Stage::Closed, _) => Next::AnswerOrBlank,
            (Stage::Header(header), Some(ThinkingMarkers::Headers(ids))) => match header.next(&ids) {
                Some(id) => Next::OneOf([id; 2]),
                None if self.answer_has_header => Next::AnswerOr(ids.analysis),
                None => Next::OneOf([ids.analysis, ids.answer]),
            },
            _ => Next::Answer,
        }
    }

    /// Returns the partial match of the closing marker, if the reply is in reasoning that a plain-text marker closes.
    pub fn closing_match(&self) -> Option<ClosingMatch> {
        if let Stage::SpelledReasoning(found) = self.stage { Some(found) } else { None }
    }

    /// Advances past a token, and returns which part it belongs to. A `hidden` token is left out of the output text,
    /// but may still be a marker.
    pub fn place(&mut self, id: u32, hidden: bool, tokens: &TokenBytes) -> Placing {
        let blank = tokens.is_blank(id) || (hidden && !self.is_strict);
        let part;
        (self.stage, part) = match (self.stage, self.markers) {
            (Stage::SpelledReasoning(_), _) if hidden || tokens.is_special(id) => {
                (Stage::SpelledReasoning(ClosingMatch::default()), Part::Reasoning)
            }
            (Stage::SpelledReasoning(found), _) => return self.place_spelled(found, tokens.bytes(id)),
            (Stage::Closed, _) if blank => (if self.is_strict { Stage::Answer } else { Stage::Closed }, Part::Divider),
            (_, Some(ThinkingMarkers::Headers(ids))) => self.among_messages(id, &ids, tokens),
            (stage, Some(ThinkingMarkers::Pair { open, close, has_title })) => match stage {
                Stage::Opening if id == open => {
                    (if has_title { Stage::Title } else { Stage::Reasoning }, Part::Divider)
                }
                Stage::Opening if blank && !self.is_strict => (Stage::Opening, Part::Answer),
                Stage::Title | Stage::Reasoning if id == close => (Stage::Closed, Part::Divider),
                Stage::Title if tokens.bytes(id).contains(&b'\n') => (Stage::Reasoning, Part::Divider),
                Stage::Title => (Stage::Title, Part::Divider),
                Stage::Reasoning => (Stage::Reasoning, Part::Reasoning),
                _ => (Stage::Answer, Part::Answer),
            },
            _ => (Stage::Answer, Part::Answer),
        };
        part.into()
    }

    fn place_spelled(&mut self, mut found: ClosingMatch, bytes: &[u8]) -> Placing {
        let Some(end) = found.push(bytes) else {
            self.stage = Stage::SpelledReasoning(found);
            return Part::Reasoning.into();
        };
        if bytes[end..].trim_ascii().is_empty() {
            self.stage = if self.is_strict && end < bytes.len() { Stage::Answer } else { Stage::Closed };
            return Placing { retracted_bytes: ClosingMatch::LENGTH + bytes.len() - end, ..Part::Reasoning.into() };
        }
        self.stage = Stage::Answer;
        Placing { part: Part::Answer, skipped_bytes: end, retracted_bytes: ClosingMatch::LENGTH.saturating_sub(end) }
    }

    fn among_messages(&self, id: u32, ids: &HeaderIds, tokens: &TokenBytes) -> (Stage, Part) {
        match self.stage {
            Stage::Header(header) if self.answer_has_header && header.last == ids.channel && id != ids.analysis => {
                (Stage::Answer, Part::Answer)
            }
            Stage::Header(header) if id == ids.message => {
                (if header.is_reasoning() { Stage::Reasoning } else { Stage::Answer }, Part::Divider)
            }
            Stage::Header(header) => (Stage::Header(header.followed_by(id, tokens.bytes(id), ids)), Part::Divider),
            _ if id == ids.end => (Stage::Header(Header::after(id)), Part::Divider),
            Stage::Reasoning => (Stage::Reasoning, Part::Reasoning),
            _ => (Stage::Answer, Part::Answer),
        }
    }
}
