//! Finds stop strings in a stream of bytes, at a constant amortized cost for each byte and string.

use std::sync::Arc;

struct Pattern {
    text: String,
    /// The Knuth-Morris-Pratt table: for each prefix, the length of its longest proper suffix that is a prefix too.
    fallback: Vec<u16>,
}

impl Pattern {
    fn new(text: String) -> Self {
        let mut pattern = Self { fallback: vec![0; text.len()], text };
        for index in 1..pattern.text.len() {
            let matched = pattern.advance(pattern.fallback[index - 1].into(), pattern.text.as_bytes()[index]);
            pattern.fallback[index] = u16::try_from(matched).expect("stop strings are short");
        }
        pattern
    }

    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        while matched > 0 && self.text.as_bytes().get(matched) != Some(&byte) {
            matched = self.fallback[matched - 1].into();
        }
        matched + usize::from(self.text.as_bytes()[matched] == byte)
    }
}

/// A request's stop strings, shared by its choices.
#[derive(Clone, Default)]
pub struct StopStrings(Arc<[Pattern]>);

impl StopStrings {
    /// Each string must be shorter than 64 KiB. Empty strings are ignored.
    pub fn new(strings: Vec<String>) -> Self {
        Self(strings.into_iter().filter(|text| !text.is_empty()).map(Pattern::new).collect())
    }
}

#[derive(Debug, PartialEq)]
pub struct StopMatch {
    pub text: String,
    /// The number of bytes of the last `push` that follow the match.
    pub bytes_after: usize,
}

pub struct StopMatcher {
    strings: StopStrings,
    matched: Vec<usize>,
}

impl StopMatcher {
    pub fn new(strings: StopStrings) -> Self {
        Self { matched: vec![0; strings.0.len()], strings }
    }

    /// Reads all of `bytes`, and returns the match that ends first in them. If several end together, the longest wins.
    pub fn push(&mut self, bytes: &[u8]) -> Option<StopMatch> {
        self.push_where(bytes, |_, _| true)
    }

    /// Works like [`Self::push`], but ignores a match unless `counts(length, bytes_after)` returns true.
    pub fn push_where(&mut self, bytes: &[u8], counts: impl Fn(usize, usize) -> bool) -> Option<StopMatch> {
        let mut first = None;
        for (index, &byte) in bytes.iter().enumerate() {
            for (pattern, matched) in self.strings.0.iter().zip(&mut self.matched) {
                *matched = pattern.advance(*matched, byte);
                if *matched == pattern.text.len() && counts(*matched, bytes.len() - index - 1) {
                    first = first.max(Some((bytes.len() - index - 1, *matched, &pattern.text)));
                }
            }
        }
        first.map(|(bytes_after, _, text)| StopMatch { text: text.clone(), bytes_after })
    }

    pub fn reset(&mut self) {
        self.matched.fill(0);
    }

    /// Returns how many of the last bytes could still be the start of a stop string.
    pub fn undecided_bytes(&self) -> usize {
        self.matched.iter().copied().max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matcher(strings: &[&str]) -> StopMatcher {
        StopMatcher::new(StopStrings::new(strings.iter().map(|&text| text.to_owned()).collect()))
    }

    #[test]
    fn a_match_may_begin_inside_a_failed_one() {
        let mut stops = matcher(&["aab"]);
        assert_eq!(stops.push(b"xaaa"), None);
        assert_eq!(stops.undecided_bytes(), 2);
        assert_eq!(stops.push(b"bcd"), Some(StopMatch { text: "aab".into(), bytes_after: 2 }));
    }

    #[test]
    fn the_first_to_end_wins_and_then_the_longest() {
        let found = matcher(&["abcd", "c", "bc", ""]).push(b"abcd");
        assert_eq!(found, Some(StopMatch { text: "bc".into(), bytes_after: 1 }));
    }
}
