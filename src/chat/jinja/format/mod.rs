//! Python's two ways to format a string: the `%` operator and `str.format`.

mod braces;
mod field;
mod printf;

pub use braces::braces;
use minijinja::Error;
pub use printf::percent;

use super::arguments::invalid;

/// The unread part of a format.
struct Cursor<'a> {
    rest: &'a str,
}

impl<'a> Cursor<'a> {
    fn take_any(&mut self) -> Option<char> {
        let letter = self.rest.chars().next()?;
        self.rest = &self.rest[letter.len_utf8()..];
        Some(letter)
    }

    /// Takes the next character if it is one of `letters`.
    fn take_one_of(&mut self, letters: &str) -> Option<char> {
        if self.rest.starts_with(|letter: char| letters.contains(letter)) { self.take_any() } else { None }
    }

    fn skip(&mut self, letter: char) -> bool {
        self.rest.starts_with(letter) && self.take_any().is_some()
    }

    /// Takes the text before the first character that satisfies `is_end`, or all of it.
    fn take_until(&mut self, is_end: impl FnMut(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(is_end).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    /// Takes the text up to the `closing` that matches an `opening` which was just read, and skips the `closing`.
    fn take_enclosed(&mut self, opening: char, closing: char) -> Result<&'a str, Error> {
        let mut depth: usize = 1;
        let taken = self.take_until(|letter| {
            if letter == opening {
                depth += 1;
            } else if letter == closing {
                depth -= 1;
            }
            depth == 0
        });
        if self.skip(closing) { Ok(taken) } else { Err(invalid(format!("expected `{closing}` in the format"))) }
    }

    fn take_number(&mut self) -> Result<Option<usize>, Error> {
        let digits = self.take_until(|letter| !letter.is_ascii_digit());
        if digits.is_empty() {
            return Ok(None);
        }
        digits.parse::<usize>().map(Some).map_err(|_| invalid("a number in the format is too large"))
    }
}
