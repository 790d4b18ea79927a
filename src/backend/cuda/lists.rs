//! Lists that the host writes for a pass's kernels.

use super::driver::DeviceAddress;
use super::launch::padded;
use super::stream::Stream;
use crate::backend::Result;
use crate::backend::staging::Staging;

/// A pass may send each of these once, since an upload overtakes the launches that are still queued.
#[derive(Default)]
pub struct Lists {
    pub words: Vec<u32>,
    staging: Staging<Stream>,
    pub address: DeviceAddress,
}

impl Lists {
    pub fn send(&mut self, stream: &mut Stream) -> Result<DeviceAddress> {
        self.address = self.staging.on_device(stream, &self.words)?.address;
        Ok(self.address)
    }

    /// Sends a word for each row, and `filler` for each padding row.
    pub fn send_for_rows(
        &mut self,
        stream: &mut Stream,
        rows: impl Iterator<Item = u32>,
        filler: u32,
    ) -> Result<DeviceAddress> {
        self.words.clear();
        self.words.extend(rows);
        self.words.resize(padded(self.words.len()), filler);
        self.send(stream)
    }

    /// Appends `words`, and returns the index of the first.
    pub fn push(&mut self, words: &[u32]) -> u32 {
        self.words.extend(words);
        (self.words.len() - words.len()) as u32
    }
}
