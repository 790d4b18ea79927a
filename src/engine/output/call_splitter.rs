//! Takes tool calls out of one choice's content. Their tokens stay in the reply, in [`Channel::Other`].

use std::collections::VecDeque;
use std::ops::Range;

use super::events::{Channel, Piece};
use crate::text::TokenBytes;
use crate::tool_calls::{CallReader, Place, Reading, ToolCall};

#[derive(Default)]
pub struct CallSplitter {
    /// The content so far, with the call format's markers even if they are hidden tokens.
    text: String,
    /// The pieces that aren't final yet, each with its byte range in `text`.
    held: VecDeque<(Range<usize>, Piece)>,
    /// The call reader has consumed `text` up to this byte.
    read: usize,
    place: Place,
    pub call_count: usize,
}

impl CallSplitter {
    /// Returns the pieces that are final, and the calls that are whole.
    pub fn push(
        &mut self,
        reader: &CallReader,
        pieces: Vec<Piece>,
        is_last: bool,
        tokens: &TokenBytes,
    ) -> (Vec<Piece>, Vec<ToolCall>) {
        for piece in pieces {
            let start = self.text.len();
            if piece.channel == Channel::Content || (piece.channel == Channel::Other && reader.is_marker(piece.id)) {
                self.text.push_str(&piece.text);
            }
            self.held.push_back((start..self.text.len(), piece));
        }
        let mut found = Vec::new();
        while let Some(Reading { bytes, calls, place }) = reader.read(&self.text[self.read..], self.place, is_last) {
            if place == Place::AfterCall {
                self.hide(self.read..self.read + bytes, tokens);
            }
            for call in calls.into_iter().take(reader.most_calls - self.call_count) {
                found.push(ToolCall { index: self.call_count, ..call });
                self.call_count += 1;
            }
            (self.read, self.place) = (self.read + bytes, place);
        }
        // The first bytes of a character have no text, and wait with the token that completes it.
        let is_open = |(place, piece): &(Range<usize>, Piece)| {
            place.end > self.read || (place.end == self.read && piece.text.is_empty() && self.read < self.text.len())
        };
        let mut ready = self.held.iter().position(is_open).unwrap_or(self.held.len());
        while ready > 0
            && ready < self.held.len()
            && ends_within_character(&self.held[ready - 1].1, &self.held[ready].1)
        {
            ready -= 1;
        }
        (self.held.drain(..ready).map(|(_, piece)| piece).collect(), found)
    }

    /// Takes `span` out of the content. A token that is only partly in it is trimmed to the rest, as for a stop string.
    fn hide(&mut self, span: Range<usize>, tokens: &TokenBytes) {
        for (place, piece) in self.held.iter_mut().filter(|(_, piece)| piece.channel == Channel::Content) {
            if place.end <= span.start || place.start >= span.end {
                continue;
            }
            let cut = span.start.max(place.start) - place.start..span.end.min(place.end) - place.start;
            // The call's last token may also hold the first bytes of the next character.
            let goes_on = place.end >= span.end && piece.bytes.last().is_some_and(|byte| !byte.is_ascii());
            if cut.len() == place.len() && !goes_on {
                (piece.channel, piece.text, piece.bytes) =
                    (Channel::Other, tokens.label(piece.id), tokens.bytes(piece.id).into());
                continue;
            }
            // A call begins and ends with ASCII, which is in a piece's text and its bytes alike.
            let before = |end: usize| piece.text[..end].bytes().filter(u8::is_ascii).count();
            let ascii: Vec<_> = (0..piece.bytes.len()).filter(|&at| piece.bytes[at].is_ascii()).collect();
            let first = if cut.start == 0 { 0 } else { ascii.get(before(cut.start)).copied().unwrap_or(0) };
            let end = before(cut.end).checked_sub(1).and_then(|last| ascii.get(last)).map_or(first, |last| last + 1);
            piece.bytes.drain(first..if place.end < span.end { piece.bytes.len() } else { end.max(first) });
            piece.text.replace_range(cut.clone(), "");
            *place = if cut.end == place.len() {
                place.start..place.end - cut.len()
            } else {
                place.start + cut.len()..place.end
            };
        }
    }
}

fn ends_within_character(piece: &Piece, next: &Piece) -> bool {
    piece.channel == next.channel
        && piece.channel != Channel::Other
        && next.bytes.first().is_some_and(|byte| byte & 0xc0 == 0x80)
}
