//! Tensors from one safetensors file or from the shards that an index names.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use memmap2::Mmap;
use safetensors::SafeTensors;
use serde::Deserialize;
use xxhash_rust::xxh3::Xxh3;

use super::{Checkpoint, LoadError};
use crate::tensor::{Dtype, StoredTensor};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

struct Entry {
    shard: usize,
    dtype: safetensors::Dtype,
    shape: Vec<usize>,
    bytes: Range<usize>,
}

pub struct Weights<'a> {
    checkpoint: &'a Checkpoint,
    shards: Vec<Mmap>,
    entries: HashMap<String, Entry>,
    digest: RefCell<Xxh3>,
}

impl<'a> Weights<'a> {
    pub fn open(checkpoint: &'a Checkpoint) -> Result<Self, LoadError> {
        let files = if checkpoint.find(SINGLE_FILE)?.is_some() {
            BTreeSet::from([SINGLE_FILE.to_owned()])
        } else {
            let index: Index = checkpoint.json(INDEX_FILE)?.ok_or_else(|| checkpoint.missing(SINGLE_FILE))?;
            index.weight_map.into_values().collect()
        };
        let mut weights = Self { checkpoint, shards: Vec::new(), entries: HashMap::new(), digest: RefCell::default() };
        for file in files {
            if Path::new(&file).file_name().is_none_or(|name| *name != *file) {
                return Err(checkpoint.error(INDEX_FILE, format!("the shard {file:?} is not a plain file name")));
            }
            weights.add_shard(&file)?;
        }
        Ok(weights)
    }

    fn add_shard(&mut self, file: &str) -> Result<(), LoadError> {
        let checkpoint = self.checkpoint;
        let path = checkpoint.find(file)?.ok_or_else(|| checkpoint.missing(file))?;
        let map = map_file(&path).map_err(|error| checkpoint.error(file, error))?;
        let (header_bytes, metadata) = SafeTensors::read_metadata(&map)
            .map_err(|error| checkpoint.error(file, format!("not a whole safetensors file ({error})")))?;
        let data = size_of::<u64>() + header_bytes;
        for (name, info) in metadata.tensors() {
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            self.entries
                .insert(name, Entry { shard: self.shards.len(), dtype: info.dtype, shape: info.shape.clone(), bytes });
        }
        self.shards.push(map);
        Ok(())
    }

    pub fn total_bytes(&self) -> usize {
        self.entries.values().map(|entry| entry.bytes.len()).sum()
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// The tensor `name`, which must have `shape`.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>, LoadError> {
        let fail = |cause: String| self.checkpoint.error(name, cause);
        let entry = self.entries.get(name).ok_or_else(|| fail("the weights have no such tensor".to_owned()))?;
        if entry.shape != shape {
            return Err(fail(format!("its shape is {:?}, but config.json implies {shape:?}", entry.shape)));
        }
        let dtype = match entry.dtype {
            safetensors::Dtype::BF16 => Dtype::Bf16,
            safetensors::Dtype::F16 => Dtype::F16,
            safetensors::Dtype::F32 => Dtype::F32,
            other => return Err(fail(format!("its type is {other:?}; supported are BF16, F16 and F32"))),
        };
        let bytes = &self.shards[entry.shard][entry.bytes.clone()];
        let mut digest = self.digest.borrow_mut();
        digest.update(&[dtype as u8]);
        digest.update(bytes);
        let (&columns, leading) = shape.split_last().expect("no weight is a scalar");
        Ok(StoredTensor { dtype, rows: leading.iter().product(), columns, bytes })
    }

    /// Of every tensor read so far, in that order, however the files divide them.
    pub fn digest(&self) -> u128 {
        self.digest.borrow().digest128()
    }
}

#[allow(unsafe_code)]
fn map_file(path: &Path) -> std::io::Result<Mmap> {
    // SAFETY: the mapping is read-only and lasts only while the model loads; as with any program that maps its input,
    // the file must not be rewritten during those seconds.
    unsafe { Mmap::map(&File::open(path)?) }
}
