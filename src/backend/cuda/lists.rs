//! Metadata that the host uploads for a pass's kernels, such as token ids and page tables.

use super::driver::DeviceAddress;
use super::launch::padded;
use super::stream::Stream;
use crate::backend::Result;
use crate::backend::staging::Staging;

/// A list of words and its copy on the device. A pass may upload it only once, because an upload runs before the
/// launches that are still queued, and would overwrite the data that they need.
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

    /// Uploads one word for each row, and `filler` for each padding row.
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
