//! Reads tensors from a GGUF file, one safetensors file, the shards that an index names, or a caller's memory.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use memmap2::Mmap;
use safetensors::SafeTensors;
use safetensors::tensor::TensorInfo;
use serde::Deserialize;

use super::entry::{Entry, map_file};
use super::unused::{UnusedWeights, is_skipped_tensor, is_vision_tensor, is_weights_file};
use super::update_checks::FileStamp;
use super::update_root::copy_file;
use super::{Checkpoint, GgufTensors, LoadError, Source, torch};
use crate::tensor::{Arithmetic, Dtype, Encoding, Quantization, StoredTensor};

const SINGLE_FILE: &str = "model.safetensors";
const ADAPTER_FILE: &str = "adapter_model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
/// The name suffix of tensors that hold MXFP4 codes, which are packed two per byte.
const PACKED_ENDING: &str = "_blocks";
/// PyTorch inserts these into tensor names under `torch.compile`, FSDP and activation checkpointing.
const WRAPPERS: [&str; 3] = ["_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."];
const HEAD_PREFIX: &str = "mtp.";
pub const FP8: &str = "F8_E4M3";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub struct Weights<'a> {
    checkpoint: &'a Checkpoint,
    /// The safetensors files. A GGUF file is mapped by its checkpoint.
    shards: Vec<Rc<Mmap>>,
    pub(super) stamps: BTreeMap<String, FileStamp>,
    entries: HashMap<String, Entry>,
    /// The tensors of a multi-token prediction (MTP) head, by their names without the `mtp.` prefix.
    head_entries: HashMap<String, Entry>,
    /// The tensors of a vision tower, by their names without any `model.` prefix.
    vision_entries: HashMap<String, Entry>,
    unread: RefCell<BTreeSet<String>>,
    /// The tensors that appear in more than one shard. The last shard's copy is used.
    repeated: Vec<String>,
    /// See [`Self::is_bare`].
    is_bare: bool,
    unused: UnusedWeights,
}

impl<'a> Weights<'a> {
    /// Opens the weights and gives the tensors their names in transformers. A GGUF file's names are translated by
    /// `gguf_tensors`. In other files, each `(from, to)` pair of `renames` is applied as a substring replacement.
    pub fn open(
        checkpoint: &'a Checkpoint,
        gguf_tensors: Option<&GgufTensors>,
        renames: &[(&str, &str)],
        unused: UnusedWeights,
    ) -> Result<Self, LoadError> {
        let mut weights = Self::empty(checkpoint, unused);
        if let (Source::Gguf(gguf), Some(gguf_tensors)) = (&checkpoint.source, gguf_tensors) {
            let entries = gguf.entries(gguf_tensors).map_err(|cause| checkpoint.error("tensors", cause))?;
            return Ok(Self { unread: RefCell::new(entries.keys().cloned().collect()), entries, ..weights });
        }
        if let Source::Memory(tensors) = &checkpoint.source {
            for (index, tensor) in tensors.iter().enumerate() {
                weights.add_entry(tensor.name.clone(), tensor.entry(index), renames);
            }
            return match weights.repeated.first() {
                Some(name) => Err(checkpoint.error(name, "two of the given names stand for this tensor")),
                None => Ok(weights),
            };
        }
        let mut others = checkpoint.files()?;
        others.retain(|file| is_weights_file(file));
        let files = if checkpoint.has(SINGLE_FILE)? {
            BTreeSet::from([SINGLE_FILE.to_owned()])
        } else if let Some(index) = checkpoint.json::<Index>(INDEX_FILE)? {
            index.weight_map.into_values().collect()
        } else {
            numbered_shards(&others)
                .filter(|_| checkpoint.is_update())
                .ok_or_else(|| checkpoint.missing(SINGLE_FILE))?
        };
        for file in &files {
            if Path::new(file).file_name().is_none_or(|name| *name != **file) {
                return Err(checkpoint.error(INDEX_FILE, format!("the shard {file:?} is not a plain file name")));
            }
            weights.add_shard(file, renames)?;
        }
        others.retain(|file| !files.contains(file));
        others.sort();
        // In a weight update, stray files and tensors are left over from an earlier update, so the rest may be stale
        // too.
        let strays = if checkpoint.is_update() { UnusedWeights::Refuse } else { unused };
        strays.report(checkpoint, &others, "the model's weights don't include this file, so it would be ignored")?;
        weights.repeated.sort();
        strays.report(checkpoint, &weights.repeated, "two shards have this tensor, so one would be ignored")?;
        Ok(weights.fetched())
    }

