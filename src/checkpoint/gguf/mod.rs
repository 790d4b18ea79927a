//! A GGUF file, translated into the folder that it was made from, so that one loader reads both.

mod header;
mod names;
mod settings;
mod tokenizer;

use std::collections::HashMap;

use header::Header;
use settings::ROPE_DIVISORS;
use tokenizer::Vocabulary;

use super::entry::Entry;

pub struct Gguf {
    /// Settings files by name.
    pub texts: HashMap<&'static str, String>,
    pub tensors: HashMap<String, Entry>,
}

impl Gguf {
    pub fn parse(file: &[u8]) -> Result<Self, String> {
        let header = Header::parse(file)?;
        let config = header.model_config(file)?;
        let vocabulary = Vocabulary::new(&header.metadata)?;
        let texts = [
            ("config.json", config),
            ("tokenizer.json", vocabulary.to_json()?),
            ("tokenizer_config.json", header.tokenizer_config(&vocabulary)),
            ("generation_config.json", header.generation_config(&vocabulary)),
        ];
        let mut tensors = HashMap::new();
        for tensor in header.tensors.iter().filter(|tensor| tensor.name != ROPE_DIVISORS) {
            let name = names::translate(&tensor.name)
                .ok_or_else(|| format!("the tensor {:?} is not supported", tensor.name))?;
            let entry = Entry {
                shard: 0,
                encoding: Ok(tensor.encoding),
                shape: tensor.shape.clone(),
                bytes: tensor.bytes.clone(),
                interleaved_head: header
                    .interleaved_head()
                    .filter(|_| name.contains("q_proj") || name.contains("k_proj")),
            };
            if tensors.insert(name, entry).is_some() {
                return Err(format!("the header is damaged: it has the tensor {:?} twice", tensor.name));
            }
        }
        Ok(Self { texts: texts.map(|(name, json)| (name, json.to_string())).into(), tensors })
    }
}
