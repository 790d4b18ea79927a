//! A checkpoint's tokenizer and the settings that come with it.

use std::sync::Arc;

use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_128;

use super::token_bytes::TokenBytes;
use crate::checkpoint::{Checkpoint, LoadError};

const FILE: &str = "tokenizer.json";

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    bytes: Arc<TokenBytes>,
    /// `tokenizer_config.json`.
    settings: Map<String, Value>,
    digest: u128,
}

impl Tokenizer {
    pub fn load(checkpoint: &Checkpoint) -> Result<Self, LoadError> {
        let json = checkpoint.text(FILE)?.ok_or_else(|| checkpoint.missing(FILE))?;
        let mut inner: tokenizers::Tokenizer = json.parse().map_err(|error| checkpoint.error(FILE, error))?;
        // Settings left over from training would silently cut or pad prompts.
        inner.with_padding(None).with_truncation(None).map_err(|error| checkpoint.error(FILE, error))?;
        let bytes = TokenBytes::new(&inner).map_err(|cause| checkpoint.error(FILE, cause))?;
        let mut settings: Map<String, Value> = checkpoint.json("tokenizer_config.json")?.unwrap_or_default();
        for (name, token) in checkpoint.json::<Map<String, Value>>("special_tokens_map.json")?.unwrap_or_default() {
            settings.entry(name).or_insert(token);
        }
        Ok(Self { inner, bytes: Arc::new(bytes), settings, digest: xxh3_128(json.as_bytes()) })
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, String> {
        let encoding = self.inner.encode_fast(text, add_special_tokens).map_err(|error| error.to_string())?;
        Ok(encoding.get_ids().to_vec())
    }

    pub fn bytes(&self) -> &Arc<TokenBytes> {
        &self.bytes
    }

    pub fn digest(&self) -> u128 {
        self.digest
    }

    pub(super) fn setting(&self, name: &str) -> Option<&Value> {
        self.settings.get(name)
    }

    /// `bos_token`, `eos_token` and the like, with their texts.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let named = self.settings.iter().filter(|(name, _)| name.ends_with("_token"));
        named.filter_map(|(name, token)| Some((name.as_str(), token.as_str().or(token["content"].as_str())?)))
    }

    pub fn end_id(&self) -> Option<u32> {
        self.named_tokens().find(|(name, _)| *name == "eos_token").and_then(|(_, text)| self.inner.token_to_id(text))
    }
}
