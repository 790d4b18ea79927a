//! Detects weight updates that a trainer has not finished writing. Their files are well formed, but hold non-finite
//! values, zeros that were never overwritten, or the weights of an earlier step.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::LoadError;
use super::entry::Entry;
use super::unused::is_vision_tensor;
use super::weights::{FP8, Weights};
use crate::tensor::{Dtype, Encoding};

/// This many trailing zeros suggest an unfinished write. Training leaves only single zeros, and 2:4 sparsity pairs.
const UNWRITTEN_VALUES: usize = 4;
/// The zeros must also span this many bytes, because quantized codes are zero more often than floats are.
const UNWRITTEN_BYTES: usize = 8;

/// File metadata that changes whenever the file is rewritten.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct FileStamp {
    inode: u64,
    bytes: u64,
    modified: SystemTime,
}

impl FileStamp {
    pub fn of(path: &Path) -> std::io::Result<Self> {
        let metadata = path.metadata()?;
        Ok(Self { inode: metadata.ino(), bytes: metadata.len(), modified: metadata.modified()? })
    }
}

/// Checks a weight update against what is known of the weights that were served before it.
pub struct UpdateChecks {
    /// The number of trailing zeros in each tensor that the server started with. Zeros that a model was published with
    /// are not an error, and a trainer may go back to those weights.
    first_zero_tails: HashMap<String, usize>,
    /// The stamps of each folder's files when that folder was last loaded.
    folders: HashMap<PathBuf, BTreeMap<String, FileStamp>>,
}

impl UpdateChecks {
    pub fn new(first: &Weights) -> Self {
        let tail = |(name, entry, bytes): (String, &Entry, &[u8])| (name, zero_tail(entry, bytes));
        let mut checks = Self { first_zero_tails: first.stored().map(tail).collect(), folders: HashMap::new() };
        checks.remember(first);
        checks
    }

    /// Records that these weights were loaded.
    pub fn remember(&mut self, weights: &Weights) {
        self.folders.retain(|folder, _| folder.is_dir());
        if let Some(folder) = weights.folder() {
            self.folders.insert(folder, weights.stamps.clone());
        }
    }

    pub fn check(&self, weights: &Weights) -> Result<(), LoadError> {
        self.check_all_rewritten(weights)?;
        for (name, entry, bytes) in weights.stored() {
            // A tower that the server didn't start with is never loaded, and a clipping bound may be infinite or zero.
            if is_vision_tensor(&name) && (entry.shape.is_empty() || !self.first_zero_tails.contains_key(&name)) {
                continue;
            }
            if !is_finite(&name, entry, bytes) {
                return Err(weights.error(&name, "it has a value that is not finite".to_owned()));
            }
            // Only a file can be half-written, so zeros in memory are meant.
            if weights.is_in_memory() {
                continue;
            }
            let zeros = zero_tail(entry, bytes);
            let first_zeros = self.first_zero_tails.get(&name).copied().unwrap_or(0);
            let new_zeros = zeros.saturating_sub(first_zeros);
            let width = value_bytes(entry);
            if new_zeros > 0 && zeros * width == bytes.len() {
                return Err(
                    weights.error(&name, "it has become all zeros; is the file still being written?".to_owned())
                );
            }
            let is_long = new_zeros >= UNWRITTEN_VALUES && new_zeros * width >= UNWRITTEN_BYTES;
            if is_long && weights.has_only_zeros_after(entry) {
                let cause =
                    format!("its file ends in zeros from its last {zeros} values on; is it still being written?");
                return Err(weights.error(&name, cause));
            }
        }
        Ok(())
    }

    /// Checks a reused folder. Either no shard has changed, as in a repeated call, or every shard must have changed.
    fn check_all_rewritten(&self, weights: &Weights) -> Result<(), LoadError> {
        let Some(earlier) = weights.folder().and_then(|folder| self.folders.get(&folder)) else { return Ok(()) };
        let stale = weights.stamps.iter().find(|(file, stamp)| earlier.get(*file) == Some(stamp));
        match stale {
            Some((file, _)) if weights.stamps != *earlier => {
                let cause = "it is as it was when this folder was last loaded, and other shards were written anew; write \
                    all of them, or use a new folder";
                Err(weights.error(file, cause.to_owned()))
            }
            _ => Ok(()),
        }
    }
}

fn value_bytes(entry: &Entry) -> usize {
    match entry.encoding {
        Ok(Encoding::Float(Dtype::F32)) => 4,
        Ok(Encoding::Float(Dtype::Bf16 | Dtype::F16)) => 2,
        _ => 1,
    }
}

/// Counts the values at a tensor's end whose bytes are all zero.
fn zero_tail(entry: &Entry, bytes: &[u8]) -> usize {
    bytes.iter().rev().take_while(|&&byte| byte == 0).count() / value_bytes(entry)
}

fn is_finite(name: &str, entry: &Entry, bytes: &[u8]) -> bool {
    // These loops have no early exit, so that the compiler can vectorize them.
    let halves_lack = |exponent: u16| {
        let halves = bytes.as_chunks().0.iter().map(|&half| u16::from_le_bytes(half));
        halves.fold(true, |is_finite, half| is_finite & (half & exponent != exponent))
    };
    match &entry.encoding {
        Ok(Encoding::Float(Dtype::Bf16)) => halves_lack(half::bf16::INFINITY.to_bits()),
        Ok(Encoding::Float(Dtype::F16)) => halves_lack(half::f16::INFINITY.to_bits()),
        Ok(Encoding::Float(Dtype::F32)) => {
            let values = bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value));
            values.fold(true, |is_finite, value| is_finite & value.is_finite())
        }
        // An E4M3 value is NaN if all bits other than the sign are set. An MXFP4 scale is NaN if all bits are set.
        Err(kind) if kind == FP8 => !bytes.contains(&0x7f) && !bytes.contains(&0xff),
        Err(_) if name.ends_with("_scales") => !bytes.contains(&0xff),
        _ => true,
    }
}