    /// Works like [`Self::open`], but falls back to `pytorch_model.bin` for a draft model without safetensors.
    pub fn of_drafter(
        checkpoint: &'a Checkpoint,
        renames: &[(&str, &str)],
        unused: UnusedWeights,
    ) -> Result<Self, LoadError> {
        let has_safetensors = checkpoint.has(SINGLE_FILE)?
            || checkpoint.has(INDEX_FILE)?
            || checkpoint.files()?.iter().any(|file| is_weights_file(file));
        if has_safetensors || !checkpoint.has(torch::FILE)? {
            return Self::open(checkpoint, None, renames, unused);
        }
        let mut weights = Self::empty(checkpoint, unused);
        weights.add_shard(torch::FILE, renames)?;
        Ok(weights.fetched())
    }

    pub fn of_adapter(checkpoint: &'a Checkpoint) -> Result<Self, LoadError> {
        let mut weights = Self::empty(checkpoint, UnusedWeights::Refuse);
        weights.add_shard(ADAPTER_FILE, &[])?;
        Ok(weights.fetched())
    }

    fn empty(checkpoint: &'a Checkpoint, unused: UnusedWeights) -> Self {
        let (shards, entries, head_entries, vision_entries, unread, repeated) = Default::default();
        let stamps = BTreeMap::new();
        Self {
            checkpoint,
            shards,
            stamps,
            entries,
            head_entries,
            vision_entries,
            unread,
            repeated,
            is_bare: false,
            unused,
        }
    }

    /// Gives the tensors of a model that was saved without its head the `model.` prefix that all others have.
    pub fn with_model_prefix(mut self) -> Self {
        let has_embedding = |prefix: &str| self.has(&format!("{prefix}embed_tokens.weight"));
        let stored_prefix = ["model.", "", "language_model."].into_iter().find(|&prefix| has_embedding(prefix));
        let Some(stored_prefix) = stored_prefix.filter(|&prefix| prefix != "model.") else { return self };
        let prefixed = |name: String| {
            let is_head = name.starts_with("lm_head.") || name.starts_with("score.");
            let in_model = name.strip_prefix(stored_prefix).filter(|_| !is_head).map(|rest| format!("model.{rest}"));
            in_model.unwrap_or(name)
        };
        let entries = std::mem::take(&mut self.entries);
        self.entries = entries.into_iter().map(|(name, entry)| (prefixed(name), entry)).collect();
        self.unread = RefCell::new(self.unread.take().into_iter().map(prefixed).collect());
        self.is_bare = true;
        self
    }

    /// Returns true if [`Self::with_model_prefix`] found a model that was saved without its head.
    pub fn is_bare(&self) -> bool {
        self.is_bare
    }

    /// Returns the tensors of the model's MTP head, if it has one.
    pub fn of_draft_head(&self, renames: &[(&str, &str)]) -> Option<Self> {
        self.of_entries(&self.head_entries, renames)
    }

    /// Returns the tensors of the model's vision tower, if it has one.
    pub fn of_vision_tower(&self, renames: &[(&str, &str)]) -> Option<Self> {
        self.of_entries(&self.vision_entries, renames)
    }

    fn of_entries(&self, entries: &HashMap<String, Entry>, renames: &[(&str, &str)]) -> Option<Self> {
        let entries = entries.iter().map(|(name, entry)| (renamed(name, renames), entry.clone()));
        let entries = HashMap::from_iter(entries);
        let shards = self.shards.clone();
        let unread = RefCell::new(entries.keys().cloned().collect());
        (!entries.is_empty()).then(|| Self { shards, entries, unread, ..Self::empty(self.checkpoint, self.unused) })
    }

    pub fn error(&self, tensor: &str, cause: String) -> LoadError {
        self.checkpoint.error(tensor, cause)
    }

    /// Records the Hub commit for offline use. The weights are downloaded last, so the model is complete at this point.
    fn fetched(self) -> Self {
        if let Source::Hub(repository) = &self.checkpoint.source {
            repository.remember_commit();
        }
        self
    }

    fn add_shard(&mut self, file: &str, renames: &[(&str, &str)]) -> Result<(), LoadError> {
        let checkpoint = self.checkpoint;
        let path = checkpoint.find(file)?.ok_or_else(|| checkpoint.missing(file))?;
        let stamp = FileStamp::of(&path).map_err(|error| checkpoint.error(file, error))?;
        self.stamps.insert(file.to_owned(), stamp);
        let map = if checkpoint.is_update() { copy_file(&path) } else { map_file(&path) };
        let map = map.map_err(|error| checkpoint.error(file, error))?;
        let tensors = if file == torch::FILE { torch::list_tensors(&map) } else { list_safetensors(&map) };
        for (name, info) in tensors.map_err(|cause| checkpoint.error(file, cause))? {
            let bytes = info.data_offsets.0..info.data_offsets.1;
            let encoding = match info.dtype {
                safetensors::Dtype::BF16 => Ok(Encoding::Float(Dtype::Bf16)),
                safetensors::Dtype::F16 => Ok(Encoding::Float(Dtype::F16)),
                safetensors::Dtype::F32 => Ok(Encoding::Float(Dtype::F32)),
                other => Err(format!("{other:?}")),
            };
            let entry =
                Entry { shard: self.shards.len(), encoding, shape: info.shape.clone(), bytes, interleaved_head: None };
            self.add_entry(name, entry, renames);
        }
        self.shards.push(Rc::new(map));
        Ok(())
    }

