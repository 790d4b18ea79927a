//! What an audit finds.

use std::fmt::{self, Display};
use std::io::{self, Write};

use crate::engine::Failure;

pub enum Verdict {
    Holds {
        tokens: usize,
        is_aborted: bool,
    },
    Fails(String),
    /// The record can't be checked, for the given reason.
    Unknown(String),
}

pub fn unknown<T>(cause: impl Into<String>) -> Result<T, Verdict> {
    Err(Verdict::Unknown(cause.into()))
}

impl Verdict {
    /// Judges a record whose choice at `index` failed in the engine.
    pub fn of_failure(index: usize, failure: Failure) -> Self {
        match failure {
            Failure::Impossible(_) | Failure::OtherFingerprint { .. } => {
                Self::Fails(format!("choice {index} can't be finished: {failure}"))
            }
            _ => Self::Unknown(failure.to_string()),
        }
    }

    /// `place` says where the record is, such as `line 7`.
    pub fn report(&self, place: &str, findings: &mut dyn Write) -> io::Result<()> {
        let (verdict, cause) = match self {
            Self::Holds { .. } => return Ok(()),
            Self::Fails(cause) => ("fails", cause),
            Self::Unknown(cause) => ("can't be checked", cause),
        };
        // A cause may quote the record, so we remove control characters to keep it from forging a line of output.
        writeln!(findings, "{place} {verdict}: {}", cause.replace(char::is_control, " "))
    }
}

#[derive(Default)]
pub struct Tally {
    held: usize,
    tokens: usize,
    /// Counts the aborted replies that hold. The user is told, since anyone can cut a reply and call it so.
    aborted: usize,
    failed: usize,
    unknown: usize,
}

impl Tally {
    pub fn add(&mut self, verdict: &Verdict) {
        match verdict {
            Verdict::Holds { tokens, is_aborted } => {
                self.aborted += usize::from(*is_aborted);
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
        let Self { held, tokens, aborted, failed, unknown } = self;
        let aborted = if *aborted > 0 { format!(", of which {aborted} aborted") } else { String::new() };
        write!(
            formatter,
            "Replies that hold: {held} ({tokens} tokens){aborted}. Failed: {failed}. Not checked: {unknown}."
        )
    }
}
