//! The one folder from which a running server may read weights.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use memmap2::{Mmap, MmapMut};

use crate::host;

#[derive(Debug, thiserror::Error)]
pub enum PathError {
    #[error("it is not within the server's --updates-from folder, once links are resolved")]
    Outside,
    #[error("there is no such file or folder")]
    Missing,
    #[error("it is not a folder")]
    NoFolder,
}

#[derive(Clone)]
pub struct UpdateRoot(PathBuf);

impl UpdateRoot {
    /// Makes the folder if it is missing, since a trainer may start after the server.
    pub fn new(folder: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(folder)?;
        folder.canonicalize().map(Self)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Resolves the symlinks in `path`. For a path outside the root, the error doesn't reveal whether it exists.
    pub(super) fn resolve(&self, path: &Path) -> Result<PathBuf, PathError> {
        let absolute = std::path::absolute(path).map_err(|_| PathError::Outside)?;
        let existing = absolute.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok());
        let resolved = existing.and_then(|existing| existing.canonicalize().ok());
        let resolved = resolved.filter(|resolved| resolved.starts_with(&self.0)).ok_or(PathError::Outside)?;
        if existing == Some(&absolute) { Ok(resolved) } else { Err(PathError::Missing) }
    }
}

/// Copies a file into memory. We don't map it, because a trainer may rewrite it at any moment, and reading a mapped
/// file that has shrunk kills the process.
pub fn copy_file(path: &Path) -> io::Result<Mmap> {
    let mut file = File::open(path)?;
    let before = file.metadata()?;
    let bytes = usize::try_from(before.len()).unwrap_or(usize::MAX);
    let free = host::free_bytes();
    if bytes > free {
        let cause = format!("too little memory: reading it takes {} MiB, and {} are free", bytes >> 20, free >> 20);
        return Err(io::Error::other(cause));
    }
    let mut copy = MmapMut::map_anon(bytes)?;
    // We ignore a failure here, because without huge pages the copy is only slower.
    #[cfg(target_os = "linux")]
    copy.advise(memmap2::Advice::HugePage).ok();
    let read = file.read_exact(&mut copy);
    let after = file.metadata()?;
    if (after.len(), after.modified()?) != (before.len(), before.modified()?) {
        return Err(io::Error::other("it changed while it was being read"));
    }
    read.and_then(|()| copy.make_read_only())
}
