//! The files through which replicas agree, in `.verirow` under `--updates-from`. Each is replaced by a rename, so a
//! reader never sees half of one.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Result;
use super::record::{Files, Record, VERSION};
use super::replicas::ReplicaStatus;
use crate::checkpoint::{Checkpoint, UpdateRoot};

const RECORD: &str = "record.json";
const LOCK: &str = "record.lock";
const COPIES: &str = "copies";
const REPLICAS: &str = "replicas";

#[derive(Clone)]
pub struct SharedFolder(PathBuf);

/// A copy that no record has yet. It is deleted unless it is kept.
pub struct NewCopy {
    pub files: Files,
    folder: Option<PathBuf>,
}

impl NewCopy {
    pub fn keep(mut self) {
        self.folder = None;
    }
}

impl Drop for NewCopy {
    fn drop(&mut self) {
        if let Some(folder) = &self.folder {
            fs::remove_dir_all(folder).ok();
        }
    }
}

fn replace(file: &Path, content: &impl Serialize, is_durable: bool) -> io::Result<()> {
    let new = file.with_extension("new");
    let mut writing = File::create(&new)?;
    writing.write_all(&serde_json::to_vec(content)?)?;
    if is_durable {
        writing.sync_all()?;
    }
    drop(writing);
    fs::rename(new, file)
}

impl SharedFolder {
    pub fn within(root: &UpdateRoot) -> Self {
        Self(root.path().join(".verirow"))
    }

    pub fn read_record(&self) -> io::Result<Record> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let bytes = match fs::read(self.0.join(RECORD)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Record::default()),
            read => read?,
        };
        match serde_json::from_slice::<Versioned>(&bytes)?.version {
            VERSION => Ok(serde_json::from_slice(&bytes)?),
            other => Err(io::Error::other(format!("it has version {other}, and this server reads version {VERSION}"))),
        }
    }

    /// Records one call, unless `change` fails. Returns the new record.
    pub fn change_record(&self, change: impl FnOnce(&mut Record) -> Result<()>) -> Result<Record> {
        fs::create_dir_all(&self.0)?;
        let lock = File::options().create(true).append(true).open(self.0.join(LOCK))?;
        lock.lock()?;
        let mut record = self.read_record()?;
        let earlier_copies = record.copies();
        record.sequence = match record.sequence {
            0 => chrono::Utc::now().timestamp_micros().unsigned_abs(),
            last => last + 1,
        };
        change(&mut record)?;
        replace(&self.0.join(RECORD), &record, true)?;
        drop(lock);
        for copy in earlier_copies.difference(&record.copies()) {
            self.copy_path(copy).and_then(fs::remove_dir_all).ok();
        }
        Ok(record)
    }

    /// Refuses any name but those that [`Self::copy`] makes, since a copy's folder is deleted when it is replaced.
    pub fn copy_path(&self, copy: &str) -> io::Result<PathBuf> {
        if copy.is_empty() || !copy.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(io::Error::other(format!("{copy:?} is no name of a copy")));
        }
        Ok(self.0.join(COPIES).join(copy))
    }

    /// Copies the files that loading `checkpoint` has read.
    pub fn copy(&self, checkpoint: &Checkpoint) -> Result<NewCopy> {
        let files = Files { copy: format!("{:032x}", rand::random::<u128>()), source: checkpoint.name().to_owned() };
        let folder = self.copy_path(&files.copy)?;
        let copy = NewCopy { files, folder: Some(folder.clone()) };
        checkpoint.copy_read_files(&folder)?;
        Ok(copy)
    }

    fn status_path(&self, replica: &str) -> PathBuf {
        self.0.join(REPLICAS).join(format!("{replica}.json"))
    }

    pub fn write_status(&self, replica: &str, status: &ReplicaStatus) -> io::Result<()> {
        fs::create_dir_all(self.0.join(REPLICAS))?;
        replace(&self.status_path(replica), status, false)
    }

    pub fn remove_status(&self, replica: &str) {
        fs::remove_file(self.status_path(replica)).ok();
    }

    /// Returns each replica's id and status.
    pub fn read_statuses(&self) -> io::Result<Vec<(String, ReplicaStatus)>> {
        let mut statuses = Vec::new();
        for entry in fs::read_dir(self.0.join(REPLICAS))? {
            let name = entry?.file_name();
            let Some(replica) = name.to_str().and_then(|name| name.strip_suffix(".json")) else { continue };
            let bytes = match fs::read(self.status_path(replica)) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                read => read?,
            };
            // A status is not synced to disk, so a machine that crashed may have left an empty one.
            statuses.push((replica.to_owned(), serde_json::from_slice(&bytes).unwrap_or_default()));
        }
        Ok(statuses)
    }
}
