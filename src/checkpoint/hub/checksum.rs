//! The Hub's ETags are hashes: SHA-256 for a large file, and git's SHA-1 of the blob for a small one.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

/// Returns whether the file's hash equals `etag`, or `None` if the ETag isn't a hash, as on some mirrors.
pub fn matches_etag(path: &Path, etag: &str) -> std::io::Result<Option<bool>> {
    let file = File::open(path)?;
    let is_hex = etag.bytes().all(|digit| digit.is_ascii_hexdigit());
    let digest = match etag.len() {
        64 if is_hex => hex_digest(Sha256::new(), file)?,
        40 if is_hex => hex_digest(Sha1::new_with_prefix(format!("blob {}\0", file.metadata()?.len())), file)?,
        _ => return Ok(None),
    };
    Ok(Some(digest.eq_ignore_ascii_case(etag)))
}

fn hex_digest(mut hasher: impl Digest, file: File) -> std::io::Result<String> {
    let mut reader = BufReader::with_capacity(1 << 20, file);
    while !reader.fill_buf()?.is_empty() {
        hasher.update(reader.buffer());
        reader.consume(reader.buffer().len());
    }
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
