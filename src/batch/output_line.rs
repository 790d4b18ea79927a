//! Writes a line of the output, and recognizes it in a later run. docs/batch.md has the format.
//!
//! A line's `id` holds its input line's number, its status and a checksum, so the output is its own record of what is
//! done. The `id` comes last and has a fixed length, so that neither writing nor checking holds a whole line in memory.

use std::io::{self, BufRead, BufWriter, Read, Write};

use serde::de::IgnoredAny;
use xxhash_rust::xxh3::Xxh3Default;

use super::error::LineError;
use crate::api::{ApiError, Output, RouteError};
use crate::offline::Finished;

pub const SUCCESS: u16 = 200;
/// The status in the `id` of a line that is no request.
const NO_STATUS: u16 = 0;
const BEFORE_CUSTOM_ID: &[u8] = br#"{"custom_id":"#;
const AFTER_CUSTOM_ID: &[u8] = br#","response":"#;
/// The label is the part of the `id` that has the line's number and its status.
const LABEL_BYTES: usize = "0000000017_200_".len();
/// The seal is the checksum and what follows it.
const SEAL_BYTES: usize = "0123456789abcdef\"}\n".len();
const PIECE_BYTES: u64 = 64 << 10;

pub enum Answer {
    Reply(Finished),
    /// The route at `path` refused the request, or failed it.
    Error {
        path: &'static str,
        error: ApiError,
    },
    NoRequest(LineError),
}

pub struct OutputLine {
    /// The number of the input line.
    pub number: usize,
    pub custom_id: Option<String>,
    pub answer: Answer,
}

impl OutputLine {
    /// Writes the line, and returns its status.
    pub fn write(self, run_id: &str, file: &mut impl Write) -> io::Result<u16> {
        let mut hashed = HashedLine { file, hasher: hasher_for(run_id) };
        let mut output: Output = BufWriter::new(&mut hashed);
        let status = self.write_up_to_seal(run_id, &mut output)?;
        output.flush()?;
        drop(output);
        hashed.file.write_all(seal(&hashed.hasher).as_bytes())?;
        Ok(status)
    }

