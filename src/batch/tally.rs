//! Counts the lines of an output, including those of earlier runs.

use std::fmt::{self, Display};

use super::output_line::SUCCESS;

pub struct Tally {
    pub lines: usize,
    succeeded: usize,
    pub failed: usize,
    /// The lowest number among the input lines that failed.
    first_failure: Option<usize>,
}

impl Tally {
    pub fn of_lines(lines: usize) -> Self {
        Self { lines, succeeded: 0, failed: 0, first_failure: None }
    }

    pub fn count(&mut self, number: usize, status: u16) {
        if status == SUCCESS {
            self.succeeded += 1;
        } else {
            self.failed += 1;
            self.first_failure = Some(self.first_failure.map_or(number, |first| first.min(number)));
        }
    }

    pub fn done(&self) -> usize {
        self.succeeded + self.failed
    }

    pub fn remaining(&self) -> usize {
        self.lines - self.done()
    }
}

impl Display for Tally {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Lines: {}. Succeeded: {}. Failed: {}.", self.lines, self.succeeded, self.failed)?;
        if let Some(number) = self.first_failure {
            write!(formatter, " The first to fail is line {number} of the input.")?;
        }
        Ok(())
    }
}
