//! One of the parts into which `--shard` splits an input.

use std::fmt::{self, Display};
use std::ops::Range;
use std::str::FromStr;

#[derive(Clone, Copy)]
pub struct Shard {
    index: u32,
    count: u32,
}

impl Shard {
    /// Returns this shard's part of `lines` lines. A part is contiguous, because neighbours often share a prefix.
    pub fn range_of(self, lines: usize) -> Range<usize> {
        let start_of = |index: u32| (lines as u128 * u128::from(index) / u128::from(self.count)) as usize;
        start_of(self.index)..start_of(self.index + 1)
    }
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "it must be I/N, with I from 0 to N - 1";
        let (index, count) = text.split_once('/').ok_or(FORM)?;
        let index: u32 = index.parse().map_err(|_| FORM)?;
        let count: u32 = count.parse().map_err(|_| FORM)?;
        if index < count { Ok(Self { index, count }) } else { Err(FORM) }
    }
}

impl Display for Shard {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.index, self.count)
    }
}
