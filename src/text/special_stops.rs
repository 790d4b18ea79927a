//! Matches stop strings that contain a special token. Such a token is hidden from the output text, so the ordinary stop
//! matcher never sees it.

use std::collections::VecDeque;
use std::ops::Range;

use super::stop_strings::{StopMatcher, StopStrings};

pub struct SpecialStops {
    /// This matcher reads all tokens, including the hidden ones.
    matcher: StopMatcher,
    read_bytes: usize,
    /// The byte ranges of the hidden tokens that could still be part of a match.
    hidden: VecDeque<Range<usize>>,
}

pub struct SpecialStop {
    pub text: String,
    /// The number of visible bytes inside the match. `bytes_after` counts the visible bytes after it.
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

    /// Counts how many of the last `bytes` bytes are visible in the output.
    fn shown_among(&self, bytes: usize) -> usize {
        let start = self.read_bytes - bytes;
        bytes - self.hidden.iter().map(|span| span.end.saturating_sub(span.start.max(start))).sum::<usize>()
    }

    pub fn push(&mut self, bytes: &[u8], is_hidden: bool) -> Option<SpecialStop> {
        let reach = self.read_bytes - self.matcher.undecided_bytes();
        self.hidden.retain(|span| span.end > reach);
        if is_hidden {
            self.hidden.push_back(self.read_bytes..self.read_bytes + bytes.len());
        }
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

    /// Returns how many visible bytes at the end could still become part of a match.
    pub fn undecided_bytes(&self) -> usize {
        self.shown_among(self.matcher.undecided_bytes())
    }
}
