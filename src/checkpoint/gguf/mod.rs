//! Presents a GGUF file as the model folder that it was made from, so that one loader reads both.

mod header;
mod names;
mod settings;
mod tokenizer;

use std::collections::HashMap;
use std::ops::Deref;

use header::Header;
pub use names::GgufTensors;
pub use settings::GgufArchitecture;
use settings::ROPE_DIVISORS;
use tokenizer::Vocabulary;

use super::entry::Entry;

pub(super) struct Gguf<File> {
    pub file: File,
    header: Header,
}

impl<File: Deref<Target = [u8]>> Gguf<File> {
    pub fn parse(file: File) -> Result<Self, String> {
        Ok(Self { header: Header::parse(&file)?, file })
    }

    pub fn architecture(&self) -> GgufArchitecture<'_> {
        self.header.architecture()
    }

    /// Returns the text of the settings file `name`, if the metadata stands for such a file.
    pub fn text(&self, name: &str) -> Result<Option<String>, String> {
        let (header, vocabulary) = (&self.header, || Vocabulary::new(&self.header.metadata));
        let json = match name {
            "config.json" => header.model_config(&self.file)?,
            "tokenizer.json" => vocabulary()?.to_json()?,
            "tokenizer_config.json" => header.tokenizer_config(&vocabulary()?),
            "generation_config.json" => header.generation_config(&vocabulary()?),
            _ => return Ok(None),
        };
        Ok(Some(json.to_string()))
    }

    /// Returns the tensors under the names that transformers gives them.
    pub fn entries(&self, family: &GgufTensors) -> Result<HashMap<String, Entry>, String> {
        let (mut entries, head_dim) = (HashMap::new(), self.header.head_dim()? as usize);
        for tensor in self.header.tensors.iter().filter(|tensor| tensor.name != ROPE_DIVISORS) {
            let name = family
                .translate(&tensor.name)
                .ok_or_else(|| format!("the tensor {:?} is not supported", tensor.name))?;
            let is_rotated = [".attn_q.", ".attn_k."].iter().any(|stem| tensor.name.contains(stem));
            let entry = Entry {
                shard: 0,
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
