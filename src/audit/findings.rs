//! What an audit tells its user while it runs.

use std::io::{self, Write};

use super::verdict::{Tally, Verdict};
use crate::progress::Progress;

pub struct Findings<'a> {
    output: &'a mut dyn Write,
    progress: Progress,
    checked_bytes: u64,
    tally: Tally,
}

impl<'a> Findings<'a> {
    pub fn new(output: &'a mut dyn Write, total_bytes: u64) -> Self {
        let progress = Progress::of_bytes("auditing", total_bytes);
        Self { output, progress, checked_bytes: 0, tally: Tally::default() }
    }

    /// Notes that a record of this size has its verdict, which may have to wait for earlier ones to be reported.
    pub fn advance(&mut self, bytes: usize) {
        self.checked_bytes += bytes as u64;
        self.progress.advance_to(self.checked_bytes);
    }

    pub fn report(&mut self, place: &str, verdict: &Verdict) -> io::Result<()> {
        self.tally.add(verdict);
        self.progress.suspend(|| verdict.report(place, &mut *self.output))
    }

    pub fn into_tally(self) -> Tally {
        self.tally
    }
}