    fn write_up_to_seal(self, run_id: &str, output: &mut Output) -> io::Result<u16> {
        let Self { number, custom_id, answer } = self;
        let open_response = |status: u16, output: &mut Output| {
            write!(output, r#"{{"status_code":{status},"request_id":"req_{run_id}_{number}","body":"#)
        };
        output.write_all(BEFORE_CUSTOM_ID)?;
        serde_json::to_writer(&mut *output, &custom_id)?;
        output.write_all(AFTER_CUSTOM_ID)?;
        let status = match answer {
            Answer::Reply(finished) => {
                open_response(SUCCESS, output)?;
                finished.write(output)?;
                output.write_all(br#"},"error":null"#)?;
                SUCCESS
            }
            Answer::Error { path, error } => {
                let RouteError { status, body } = RouteError::new(path, &error);
                open_response(status, output)?;
                serde_json::to_writer(&mut *output, &body)?;
                output.write_all(br#"},"error":null"#)?;
                status
            }
            Answer::NoRequest(error) => {
                output.write_all(br#"null,"error":"#)?;
                serde_json::to_writer(&mut *output, &error)?;
                NO_STATUS
            }
        };
        write!(output, r#","id":"batch_req_{number:010}_{status:03}_"#)?;
        Ok(status)
    }
}

/// Hashes a line as it is written, and keeps it on one line.
struct HashedLine<'a, W> {
    file: &'a mut W,
    hasher: Xxh3Default,
}

impl<W: Write> Write for HashedLine<'_, W> {
    fn write(&mut self, json: &[u8]) -> io::Result<usize> {
        // A Messages reply has a tool call's JSON as the model wrote it. In JSON, a raw line break can only be
        // whitespace, so a space means the same.
        let one_line = Vec::from_iter(json.iter().map(|&byte| if matches!(byte, b'\n' | b'\r') { b' ' } else { byte }));
        self.hasher.update(&one_line);
        self.file.write_all(&one_line)?;
        Ok(json.len())
    }

    /// The file is flushed by its owner, once the line is whole.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn hasher_for(run_id: &str) -> Xxh3Default {
    let mut hasher = Xxh3Default::new();
    hasher.update(run_id.as_bytes());
    hasher
}

fn seal(hasher: &Xxh3Default) -> String {
    format!("{:016x}\"}}\n", hasher.digest())
}

/// What an earlier run's output has next.
#[derive(Debug, PartialEq)]
pub enum StoredLine {
    Whole {
        number: usize,
        status: u16,
        bytes: u64,
    },
    /// The file ends here, or in a line that was cut short.
    End,
    /// The run didn't write this.
    Foreign,
}

impl StoredLine {
    pub fn read(run_id: &str, file: &mut impl BufRead) -> io::Result<Self> {
        let mut read_piece = |unhashed: &mut Vec<u8>| file.by_ref().take(PIECE_BYTES).read_until(b'\n', unhashed);
        let mut hasher = hasher_for(run_id);
        let mut unhashed = Vec::new();
        let mut bytes = read_piece(&mut unhashed)?;
        let if_cut = if begins_like_a_line(&unhashed) { Self::End } else { Self::Foreign };
        while !unhashed.ends_with(b"\n") {
            let before_ending = unhashed.len().saturating_sub(LABEL_BYTES + SEAL_BYTES);
            hasher.update(&unhashed[..before_ending]);
            unhashed.drain(..before_ending);
            match read_piece(&mut unhashed)? {
                0 => return Ok(if_cut),
                more => bytes += more,
            }
        }
        Ok(Self::of_ending(hasher, &unhashed, bytes as u64).unwrap_or(Self::Foreign))
    }

    /// Checks a line, of which `hasher` has seen all that comes before `ending`.
    fn of_ending(mut hasher: Xxh3Default, ending: &[u8], bytes: u64) -> Option<Self> {
        let (before_seal, found_seal) = ending.split_last_chunk::<SEAL_BYTES>()?;
        hasher.update(before_seal);
        if seal(&hasher).as_bytes() != found_seal.as_slice() {
            return None;
        }
        let label = std::str::from_utf8(before_seal.last_chunk::<LABEL_BYTES>()?).ok()?;
        let (number, status) = label.strip_suffix('_')?.split_once('_')?;
        Some(Self::Whole { number: number.parse().ok()?, status: status.parse().ok()?, bytes })
    }
}

/// Returns true if we could have written these bytes at the start of a line. Only such a line may be dropped as cut.
fn begins_like_a_line(bytes: &[u8]) -> bool {
    // After a machine has crashed, the part of a file that never reached the disk may read as zeros.
    let bytes = &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
    let Some(rest) = bytes.strip_prefix(BEFORE_CUSTOM_ID) else { return BEFORE_CUSTOM_ID.starts_with(bytes) };
    let mut values = serde_json::Deserializer::from_slice(rest).into_iter::<IgnoredAny>();
    match values.next() {
        Some(Ok(_)) => rest[values.byte_offset()..].iter().zip(AFTER_CUSTOM_ID).all(|(found, ours)| found == ours),
        Some(Err(error)) => error.is_eof(),
        None => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(custom_id: Option<&str>, problem: &str) -> Vec<u8> {
        let answer = Answer::NoRequest(LineError::new(17, "code", problem));
        let mut bytes = Vec::new();
        OutputLine { number: 17, custom_id: custom_id.map(str::to_owned), answer }.write("run", &mut bytes).unwrap();
        bytes
    }

    fn read(mut bytes: &[u8]) -> StoredLine {
        StoredLine::read("run", &mut bytes).unwrap()
    }

    #[test]
    fn every_cut_is_an_end_and_every_edit_is_foreign() {
        for custom_id in [None, Some("é\"\u{1}")] {
            let whole = line(custom_id, "is bad");
            assert_eq!(StoredLine::read("other", &mut whole.as_slice()).unwrap(), StoredLine::Foreign);
            for cut in 0..whole.len() {
                assert_eq!(read(&whole[..cut]), StoredLine::End, "{cut}");
                assert_eq!(read(&[&whole[..cut], b"\0\0".as_slice()].concat()), StoredLine::End, "{cut}");
                let edited = [&whole[..cut], b"#".as_slice(), &whole[cut..]].concat();
                assert_eq!(read(&edited), StoredLine::Foreign, "{cut}");
            }
        }
        assert_eq!(read(br#"{"custom_id":"a","method":"POST"}"#), StoredLine::Foreign);
    }

    #[test]
    fn a_line_is_whole_wherever_a_piece_ends_in_it() {
        let to_fill_a_piece = PIECE_BYTES as usize - line(None, "").len();
        for length in to_fill_a_piece - 1..to_fill_a_piece + 40 {
            let whole = line(None, &"x".repeat(length));
            assert_eq!(read(&whole), StoredLine::Whole { number: 17, status: NO_STATUS, bytes: whole.len() as u64 });
        }
    }

    #[test]
    fn whitespace_in_a_reply_never_breaks_its_line() {
        let mut file = Vec::new();
        HashedLine { file: &mut file, hasher: hasher_for("run") }.write_all(b"{\r\n\"a\":\"\\n\"\n}").unwrap();
        assert_eq!(file, br#"{  "a":"\n" }"#);
    }
}
