//! Splits a batch's file into lines. Unlike [`LineFile`](crate::lines::LineFile), it goes on after a line that isn't
//! text. Only a line feed ends a line, because a carriage return may be whitespace within a line's JSON.

use std::io::{self, BufRead, Read};

use xxhash_rust::xxh3::xxh3_64;

use super::problem::LineProblem;
use crate::api::MAX_BODY_BYTES;

/// A line has room for the largest body that the server takes, and for its other members.
const MAX_INPUT_LINE_BYTES: usize = MAX_BODY_BYTES + (64 << 10);

pub struct Line {
    /// Lines count from 1, and blank ones count too.
    pub number: usize,
    /// The place in the file where `text` begins.
    pub offset: u64,
    /// A hash of the line, by which a second pass notices a change since the first.
    pub digest: u64,
    pub text: Result<String, LineProblem>,
}

pub struct LineReader<R> {
    reader: R,
    max_bytes: usize,
    last_number: usize,
    next_offset: u64,
}

impl<R: BufRead> LineReader<R> {
    pub fn of_input(reader: R) -> Self {
        Self { reader, max_bytes: MAX_INPUT_LINE_BYTES, last_number: 0, next_offset: 0 }
    }

    /// A reply may be far longer than any request, so an output's lines have no bound.
    pub fn of_output(reader: R) -> Self {
        Self { max_bytes: usize::MAX, ..Self::of_input(reader) }
    }

    /// Returns the next line that isn't blank, or `None` at the end of the file.
    pub fn next_line(&mut self) -> io::Result<Option<Line>> {
        let max_bytes = self.max_bytes;
        loop {
            let mut bytes = Vec::new();
            if self.reader.by_ref().take(max_bytes as u64).read_until(b'\n', &mut bytes)? == 0 {
                return Ok(None);
            }
            self.last_number += 1;
            let mut offset = self.next_offset;
            self.next_offset += bytes.len() as u64;
            let text = if bytes.len() == max_bytes && !bytes.ends_with(b"\n") {
                self.skip_line()?;
                let problem = LineProblem::new("line_too_long", format!("is longer than {max_bytes} bytes"));
                Err(problem.with_line_end_advice(&bytes))
            } else {
                decode(&bytes).map(|text| {
                    // Concatenated files may have a byte order mark at the start of each part.
                    let content = text.trim_start_matches('\u{feff}');
                    offset += (text.len() - content.len()) as u64;
                    content.trim_end().to_owned()
                })
            };
            if !text.as_ref().is_ok_and(|text| text.is_empty()) {
                return Ok(Some(Line { number: self.last_number, offset, digest: xxh3_64(&bytes), text }));
            }
        }
    }

    /// Passes over the lines before line `number`, and then acts as [`Self::next_line`].
    pub fn skip_to(&mut self, number: usize) -> io::Result<Option<Line>> {
        while self.last_number + 1 < number {
            self.skip_line()?;
            self.last_number += 1;
        }
        self.next_line()
    }

    fn skip_line(&mut self) -> io::Result<()> {
        self.next_offset += self.reader.skip_until(b'\n')? as u64;
        Ok(())
    }
}

fn decode(bytes: &[u8]) -> Result<&str, LineProblem> {
    let predicate = match std::str::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => return Ok(text),
        Err(error) if error.error_len().is_none() => "is not UTF-8 text, because it ends inside a character",
        _ => "is not UTF-8 text; save the file as UTF-8",
    };
    Err(LineProblem::new("invalid_json_line", predicate))
}
