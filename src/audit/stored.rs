//! Records that can be read in any order. Only their places in their files are kept in memory.

use super::Error;
use super::record::Exchange;
use super::verdict::Verdict;
use crate::lines::{LineFile, LineLocation};

/// The indices follow the order in which findings are reported.
pub trait StoredRecords {
    fn count(&self) -> usize;

    /// Returns the record's share of the audit's progress.
    fn bytes(&self, index: usize) -> usize;

    /// Says where the record is, for a finding.
    fn place(&self, index: usize) -> String;

    /// The outer error ends the audit, and the inner one is the verdict on a record that is malformed.
    fn read(&self, index: usize) -> Result<Result<Exchange, Verdict>, Error>;

    fn total_bytes(&self) -> u64 {
        (0..self.count()).map(|index| self.bytes(index) as u64).sum()
    }
}

/// A file with a request and its reply on each line.
pub struct RecordFile<'a> {
    file: &'a LineFile,
    lines: Vec<LineLocation>,
}

impl<'a> RecordFile<'a> {
    pub fn open(file: &'a LineFile) -> Result<Self, Error> {
        let mut lines = Vec::new();
        for line in file.located_lines()? {
            let (location, _) = line?;
            lines.push(location);
        }
        Ok(Self { file, lines })
    }
}

impl StoredRecords for RecordFile<'_> {
    fn count(&self) -> usize {
        self.lines.len()
    }

    fn bytes(&self, index: usize) -> usize {
        self.lines[index].bytes
    }

    fn place(&self, index: usize) -> String {
        format!("line {}", self.lines[index].number)
    }

    fn read(&self, index: usize) -> Result<Result<Exchange, Verdict>, Error> {
        Ok(Exchange::of_line(&self.file.read_again(self.lines[index])?))
    }
}
