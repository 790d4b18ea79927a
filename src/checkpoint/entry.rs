//! The location of a tensor in a memory-mapped file.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use memmap2::Mmap;

use crate::tensor::Encoding;

#[derive(Clone)]
pub struct Entry {
    pub shard: usize,
    /// The tensor's encoding, or the name of an unsupported type. Such a type is an error only if the tensor is used.
    pub encoding: Result<Encoding, String>,
    pub shape: Vec<usize>,
    pub bytes: Range<usize>,
    /// The number of rows per attention head, if each head's two halves are stored interleaved. See
    /// [`crate::tensor::StoredTensor::deinterleaved`].
    pub interleaved_head: Option<usize>,
}

#[allow(unsafe_code)]
pub fn map_file(path: &Path) -> std::io::Result<Mmap> {
    // SAFETY: the mapping is read-only and lasts only while the model loads; as with any program that maps its input,
    // the file must not be rewritten during those seconds.
    unsafe { Mmap::map(&File::open(path)?) }
}
