//! Finds the stop strings that spell out a special token, which is in no text.

use std::collections::VecDeque;
use std::ops::Range;

use super::stop_strings::{StopMatcher, StopStrings};

pub struct SpecialStops {
    /// It reads the hidden tokens too.
    matcher: StopMatcher,
    read_bytes: usize,
    /// Where the hidden tokens are, as far back as a match can begin.
    hidden: VecDeque<Range<usize>>,
}

pub struct SpecialStop {
    pub text: String,
    /// The bytes of the content that are part of the match, and that follow it.
    pub shown_bytes: usize,
    pub bytes_after: usize,
}

impl SpecialStops {
    pub fn new(strings: StopStrings) -> Self {
        Self { matcher: StopMatcher::new(strings), read_bytes: 0, hidden: VecDeque::new() }
    }

    pub fn reset(&mut self) {
        self.matcher.reset();
    }

    /// Counts the bytes of the content among the last `bytes`.
    fn shown_among(&self, bytes: usize) -> usize {
        let start = self.read_bytes - bytes;
        bytes - self.hidden.iter().map(|span| span.end.saturating_sub(span.start.max(start))).sum::<usize>()
    }

    pub fn push(&mut self, bytes: &[u8], is_hidden: bool) -> Option<SpecialStop> {
        let reach = self.read_bytes - self.matcher.undecided_bytes();
        self.hidden.retain(|span| span.end > reach);
        self.hidden.extend(is_hidden.then(|| self.read_bytes..self.read_bytes + bytes.len()));
        self.read_bytes += bytes.len();
        let covers_token = |length, after| {
            let end = self.read_bytes - after;
            self.hidden.iter().any(|span| end - length <= span.start && span.end <= end)
        };
        let found = self.matcher.push_where(bytes, covers_token)?;
        let bytes_after = self.shown_among(found.bytes_after);
        Some(SpecialStop {
            shown_bytes: self.shown_among(found.bytes_after + found.text.len()) - bytes_after,
            bytes_after,
            text: found.text,
        })
    }

    /// Returns how many of the content's last bytes may yet turn out to be in a match.
    pub fn undecided_bytes(&self) -> usize {
        self.shown_among(self.matcher.undecided_bytes())
    }
}
