//! Tells a thinking model's reasoning from its answer, by its marker tokens.

use super::harmony::{Header, HeaderIds};
use super::token_bytes::TokenBytes;

#[derive(Clone, Copy, PartialEq)]
pub enum ThinkingMarkers {
    /// With a title, the rest of the opening marker's line belongs to that marker.
    Pair {
        open: u32,
        close: u32,
        has_title: bool,
    },
    Headers(HeaderIds),
}

impl ThinkingMarkers {
    pub fn find(id_of: impl Fn(&str) -> Option<u32>) -> Option<Self> {
        let pair = |open, close, has_title| Some(Self::Pair { open: id_of(open)?, close: id_of(close)?, has_title });
        let of_gemma = || pair("<|channel>", "<channel|>", true);
        pair("<think>", "</think>", false).or_else(of_gemma).or_else(|| HeaderIds::find(&id_of).map(Self::Headers))
    }

    /// Returns the tokens that are never plain text.
    pub fn ids(self) -> Vec<u32> {
        match self {
            Self::Pair { open, close, .. } => vec![open, close],
            Self::Headers(HeaderIds { start, channel, message, end, .. }) => vec![start, channel, message, end],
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

/// What may come next in a reply whose answer has a grammar.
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
    /// A grammar makes this true, so that white space can't run on: none may come before the reasoning, and only one
    /// token of it after.
    is_strict: bool,
    /// The answer begins with the name of its channel, as a grammar of calls does.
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
            (Stage::Title | Stage::Reasoning, _) => Next::Reasoning,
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

    /// Advances past a token, and returns the part that it belongs to. A `hidden` token is in no text, but may still be
    /// a marker.
    pub fn part_of(&mut self, id: u32, hidden: bool, tokens: &TokenBytes) -> Part {
        let part;
        (self.stage, part) = match self.markers {
            None => (Stage::Answer, Part::Answer),
            Some(ThinkingMarkers::Headers(ids)) => self.among_messages(id, &ids, tokens),
            Some(ThinkingMarkers::Pair { open, close, has_title }) => {
                let blank = tokens.is_blank(id) || (hidden && !self.is_strict);
                match self.stage {
                    Stage::Opening if id == open => {
                        (if has_title { Stage::Title } else { Stage::Reasoning }, Part::Divider)
                    }
                    Stage::Opening if blank && !self.is_strict => (Stage::Opening, Part::Answer),
                    Stage::Title | Stage::Reasoning if id == close => (Stage::Closed, Part::Divider),
                    Stage::Title if tokens.bytes(id).contains(&b'\n') => (Stage::Reasoning, Part::Divider),
                    Stage::Title => (Stage::Title, Part::Divider),
                    Stage::Reasoning => (Stage::Reasoning, Part::Reasoning),
                    Stage::Closed if blank => {
                        (if self.is_strict { Stage::Answer } else { Stage::Closed }, Part::Divider)
                    }
                    _ => (Stage::Answer, Part::Answer),
                }
            }
        };
        part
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
