//! Tells a thinking model's reasoning from its answer, by the two marker tokens.

use super::events::Lane;
use super::request::OutputRules;
use crate::text::TokenBytes;

#[derive(Clone, Copy)]
enum Stage {
    /// Only white space so far, so the model may still begin to think.
    Opening,
    Reasoning,
    /// In the white space that separates the reasoning from the answer.
    Closed,
    /// From here on, markers are ordinary tokens.
    Answer,
}

pub struct Thinking {
    stage: Stage,
    markers: [u32; 2],
}

impl Thinking {
    /// The template, or a continued message, may have opened or closed the block already.
    pub fn after(prompt: &[u32], rules: &OutputRules, tokens: &TokenBytes) -> Self {
        let Some(markers) = rules.thinking_markers else { return Self { stage: Stage::Answer, markers: [0; 2] } };
        // Any other special token ends an earlier turn, whose markers don't count.
        let stage = match prompt.iter().rev().find(|&id| markers.contains(id) || tokens.is_special(*id)) {
            Some(&last) if last == markers[0] => Stage::Reasoning,
            Some(&last) if last == markers[1] => Stage::Answer,
            _ if rules.starts_text => Stage::Opening,
            _ => Stage::Answer,
        };
        Self { stage, markers }
    }

    /// A `hidden` token is in no text, but may still be a marker.
    pub fn lane_of(&mut self, id: u32, hidden: bool, tokens: &TokenBytes) -> Lane {
        let blank = hidden || tokens.bytes(id).iter().all(u8::is_ascii_whitespace);
        let lane;
        (self.stage, lane) = match self.stage {
            Stage::Opening if id == self.markers[0] => (Stage::Reasoning, Lane::Other),
            Stage::Opening if blank => (Stage::Opening, Lane::Content),
            Stage::Reasoning if id == self.markers[1] => (Stage::Closed, Lane::Other),
            Stage::Reasoning => (Stage::Reasoning, Lane::Reasoning),
            Stage::Closed if blank => (Stage::Closed, Lane::Other),
            Stage::Opening | Stage::Closed | Stage::Answer => (Stage::Answer, Lane::Content),
        };
        if hidden { Lane::Other } else { lane }
    }
}