    fn add_entry(&mut self, name: String, entry: Entry, renames: &[(&str, &str)]) {
        let name = WRAPPERS.iter().fold(name, |name, wrapper| name.replace(wrapper, ""));
        if is_skipped_tensor(&name) {
            if let Some(name_in_head) = name.strip_prefix(HEAD_PREFIX) {
                self.head_entries.insert(name_in_head.to_owned(), entry);
            }
            return;
        }
        if is_vision_tensor(&name) {
            self.vision_entries.insert(name.strip_prefix("model.").unwrap_or(&name).to_owned(), entry);
            return;
        }
        let name = renamed(&name, renames);
        if !self.unread.get_mut().insert(name.clone()) {
            self.repeated.push(name.clone());
        }
        self.entries.insert(name, entry);
    }

    /// Estimates the memory that the weights take once they are loaded. `quantization_of` says how each matrix will be
    /// quantized, and `left_out` names a tensor that isn't loaded.
    pub fn loaded_bytes(
        &self,
        quantization_of: impl Fn(&str) -> Option<Quantization>,
        arithmetic: Arithmetic,
        left_out: Option<&str>,
    ) -> usize {
        let size = |(name, entry): (&String, &Entry)| {
            let is_packed = [PACKED_ENDING, ".qweight", ".weight_packed"].iter().any(|ending| name.ends_with(ending));
            let values = if is_packed { 2 * entry.bytes.len() } else { entry.shape.iter().product() };
            let columns = entry.shape.last().copied().unwrap_or(1);
            let twins = [name.replace("up_proj", "gate_proj"), name.replace("gate_proj", "up_proj")];
            // The gate and up projections are packed into one matrix, so both are widened to f32 if their types differ.
            let is_widened =
                twins.iter().filter_map(|twin| self.entries.get(twin)).any(|twin| twin.encoding != entry.encoding);
            match quantization_of(name) {
                _ if entry.shape.len() < 2 => size_of::<f32>() * values,
                Some(quantization) => {
                    Encoding::Blocks(quantization.quant(columns, Quantization::is_sensitive(name))).bytes_for(values)
                }
                None if is_widened => size_of::<f32>() * values,
                None if arithmetic == Arithmetic::Fast && self.has(&format!("{name}_scale_inv")) => 2 * values,
                None => entry.bytes.len(),
            }
        };
        self.entries.iter().filter(|(name, _)| left_out != Some(name)).map(size).sum()
    }

    pub fn is_quantized(&self) -> bool {
        self.has_weight_only() || self.entries.values().any(|entry| matches!(entry.encoding, Ok(Encoding::Blocks(_))))
    }

    /// Returns whether any tensor has weight-only quantization, for which transformers doesn't quantize activations.
    pub fn has_weight_only(&self) -> bool {
        self.entries.keys().any(|name| name.ends_with(PACKED_ENDING))
    }

    pub fn names(&self) -> BTreeSet<&str> {
        self.entries.keys().map(String::as_str).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.entries.get(name).map(|entry| entry.shape.as_slice())
    }

    pub fn is_gguf(&self) -> bool {
        matches!(self.checkpoint.source, Source::Gguf(_))
    }

    pub(super) fn is_in_memory(&self) -> bool {
        matches!(self.checkpoint.source, Source::Memory(_))
    }

