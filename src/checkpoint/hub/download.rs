//! Downloads one file. The file gets its final name in the cache only after its length and hash are verified.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use super::checksum::matches_etag;
use super::client::{Client, RemoteFile};
use super::error::{HubError, retrying};
use crate::progress::Progress;

/// Files smaller than this download too quickly to need a progress report. Also, the retry count starts over if the
/// failed attempts together received this many bytes.
const NOTABLE_BYTES: u64 = 8 << 20;

pub struct Download<'a> {
    pub client: &'a Client,
    pub commit: &'a str,
    pub file: &'a str,
    pub remote: &'a RemoteFile,
}

impl Download<'_> {
    /// Downloads the file to `blob`, unless an intact copy is already there. The caller must hold the blob's lock.
    pub fn store_at(&self, blob: &Path) -> Result<(), HubError> {
        if blob.exists() && self.is_whole(blob)? {
            return Ok(());
        }
        let partial = blob.with_added_extension("incomplete");
        let held = || fs::metadata(&partial).map_or(0, |metadata| metadata.len());
        loop {
            let before = held();
            match retrying(self.file, HubError::is_passing, || self.complete(&partial)) {
                Err(error) if error.is_passing() && held() >= before + NOTABLE_BYTES => {}
                outcome => break outcome?,
            }
        }
        Ok(fs::rename(partial, blob)?)
    }

    fn is_whole(&self, path: &Path) -> std::io::Result<bool> {
        let length = fs::metadata(path)?.len();
        Ok(self.remote.bytes.is_none_or(|bytes| bytes == length)
            && matches_etag(path, &self.remote.etag)? != Some(false))
    }

    /// Downloads the rest of `partial`. If the transfer is interrupted, a retry or a later run resumes from there.
    fn complete(&self, partial: &Path) -> Result<(), HubError> {
        let mut output = File::options().create(true).append(true).open(partial)?;
        let held = output.metadata()?.len();
        if self.remote.bytes.is_none_or(|bytes| held < bytes) {
            let (start, body) = self.client.read(self.commit, self.file, held)?;
            output.set_len(start)?;
            self.copy(body, &mut output, start)?;
        }
        if !self.is_whole(partial)? {
            fs::remove_file(partial)?;
            return Err(HubError::transfer("the bytes that came are not the file that the Hub describes"));
        }
        Ok(output.sync_all()?)
    }

    fn copy(&self, body: impl Read, output: &mut File, mut done: u64) -> Result<(), HubError> {
        let total = self.remote.bytes.filter(|&bytes| bytes >= NOTABLE_BYTES);
        let progress = total.map(|bytes| Progress::of_bytes(&format!("downloading {}", self.file), bytes));
        // We read at most one byte past the expected size. That detects an oversized body before it fills the disk.
        let mut body = body.take(self.remote.bytes.map_or(u64::MAX, |bytes| (bytes - done).saturating_add(1)));
        let mut buffer = vec![0; 1 << 20];
        loop {
            let count = body.read(&mut buffer).map_err(HubError::transfer)?;
            if count == 0 {
                return Ok(());
            }
            output.write_all(&buffer[..count])?;
            done += count as u64;
            if let Some(progress) = &progress {
                progress.advance_to(done);
            }
        }
    }
}
