//! One repository's part of the cache that Python's `huggingface_hub` uses too.
//!
//! `blobs/<etag>` has the bytes, `snapshots/<commit>/<file>` links to them, `refs/<revision>` names a commit, and
//! `.no_exist/<commit>/<file>` marks a file that the commit lacks.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::name::is_commit;

pub struct RepositoryCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepositoryCache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// Returns the commit that `revision` named when it was last downloaded.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let stored = || Some(fs::read_to_string(self.folder.join("refs").join(revision)).ok()?.trim().to_owned());
        let commit = if is_commit(revision) { Some(revision.to_owned()) } else { stored() };
        commit.filter(|commit| is_commit(commit) && self.snapshot(commit).is_dir())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if is_commit(revision) || self.commit_of(revision).is_some_and(|stored| stored == commit) {
            return Ok(());
        }
        self.replace(&self.folder.join("refs").join(revision), |draft| fs::write(draft, commit))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn is_marked_absent(&self, commit: &str, file: &str) -> bool {
        self.folder.join(".no_exist").join(commit).join(file).exists()
    }

    pub fn mark_absent(&self, commit: &str, file: &str) -> io::Result<()> {
        File::create(with_parents(&self.folder.join(".no_exist").join(commit).join(file))?).map(drop)
    }

    pub fn blob(&self, etag: &str) -> io::Result<PathBuf> {
        with_parents(&self.folder.join("blobs").join(etag)).map(Path::to_owned)
    }

    pub fn link(&self, commit: &str, file: &str, etag: &str) -> io::Result<()> {
        let target = format!("{}blobs/{etag}", "../".repeat(1 + file.split('/').count()));
        self.replace(&self.snapshot(commit).join(file), |draft| std::os::unix::fs::symlink(target, draft))
    }

    /// Locks a blob until the returned file is closed. Waiting needs no timeout, because the OS releases the lock of a
    /// process that dies, and a stalled download times out by itself.
    pub fn lock(&self, etag: &str, file: &str) -> io::Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        loop {
            let lock = File::options().create(true).append(true).open(with_parents(&path)?)?;
            match lock.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    tracing::info!("waiting for another process, which is downloading {file}");
                    lock.lock()?;
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
            // Python's client may delete the lock file on release. A lock on a deleted file excludes nobody, so we
            // retry.
            if std::os::unix::fs::MetadataExt::nlink(&lock.metadata()?) > 0 {
                return Ok(lock);
            }
        }
    }

    /// Atomically replaces `path` with the file that `create` writes, so other processes never see a partial file.
    fn replace(&self, path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let draft = self.folder.join(format!(".{:016x}.new", rand::random::<u64>()));
        let path = with_parents(path)?;
        create(&draft)?;
        fs::rename(draft, path)
    }
}

fn with_parents(path: &Path) -> io::Result<&Path> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    Ok(path)
}
