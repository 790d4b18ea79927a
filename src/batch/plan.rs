//! The first pass over the input. It hashes the file, refuses duplicate ids, and lists the lines of one shard.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::xxh3_128;

use super::error::{Error, file_error};
use super::shard::Shard;
use crate::api::shown;
use crate::batch_lines::{Line, LineReader, Members};

#[derive(Clone, Copy)]
pub struct PlannedLine {
    pub number: usize,
    /// See [`Line::digest`].
    pub digest: u64,
    pub is_done: bool,
}

pub struct Plan {
    pub path: PathBuf,
    /// The file stays open, so that the second pass reads the same one even if its path is given to another.
    pub file: File,
    /// The hash of the whole file, in hexadecimal.
    pub sha256: String,
    pub shard: Shard,
    /// The shard's lines, in order.
    pub lines: Vec<PlannedLine>,
}

impl Plan {
    pub fn of_file(path: &Path, shard: Shard) -> Result<Self, Error> {
        // Opening a pipe would wait for its writer, so the check comes first.
        if !path.metadata().map_err(|error| file_error(path, error))?.is_file() {
            return Err(file_error(path, "the input is read twice, so it must be a file and not a pipe or a folder"));
        }
        let file = File::open(path).map_err(|error| file_error(path, error))?;
        let mut hashed = HashedFile { file: &file, hasher: Sha256::new() };
        let all_lines = list_lines(&mut hashed).map_err(|error| file_error(path, error))?;
        if all_lines.is_empty() {
            return Err(file_error(path, "it has no lines"));
        }
        let sha256: String = hashed.hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        let lines = all_lines[shard.range_of(all_lines.len())].to_vec();
        Ok(Self { path: path.to_owned(), file, sha256, shard, lines })
    }

    pub fn line_mut(&mut self, number: usize) -> Option<&mut PlannedLine> {
        let index = self.lines.binary_search_by_key(&number, |line| line.number).ok()?;
        self.lines.get_mut(index)
    }
}

/// Lists the lines of all shards, since an id must be unique among them all.
fn list_lines(file: &mut HashedFile) -> io::Result<Vec<PlannedLine>> {
    let mut input = LineReader::of_input(BufReader::new(file));
    let mut numbers_by_id_hash = HashMap::new();
    let mut lines = Vec::new();
    while let Some(line) = input.next_line()? {
        if let Some(id) = custom_id_of(&line)
            && let Some(first) = numbers_by_id_hash.insert(xxh3_128(id.as_bytes()), line.number)
        {
            let id = shown(&id.into());
            return Err(io::Error::other(format!("lines {first} and {} have the same custom_id, {id}", line.number)));
        }
        lines.push(PlannedLine { number: line.number, digest: line.digest, is_done: false });
    }
    Ok(lines)
}

fn custom_id_of(line: &Line) -> Option<String> {
    let text = line.text.as_ref().ok()?;
    Members::parse(text).ok()?.custom_id().ok()
}

/// Hashes a file as it is read.
struct HashedFile<'a> {
    file: &'a File,
    hasher: Sha256,
}

impl Read for HashedFile<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}