    /// Returns the tensor `name`, or an error if it doesn't have `shape`. All but its last dimension count as rows.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>, LoadError> {
        let (entry, bytes) = self.read(name, shape)?;
        let fail = |cause: String| self.checkpoint.error(name, cause);
        let unsupported = |kind| fail(format!("its type is {kind}; supported are BF16, F16 and F32"));
        let columns = shape.iter().skip(1).next_back().copied().unwrap_or(1);
        let encoding = entry.encoding.clone().map_err(unsupported)?;
        if matches!(encoding, Encoding::Blocks(_)) && columns == 1 {
            return Err(fail("a vector can't be quantized".to_owned()));
        }
        let tensor = StoredTensor::new(encoding, shape.iter().product::<usize>() / columns, columns, bytes);
        Ok(entry.interleaved_head.map_or(tensor, |rows| tensor.deinterleaved(rows)))
    }

    /// Returns the raw bytes of a quantized tensor (such as `U8`) that can only be decoded with another tensor.
    pub fn codes(&self, name: &str, kind: &str, shape: &[usize]) -> Result<&[u8], LoadError> {
        match self.read(name, shape)? {
            (Entry { encoding: Err(stored), .. }, bytes) if stored == kind => Ok(bytes),
            _ => Err(self.checkpoint.error(name, format!("its type must be {kind}"))),
        }
    }

    pub fn is_fp8(&self, name: &str) -> bool {
        self.entries.get(name).is_some_and(|entry| entry.encoding.as_ref().is_err_and(|kind| kind == FP8))
    }

    fn read(&self, name: &str, shape: &[usize]) -> Result<(&Entry, &[u8]), LoadError> {
        let fail = |cause: String| self.checkpoint.error(name, cause);
        let entry = self.entries.get(name).ok_or_else(|| fail("the weights have no such tensor".to_owned()))?;
        // GGUF converters drop dimensions of size one.
        let squeezed = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        let matches_squeezed =
            self.is_gguf() && entry.shape.last() == shape.last() && squeezed(&entry.shape) == squeezed(shape);
        if entry.shape != shape && !matches_squeezed {
            return Err(fail(format!("its shape is {:?}, but the model's settings imply {shape:?}", entry.shape)));
        }
        self.skip(name);
        Ok((entry, &self.file_of(entry)[entry.bytes.clone()]))
    }

    fn file_of(&self, entry: &Entry) -> &[u8] {
        match &self.checkpoint.source {
            Source::Gguf(gguf) => &gguf.parts[entry.shard],
            Source::Memory(tensors) => tensors[entry.shard].bytes(),
            _ => &self.shards[entry.shard],
        }
    }

    /// Yields every tensor with its name and its bytes, including those of an MTP head and a vision tower, in file
    /// order.
    pub(super) fn stored(&self) -> impl Iterator<Item = (String, &Entry, &[u8])> {
        let of_head = self.head_entries.iter().map(|(name, entry)| (format!("{HEAD_PREFIX}{name}"), entry));
        let mut all: Vec<_> = self
            .entries
            .iter()
            .chain(&self.vision_entries)
            .map(|(name, entry)| (name.clone(), entry))
            .chain(of_head)
            .collect();
        all.sort_by_key(|(_, entry)| (entry.shard, entry.bytes.start));
        all.into_iter().map(|(name, entry)| (name, entry, &self.file_of(entry)[entry.bytes.clone()]))
    }

    pub(super) fn has_only_zeros_after(&self, entry: &Entry) -> bool {
        self.file_of(entry)[entry.bytes.end..].iter().all(|&byte| byte == 0)
    }

    /// Returns the folder with its links resolved, if the weights are from a local folder.
    pub(super) fn folder(&self) -> Option<PathBuf> {
        match &self.checkpoint.source {
            Source::Folder(folder) | Source::Update(folder, ..) => folder.canonicalize().ok(),
            Source::Hub(_) | Source::Gguf(_) | Source::Memory(_) => None,
        }
    }

    /// Marks a tensor as read, so that one that transformers ignores isn't reported as unused.
    pub fn skip(&self, name: &str) {
        self.unread.borrow_mut().remove(name);
    }

    /// Reports the tensors that were never read.
    pub fn check_all_read(&self) -> Result<(), LoadError> {
        let unread = Vec::from_iter(self.unread.borrow().iter().cloned());
        self.unused.report(self.checkpoint, &unread, "this architecture has no use for such a tensor")
    }
}

/// Lists the tensors in a safetensors file, with offsets from the start of the file.
fn list_safetensors(file: &[u8]) -> Result<Vec<(String, TensorInfo)>, String> {
    let (header_bytes, metadata) =
        SafeTensors::read_metadata(file).map_err(|error| format!("not a whole safetensors file ({error})"))?;
    let data = size_of::<u64>() + header_bytes;
    let placed = |info: &TensorInfo| TensorInfo {
        data_offsets: (data + info.data_offsets.0, data + info.data_offsets.1),
        ..info.clone()
    };
    Ok(metadata.tensors().into_iter().map(|(name, info)| (name, placed(info))).collect())
}

fn renamed(name: &str, renames: &[(&str, &str)]) -> String {
    renames.iter().fold(name.to_owned(), |name, (stored, ours)| name.replace(stored, ours))
}

/// Returns the files named like `model-00001-of-00002.safetensors`. If their totals differ, it returns those with the
/// total that sorts first.
fn numbered_shards(files: &[String]) -> Option<BTreeSet<String>> {
    let count_of = |file: &String| Some(file.rsplit_once("-of-")?.1.to_owned());
    let count = files.iter().filter_map(count_of).min()?;
    Some(files.iter().filter(|file| count_of(file).as_ref() == Some(&count)).cloned().collect())
}
