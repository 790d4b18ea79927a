//! Takes tool calls out of one choice's text. Their tokens stay in the reply, in [`Channel::Other`].

use std::collections::VecDeque;
use std::ops::Range;

use super::events::{Channel, OutputToken};
use crate::chat::tool_calls::{CallReader, Place, Reading, Stretch, TextEnd, ToolCall};
use crate::text::TokenBytes;

/// A call is parsed from its start each time, so a long call is parsed again only after it has grown by its length
/// divided by this number.
const REREAD_DIVISOR: usize = 64;

pub struct CallSplitter {
    /// The scan of the reasoning. It is dropped once the answer begins, along with any unfinished call at the end of
    /// the reasoning.
    reasoning: Option<Scan>,
    content: Scan,
    calls: SentCalls,
}

impl CallSplitter {
    /// `resumed_tokens` counts the tokens that the choice resumes after.
    pub fn new(resumed_tokens: usize) -> Self {
        Self {
            reasoning: Some(Scan::new(Channel::Reasoning)),
            content: Scan::new(Channel::Content),
            calls: SentCalls { resumed_tokens, ..SentCalls::default() },
        }
    }

    /// Counts the calls that end within the resumed tokens. They are the first that [`Self::push`] returns.
    pub fn resumed_call_count(&self) -> usize {
        self.calls.resumed_count
    }

    pub fn call_count(&self) -> usize {
        self.calls.count
    }

    /// Returns the output tokens that are final, and the new calls or parts of calls.
    pub fn push(
        &mut self,
        reader: &CallReader,
        mut output_tokens: Vec<OutputToken>,
        end: TextEnd,
        tokens: &TokenBytes,
    ) -> (Vec<OutputToken>, Vec<ToolCall>) {
        let answers = |output_token: &OutputToken| {
            output_token.channel == Channel::Content && !output_token.text.trim_ascii().is_empty()
        };
        if let Some(scan) = self.reasoning.take_if(|_| reader.has_headers() || output_tokens.iter().any(answers)) {
            output_tokens.splice(..0, scan.held.into_iter().map(|(_, output_token)| output_token));
        }
        for scan in self.reasoning.iter_mut().chain([&mut self.content]) {
            output_tokens = scan.push(reader, output_tokens, end, &mut self.calls, tokens);
        }
        (output_tokens, std::mem::take(&mut self.calls.new_parts))
    }
}

#[derive(Default)]
struct SentCalls {
    count: usize,
    resumed_tokens: usize,
    resumed_count: usize,
    /// For each call of the stretch that is being read, the bytes of its arguments that have been sent.
    sent_bytes: Vec<usize>,
    new_parts: Vec<ToolCall>,
}

impl SentCalls {
    fn add(&mut self, calls: Vec<ToolCall>, position: usize, most: usize) {
        let first = self.count - self.sent_bytes.len();
        for (offset, mut call) in calls.into_iter().enumerate().take(most - first) {
            let continues = offset < self.sent_bytes.len();
            if !continues {
                self.sent_bytes.push(0);
                self.count += 1;
            }
            let arguments = call.arguments.split_off(self.sent_bytes[offset]);
            self.sent_bytes[offset] += arguments.len();
            if !continues || !arguments.is_empty() {
                self.new_parts.push(ToolCall { index: first + offset, arguments, position, continues, ..call });
            }
        }
    }
}

/// Looks for calls in one channel.
struct Scan {
    channel: Channel,
    /// The channel's text so far, with the call format's markers even if they are hidden tokens.
    text: String,
    /// The output tokens that aren't final yet, each with its byte range in `text`.
    held: VecDeque<(Range<usize>, OutputToken)>,
    /// The number of tokens before those that are held.
    released: usize,
    /// The call reader has consumed `text` up to this byte.
    read: usize,
    /// The length of `text` when the call reader last had to wait for more.
    waited_at: usize,
    place: Place,
}

impl Scan {
    fn new(channel: Channel) -> Self {
        Self {
            channel,
            text: String::new(),
            held: VecDeque::new(),
            released: 0,
            read: 0,
            waited_at: 0,
            place: Place::Start,
        }
    }

    /// Counts the choice's tokens up to the last one that begins before byte `end` of the text.
    fn tokens_before(&self, end: usize) -> usize {
        self.released + self.held.iter().rposition(|(place, _)| place.start < end).map_or(0, |last| last + 1)
    }

