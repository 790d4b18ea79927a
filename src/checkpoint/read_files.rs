//! The files of an update that were read, so that a copy of it can have exactly what was loaded.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};

use parking_lot::Mutex;

use super::update_checks::FileStamp;

/// For each file's name within the update, this has its resolved path and its stamp from before it was first read.
#[derive(Default)]
pub struct ReadFiles(Mutex<BTreeMap<String, (PathBuf, FileStamp)>>);

impl ReadFiles {
    pub fn note(&self, name: &str, path: &Path) -> io::Result<()> {
        let stamp = FileStamp::of(path)?;
        self.0.lock().entry(name.to_owned()).or_insert((path.to_owned(), stamp));
        Ok(())
    }

    /// Copies the files into the folder `to`. A hard link would not do, since a trainer may rewrite a file in place. An
    /// error has the name of the file.
    pub fn copy(&self, to: &Path) -> Result<(), (String, io::Error)> {
        for (name, (path, stamp)) in self.0.lock().iter() {
            copy_unchanged(path, *stamp, to, name).map_err(|error| (name.clone(), error))?;
        }
        Ok(())
    }
}

fn copy_unchanged(from: &Path, stamp: FileStamp, folder: &Path, name: &str) -> io::Result<()> {
    if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(io::Error::other("its name leads out of the update's folder"));
    }
    let to = folder.join(name);
    fs::create_dir_all(to.parent().unwrap_or(folder))?;
    fs::copy(from, &to)?;
    File::open(&to)?.sync_all()?;
    if FileStamp::of(from)? != stamp {
        return Err(io::Error::other("it has changed since it was read"));
    }
    Ok(())
}
