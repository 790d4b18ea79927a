//! Finds the tensors in a file that `torch.save` wrote.
//!
//! The file is an uncompressed zip archive. Its pickle describes each tensor as a view of a storage, and each storage
//! is a separate zip record, so the values can be read in place.

mod pickle;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::Cursor;
use std::ops::Range;

use pickle::View;
use safetensors::tensor::TensorInfo;
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

pub const FILE: &str = "pytorch_model.bin";

/// Lists the tensors in the file, with offsets from the start of the file.
pub fn list_tensors(file: &[u8]) -> Result<Vec<(String, TensorInfo)>, String> {
    let records = list_records(file)?;
    let content = |name: &str| records.get(name).map(|bytes| &file[bytes.clone()]);
    if content("byteorder").is_some_and(|order| order != b"little") {
        return Err("its values are not little-endian".to_owned());
    }
    let mut tensors = Vec::new();
    for (name, view) in pickle::read_state_dict(content("data.pkl").ok_or("its archive has no data.pkl")?)? {
        let storage = records.get(&format!("data/{}", view.storage.key));
        let placed = storage.ok_or("its storage is missing").and_then(|storage| place(view, storage));
        tensors.push((name.to_owned(), placed.map_err(|cause| format!("{name}: {cause}"))?));
    }
    Ok(tensors)
}

/// Returns the byte range of each zip record, by its name without the archive's top-level folder.
fn list_records(file: &[u8]) -> Result<BTreeMap<String, Range<usize>>, String> {
    let broken = |error: ZipError| format!("not a whole file of PyTorch 1.6 or later ({error})");
    let mut archive = ZipArchive::new(Cursor::new(file)).map_err(broken)?;
    let mut records = BTreeMap::new();
    for index in 0..archive.len() {
        let record = archive.by_index_raw(index).map_err(broken)?;
        let path = String::from_utf8_lossy(record.name_raw());
        if record.compression() != CompressionMethod::Stored || record.encrypted() {
            return Err(format!("its record {path} is compressed or encrypted"));
        }
        let bytes = record.data_start().and_then(|start| run_within(&(0..file.len()), start, record.compressed_size()));
        let bytes = bytes.ok_or_else(|| format!("its record {path} goes past the end of the file"))?;
        if let Some((_, name)) = path.split_once('/') {
            records.insert(name.to_owned(), bytes);
        }
    }
    Ok(records)
}

fn place(view: View, storage: &Range<usize>) -> Result<TensorInfo, &'static str> {
    const OUTSIDE: &str = "it goes past the end of its storage";
    let mut values = 1_usize;
    for (&size, &stride) in view.shape.iter().zip(&view.strides).rev() {
        // The stride of a dimension of size one is never used, so PyTorch may store any value there.
        if size > 1 && stride != values {
            return Err("it is not contiguous; save the drafter again as safetensors");
        }
        values = values.checked_mul(size).filter(|&values| values > 0).ok_or("its shape is empty or too large")?;
    }
    let dtype = view.storage.dtype;
    let in_bytes = |count: usize| (count as u64).checked_mul(dtype.bitsize() as u64 / 8).ok_or(OUTSIDE);
    let bytes = run_within(storage, in_bytes(view.offset)?, in_bytes(values)?).ok_or(OUTSIDE)?;
    Ok(TensorInfo { dtype, shape: view.shape, data_offsets: (bytes.start, bytes.end) })
}

/// Returns the range of `length` bytes at `offset` within `whole`, or `None` if it doesn't fit.
fn run_within(whole: &Range<usize>, offset: u64, length: u64) -> Option<Range<usize>> {
    let end = offset.checked_add(length).filter(|&end| end <= whole.len() as u64)?;
    Some(whole.start + offset as usize..whole.start + end as usize)
}
