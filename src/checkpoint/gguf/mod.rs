//! Presents a GGUF file as the model folder that it was made from, so that one loader reads both.

mod header;
mod names;
mod settings;
mod splitter;
mod tokenizer;

use std::collections::HashMap;
use std::ops::Deref;

use header::{Header, TensorInfo};
pub use names::GgufTensors;
use serde_json::Value;
pub use settings::GgufArchitecture;
use settings::ROPE_TENSORS;
pub use splitter::{byte_level, split_by_pattern};
use tokenizer::Vocabulary;

use super::entry::Entry;

pub(super) struct Gguf<File> {
    /// The model's files. A split model has several, and the first one holds the metadata.
    pub parts: Vec<File>,
    header: Header,
}

impl<File: Deref<Target = [u8]>> Gguf<File> {
    pub fn parse(file: File) -> Result<Self, String> {
        Ok(Self { header: Header::parse(&file)?, parts: vec![file] })
    }

    /// Reads the file `name`, and if that is the first part of a split file, the other parts beside it.
    pub fn open(name: &str, mut read: impl FnMut(&str) -> Result<File, String>) -> Result<Self, String> {
        let mut whole = Self::parse(read(name)?)?;
        let split = |gguf: &Self, key: &str| gguf.header.metadata.get(&format!("split.{key}")).and_then(Value::as_u64);
        let Some(count @ 2..) = split(&whole, "count") else { return Ok(whole) };
        let ending = |part: u64| format!("-{:05}-of-{count:05}.gguf", part + 1);
        let stem = name.strip_suffix(&ending(0)).filter(|_| split(&whole, "no") == Some(0));
        let stem = stem.ok_or_else(|| {
            format!("it is one part of a split file; give the first, whose name ends in {}", ending(0))
        })?;
        for index in 1..count {
            let name = [stem, &ending(index)].concat();
            let next = read(&name).and_then(Self::parse).map_err(|cause| format!("its part {name}: {cause}"))?;
            if [split(&next, "no"), split(&next, "count")] != [Some(index), Some(count)] {
                return Err(format!("{name} is not part {} of {count}", index + 1));
            }
            for tensor in next.header.tensors {
                whole.header.tensors.push(TensorInfo { part: index as usize, ..tensor });
            }
            whole.parts.extend(next.parts);
        }
        Ok(whole)
    }

    pub fn architecture(&self) -> GgufArchitecture<'_> {
        self.header.architecture()
    }

    /// Builds the config file `name` from the metadata. Returns `None` if GGUF has no equivalent of that file.
    pub fn text(&self, name: &str) -> Result<Option<String>, String> {
        let header = &self.header;
        let vocabulary = || Vocabulary::new(&self.header.metadata);
        let json = match name {
            "config.json" => header.model_config(&self.parts)?,
            "tokenizer.json" => vocabulary()?.to_json()?,
            "tokenizer_config.json" => header.tokenizer_config(&vocabulary()?),
            "generation_config.json" => header.generation_config(&vocabulary()?),
            _ => return Ok(None),
        };
        Ok(Some(json.to_string()))
    }

    /// Returns the tensors under the names that transformers gives them.
    pub fn entries(&self, family: &GgufTensors) -> Result<HashMap<String, Entry>, String> {
        let mut entries = HashMap::new();
        let head_dim = self.header.head_dim()? as usize;
        for tensor in &self.header.tensors {
            if ROPE_TENSORS.contains(&&*tensor.name) || self.header.only_drafts(&tensor.name) {
                continue;
            }
            let name = family
                .translate(&tensor.name)
                .ok_or_else(|| format!("the tensor {:?} is not supported", tensor.name))?;
            let is_rotated = [".attn_q.", ".attn_k."].iter().any(|stem| tensor.name.contains(stem));
            let entry = Entry {
                shard: tensor.part,
                encoding: Ok(tensor.encoding),
                shape: tensor.shape.clone(),
                bytes: tensor.bytes.clone(),
                interleaved_head: (family.interleaves_heads && is_rotated).then_some(head_dim),
            };
            if entries.insert(name, entry).is_some() {
                return Err(format!("the header is damaged: it has the tensor {:?} twice", tensor.name));
            }
        }
        Ok(entries)
    }
}
