//! A user's file, read a line at a time.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use xxhash_rust::xxh3::xxh3_64;

type Error = Box<dyn std::error::Error>;

pub struct LineFile(pub PathBuf);

#[derive(Clone, Copy)]
pub struct LineLocation {
    pub number: usize,
    pub bytes: usize,
    offset: u64,
    hash: u64,
}

impl LineLocation {
    /// `text` is the part of line `number` that begins at `offset` in its file.
    pub fn new(number: usize, offset: u64, text: &str) -> Self {
        Self { number, bytes: text.len(), offset, hash: xxh3_64(text.as_bytes()) }
    }
}

impl LineFile {
    pub fn error(&self, cause: impl Display) -> Error {
        format!("{}: {cause}", self.0.display()).into()
    }

    pub fn line_error(&self, line: usize, cause: impl Display) -> Error {
        self.error(format!("line {line}: {cause}"))
    }

    pub fn open(&self) -> Result<BufReader<File>, Error> {
        File::open(&self.0).map(BufReader::new).map_err(|error| self.error(error))
    }

    /// Yields the lines that aren't blank, with their numbers. A line may end in LF, CRLF or CR.
    pub fn lines(&self) -> Result<impl Iterator<Item = Result<(usize, String), Error>>, Error> {
        Ok(self.located_lines()?.map(|line| line.map(|(location, text)| (location.number, text))))
    }

    /// Works like [`Self::lines`], but also says where [`Self::read_again`] finds each line.
    pub fn located_lines(&self) -> Result<impl Iterator<Item = Result<(LineLocation, String), Error>>, Error> {
        let reader = self.open()?;
        let mut next_offset = 0_u64;
        let lines = reader.split(b'\n').flat_map(move |bytes| match bytes {
            Ok(bytes) => {
                let offset = next_offset;
                next_offset += bytes.len() as u64 + 1;
                split_at_carriage_returns(&bytes, offset).into_iter().map(Ok).collect()
            }
            Err(error) => vec![Err(error)],
        });
        let decode = |(number, line): (usize, std::io::Result<(u64, Vec<u8>)>)| -> Result<_, Error> {
            let (offset, bytes) = line.map_err(|error| self.error(error))?;
            let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
            let text = text.ok_or_else(|| self.line_error(number, "it is not UTF-8 text; save the file as UTF-8"))?;
            // Concatenated files may have a byte order mark at the start of each part.
            let content = text.trim_start_matches('\u{feff}');
            let offset = offset + (text.len() - content.len()) as u64;
            Ok((LineLocation::new(number, offset, content), content.to_owned()))
        };
        Ok((1..).zip(lines).map(decode).filter(|line| !line.as_ref().is_ok_and(|(_, text)| text.trim().is_empty())))
    }

    /// Reads the line at `location`, and fails if it is no longer the same. A pipe can't do this.
    pub fn read_again(&self, location: LineLocation) -> Result<String, Error> {
        let mut bytes = vec![0; location.bytes];
        let read = File::open(&self.0).and_then(|file| file.read_exact_at(&mut bytes, location.offset));
        read.map_err(|error| self.line_error(location.number, error))?;
        let text = String::from_utf8(bytes).ok().filter(|text| xxh3_64(text.as_bytes()) == location.hash);
        text.ok_or_else(|| self.line_error(location.number, "it changed while the file was being read"))
    }
}

/// Splits the bytes between two line feeds, which begin at `offset` in their file. Returns each line with its offset.
fn split_at_carriage_returns(bytes: &[u8], mut offset: u64) -> Vec<(u64, Vec<u8>)> {
    let end = bytes.iter().rposition(|&byte| byte != b'\r').map_or(0, |last| last + 1);
    let mut lines = Vec::new();
    for line in bytes[..end].split(|&byte| byte == b'\r') {
        lines.push((offset, line.to_vec()));
        offset += line.len() as u64 + 1;
    }
    lines
}

pub fn parse_json(line: &str) -> Result<serde_json::Value, String> {
    serde_json::from_str(line).map_err(|error| format!("it is not one JSON value (at column {})", error.column()))
}