    /// Parses as much of the text as possible. Returns true if it stops inside a call that is already partly sent.
    fn advance(&mut self, reader: &CallReader, end: TextEnd, sent: &mut SentCalls, tokens: &TokenBytes) -> bool {
        let read = if self.channel == Channel::Content { CallReader::read } else { CallReader::read_reasoning };
        loop {
            let reading = read(reader, &self.text[self.read..], self.place, end);
            let first_unread = self.held.iter().find(|(place, _)| place.end > self.read);
            let position = first_unread.and_then(|(_, output_token)| output_token.position).unwrap_or(0);
            match reading {
                Reading::Waiting(calls) => {
                    let has_begun = !calls.is_empty();
                    // A call that begins within the resumed tokens may turn out to end there too.
                    if position >= sent.resumed_tokens {
                        sent.add(calls, position, reader.most_calls);
                    }
                    return has_begun;
                }
                Reading::Done(Stretch { bytes, calls, place }) => {
                    if place == Place::AfterCall {
                        let is_resumed = self.tokens_before(self.read + bytes) <= sent.resumed_tokens;
                        self.hide(self.read..self.read + bytes, usize::MAX, tokens);
                        sent.add(calls, position, reader.most_calls);
                        if is_resumed {
                            sent.resumed_count = sent.count;
                        }
                        sent.sent_bytes.clear();
                    }
                    self.read += bytes;
                    self.place = place;
                }
            }
        }
    }

    fn push(
        &mut self,
        reader: &CallReader,
        output_tokens: Vec<OutputToken>,
        end: TextEnd,
        sent: &mut SentCalls,
        tokens: &TokenBytes,
    ) -> Vec<OutputToken> {
        for output_token in output_tokens {
            let start = self.text.len();
            if output_token.channel == self.channel
                || (output_token.channel == Channel::Other && reader.is_marker(output_token.id))
            {
                self.text.push_str(&output_token.text);
            }
            self.held.push_back((start..self.text.len(), output_token));
        }
        if end == TextEnd::Open && self.text.len() < self.waited_at + (self.waited_at - self.read) / REREAD_DIVISOR {
            return Vec::new();
        }
        let is_in_call = self.advance(reader, end, sent, tokens);
        self.waited_at = self.text.len();
        if is_in_call {
            // Only the tokens that begin before the call are trimmed here. They may have content that must be sent
            // ahead of the call. Later tokens stay whole, because the last text may turn out to follow the call.
            let count = self.held.iter().position(|(place, _)| place.start >= self.read).unwrap_or(0);
            self.hide(self.read..self.text.len(), count, tokens);
        }
        // A token with only the first bytes of a character has no text, so it waits for the token that completes the
        // character.
        let is_open = |(place, output_token): &(Range<usize>, OutputToken)| {
            place.end > self.read
                || (place.end == self.read && output_token.text.is_empty() && self.read < self.text.len())
        };
        let mut ready = self.held.iter().position(is_open).unwrap_or(self.held.len());
        while ready > 0
            && ready < self.held.len()
            && ends_within_character(&self.held[ready - 1].1, &self.held[ready].1)
        {
            ready -= 1;
        }
        self.released += ready;
        self.held.drain(..ready).map(|(_, output_token)| output_token).collect()
    }

    /// Removes the text in `span` from the first `count` held tokens. A token that is only partly in the span keeps the
    /// rest of its text, as it does for a stop string.
    fn hide(&mut self, span: Range<usize>, count: usize, tokens: &TokenBytes) {
        for (place, output_token) in
            self.held.iter_mut().take(count).filter(|(_, output_token)| output_token.channel == self.channel)
        {
            if place.end <= span.start || place.start >= span.end {
                continue;
            }
            let cut = span.start.max(place.start) - place.start..span.end.min(place.end) - place.start;
            // The call's last token may also hold the first bytes of the next character.
            let goes_on = place.end >= span.end && output_token.bytes.last().is_some_and(|byte| !byte.is_ascii());
            if cut.len() == place.len() && !goes_on {
                output_token.channel = Channel::Other;
                output_token.text = tokens.label(output_token.id);
                output_token.bytes = tokens.bytes(output_token.id).into();
                continue;
            }
            // A call begins and ends with ASCII characters. Those appear in both a token's text and its bytes, so
            // counting them maps an offset in the text to an offset in the bytes.
            let before = |end: usize| output_token.text[..end].bytes().filter(u8::is_ascii).count();
            let ascii: Vec<_> = (0..output_token.bytes.len()).filter(|&at| output_token.bytes[at].is_ascii()).collect();
            let first = if cut.start == 0 { 0 } else { ascii.get(before(cut.start)).copied().unwrap_or(0) };
            let end = before(cut.end).checked_sub(1).and_then(|last| ascii.get(last)).map_or(first, |last| last + 1);
            let drain_end = if place.end < span.end { output_token.bytes.len() } else { end.max(first) };
            output_token.bytes.drain(first..drain_end);
            output_token.text.replace_range(cut.clone(), "");
            *place = if cut.end == place.len() {
                place.start..place.end - cut.len()
            } else {
                place.start + cut.len()..place.end
            };
        }
    }
}

fn ends_within_character(output_token: &OutputToken, next: &OutputToken) -> bool {
    output_token.channel == next.channel
        && output_token.channel != Channel::Other
        && next.bytes.first().is_some_and(|byte| byte & 0xc0 == 0x80)
}
