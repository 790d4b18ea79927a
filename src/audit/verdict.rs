//! What an audit finds.

use std::fmt::{self, Display};
use std::io::{self, Write};

pub enum Verdict {
    Holds {
        tokens: usize,
    },
    Fails(String),
    /// The record can't be checked, for the given reason.
    Unknown(String),
}

impl Verdict {
    pub fn report(&self, line: usize, findings: &mut impl Write) -> io::Result<()> {
        let (verdict, cause) = match self {
            Self::Holds { .. } => return Ok(()),
            Self::Fails(cause) => ("fails", cause),
            Self::Unknown(cause) => ("can't be checked", cause),
        };
        // A cause may quote the record, so we remove control characters to keep it from forging a line of output.
        writeln!(findings, "line {line} {verdict}: {}", cause.replace(char::is_control, " "))
    }
}

#[derive(Default)]
pub struct Tally {
    held: usize,
    tokens: usize,
    failed: usize,
    unknown: usize,
}

impl Tally {
    pub fn add(&mut self, verdict: &Verdict) {
        match verdict {
            Verdict::Holds { tokens } => {
                self.held += 1;
                self.tokens += tokens;
            }
            Verdict::Fails(_) => self.failed += 1,
            Verdict::Unknown(_) => self.unknown += 1,
        }
    }

    pub fn exit_code(&self) -> u8 {
        if self.failed > 0 { 1 } else { 2 * u8::from(self.unknown > 0 || self.held == 0) }
    }
}

impl Display for Tally {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { held, tokens, failed, unknown } = self;
        write!(formatter, "Replies that hold: {held} ({tokens} tokens). Failed: {failed}. Not checked: {unknown}.")
    }
}
