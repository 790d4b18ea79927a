//! Tells a thinking model's reasoning from its answer, by the two marker tokens.

use super::token_bytes::TokenBytes;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// The reply has only white space so far, so the model may still begin to think.
    Opening,
    Reasoning,
    /// The reply is in the white space that separates the reasoning from the answer.
    Closed,
    /// From here on, markers are ordinary tokens.
    Answer,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    /// A marker, or the white space after the closing one.
    Divider,
    Reasoning,
    Answer,
}

#[derive(Clone, Copy)]
pub struct Thinking {
    pub stage: Stage,
    pub markers: [u32; 2],
    /// A grammar makes this true, so that white space can't run on: none may come before the reasoning, and only one
    /// token of it after.
    is_strict: bool,
}

impl Thinking {
    /// Returns the state after `prompt`. The template or a continued message may have opened or closed the reasoning.
    pub fn after(prompt: &[u32], markers: Option<[u32; 2]>, starts_text: bool, tokens: &TokenBytes) -> Self {
        let Some(markers) = markers else { return Self { stage: Stage::Answer, markers: [0; 2], is_strict: false } };
        // Any other special token ends an earlier turn, whose markers don't count.
        let stage = match prompt.iter().rev().find(|&id| markers.contains(id) || tokens.is_special(*id)) {
            Some(&last) if last == markers[0] => Stage::Reasoning,
            Some(&last) if last == markers[1] => Stage::Answer,
            _ if starts_text => Stage::Opening,
            _ => Stage::Answer,
        };
        Self { stage, markers, is_strict: false }
    }

    pub fn strict(self, is_strict: bool) -> Self {
        Self { is_strict, ..self }
    }

    /// Advances past a token, and returns the part that it belongs to. A `hidden` token is in no text, but may still be
    /// a marker.
    pub fn part_of(&mut self, id: u32, hidden: bool, tokens: &TokenBytes) -> Part {
        let blank = tokens.is_blank(id) || (hidden && !self.is_strict);
        let part;
        (self.stage, part) = match self.stage {
            Stage::Opening if id == self.markers[0] => (Stage::Reasoning, Part::Divider),
            Stage::Opening if blank && !self.is_strict => (Stage::Opening, Part::Answer),
            Stage::Reasoning if id == self.markers[1] => (Stage::Closed, Part::Divider),
            Stage::Reasoning => (Stage::Reasoning, Part::Reasoning),
            Stage::Closed if blank => (if self.is_strict { Stage::Answer } else { Stage::Closed }, Part::Divider),
            Stage::Opening | Stage::Closed | Stage::Answer => (Stage::Answer, Part::Answer),
        };
        part
    }
}
