//! Parses the message headers of gpt-oss's Harmony format. A reply is a series of messages, each of the form
//! `<|start|>assistant<|channel|>NAME<|message|>BODY<|end|>`. Messages in the `analysis` channel are reasoning.

/// The tokens that headers are made of.
#[derive(Clone, Copy, PartialEq)]
pub struct HeaderIds {
    pub start: u32,
    pub assistant: u32,
    pub channel: u32,
    pub analysis: u32,
    pub answer: u32,
    pub message: u32,
    pub end: u32,
}

impl HeaderIds {
    pub fn find(id_of: impl Fn(&str) -> Option<u32>) -> Option<Self> {
        Some(Self {
            start: id_of("<|start|>")?,
            assistant: id_of("assistant")?,
            channel: id_of("<|channel|>")?,
            analysis: id_of("analysis")?,
            answer: id_of("final")?,
            message: id_of("<|message|>")?,
            end: id_of("<|end|>")?,
        })
    }
}

/// The state of a partly parsed header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub last: u32,
    is_analysis: bool,
    has_recipient: bool,
}

impl Header {
    pub fn after(last: u32) -> Self {
        Self { last, is_analysis: false, has_recipient: false }
    }

    pub fn followed_by(self, id: u32, bytes: &[u8], ids: &HeaderIds) -> Self {
        let is_analysis = self.is_analysis || (self.last == ids.channel && id == ids.analysis);
        Self { last: id, is_analysis, has_recipient: self.has_recipient || bytes.contains(&b'=') }
    }

    /// A message with a recipient is a tool call and not reasoning, even if it is in the `analysis` channel.
    pub fn is_reasoning(self) -> bool {
        self.is_analysis && !self.has_recipient
    }

    /// Returns the token that must come next in a header without a recipient, or `None` if the channel name is next.
    pub fn next(self, ids: &HeaderIds) -> Option<u32> {
        let order = [ids.end, ids.start, ids.assistant, ids.channel];
        order.iter().position(|&id| id == self.last).map_or(Some(ids.message), |index| order.get(index + 1).copied())
    }
}
