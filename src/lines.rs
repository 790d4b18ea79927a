//! A user's file, read a line at a time.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

type Error = Box<dyn std::error::Error>;

pub struct LineFile(pub PathBuf);

impl LineFile {
    pub fn error(&self, cause: impl Display) -> Error {
        format!("{}: {cause}", self.0.display()).into()
    }

    pub fn line_error(&self, line: usize, cause: impl Display) -> Error {
        self.error(format!("line {line}: {cause}"))
    }

    /// Yields the lines that aren't blank, with their numbers. A line may end in LF, CRLF or CR.
    pub fn lines(&self) -> Result<impl Iterator<Item = Result<(usize, String), Error>>, Error> {
        let reader = BufReader::new(File::open(&self.0).map_err(|error| self.error(error))?);
        let lines = reader.split(b'\n').flat_map(|bytes| match bytes {
            Ok(bytes) => {
                let end = bytes.iter().rposition(|&byte| byte != b'\r').map_or(0, |last| last + 1);
                bytes[..end].split(|&byte| byte == b'\r').map(|line| Ok(line.to_vec())).collect()
            }
            Err(error) => vec![Err(error)],
        });
        let decode = |(number, bytes): (usize, std::io::Result<Vec<u8>>)| {
            let text =
                String::from_utf8(bytes.map_err(|error| self.error(error))?).ok().filter(|text| !text.contains('\0'));
            let text = text.ok_or_else(|| self.line_error(number, "it is not UTF-8 text; save the file as UTF-8"))?;
            // Concatenated files may have a byte order mark at the start of each part.
            Ok((number, text.trim_start_matches('\u{feff}').to_owned()))
        };
        Ok((1..).zip(lines).map(decode).filter(|line| !line.as_ref().is_ok_and(|(_, text)| text.trim().is_empty())))
    }
}

pub fn parse_json(line: &str) -> Result<serde_json::Value, String> {
    serde_json::from_str(line).map_err(|error| format!("it is not one JSON value (at column {})", error.column()))
}
