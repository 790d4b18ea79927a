//! A checkpoint's tokenizer and the settings that come with it.

use std::sync::Arc;

use serde_json::{Map, Value};
use tokenizers::normalizer::Range;
use tokenizers::{Model, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};
use xxhash_rust::xxh3::xxh3_128;

use super::control::{ControlTokens, PromptText};
use super::token_bytes::TokenBytes;
use crate::checkpoint::{Checkpoint, LoadError};

const FILE: &str = "tokenizer.json";

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct TokenizerError(tokenizers::Error);

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    bytes: Arc<TokenBytes>,
    controls: ControlTokens,
    /// The contents of `tokenizer_config.json`, with missing entries filled in from `special_tokens_map.json`.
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
        let controls = ControlTokens::new(&inner).map_err(|cause| checkpoint.error(FILE, cause))?;
        let mut settings: Map<String, Value> = checkpoint.json("tokenizer_config.json")?.unwrap_or_default();
        for (name, token) in checkpoint.json::<Map<String, Value>>("special_tokens_map.json")?.unwrap_or_default() {
            settings.entry(name).or_insert(token);
        }
        Ok(Self { inner, bytes: Arc::new(bytes), controls, settings, digest: xxh3_128(json.as_bytes()) })
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, TokenizerError> {
        let encoding = self.inner.encode_fast(text, add_special_tokens).map_err(TokenizerError)?;
        Ok(encoding.get_ids().to_vec())
    }

    pub fn encode_prompt(&self, prompt: &PromptText, add_special_tokens: bool) -> Result<Vec<u32>, TokenizerError> {
        if prompt.typed.is_empty() {
            return self.encode(&prompt.text, add_special_tokens);
        }
        self.encode_guarded(prompt, add_special_tokens).map_err(TokenizerError)
    }

    /// Runs the tokenizers library's own pipeline, except that control tokens that were typed into a message stay text.
    fn encode_guarded(&self, prompt: &PromptText, add_special_tokens: bool) -> tokenizers::Result<Vec<u32>> {
        let (inner, PromptText { text, typed }) = (&self.inner, prompt);
        let extracted = inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), text);
        let (mut parts, mut plain_from) = (Vec::new(), 0);
        for (_, (start, end), tokens) in extracted.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            let was_typed =
                || typed.get(typed.partition_point(|&offset| offset < start)).is_some_and(|&offset| offset < end);
            if tokens.iter().flatten().any(|token| !(self.controls.contains(token.id) && was_typed())) {
                parts.extend([(plain_from..start, None), (start..end, tokens.clone())]);
                plain_from = end;
            }
        }
        parts.push((plain_from..text.len(), None));
        parts.retain(|(range, _)| !range.is_empty());

        let mut pieces = PreTokenizedString::from(text.as_str());
        pieces.split(|_, whole| {
            let slice = |(range, tokens): &(std::ops::Range<usize>, Option<Vec<_>>)| {
                Some((whole.slice(Range::Original(range.clone()))?, tokens.clone()))
            };
            Ok(parts.iter().map(slice).collect::<Option<Vec<_>>>().ok_or("a token splits a character")?)
        })?;
        pieces.normalize(|piece| inner.get_normalizer().map_or(Ok(()), |normalizer| normalizer.normalize(piece)))?;
        inner.get_pre_tokenizer().map_or(Ok(()), |splitter| splitter.pre_tokenize(&mut pieces))?;
        pieces.tokenize(|piece| {
            let tokens = inner.get_model().tokenize(piece.get())?;
            let forged = tokens.iter().any(|token| self.controls.contains(token.id));
            if forged { Err("this tokenizer can't spell a typed control token as text".into()) } else { Ok(tokens) }
        })?;
        let encoding = pieces.into_encoding(None, 0, OffsetType::None)?;
        Ok(inner.post_process(encoding, None, add_special_tokens)?.get_ids().to_vec())
    }

    pub fn controls(&self) -> &ControlTokens {
        &self.controls
    }

    /// Returns true if `text` surely has more than `limit` tokens. Encoding takes a few hundred times a text's size in
    /// memory, so this goes piece by piece and stops early.
    pub fn surely_exceeds(&self, mut text: &str, limit: usize) -> bool {
        const PIECE_BYTES: usize = 64 << 10;
        /// Cutting the text between two pieces adds fewer tokens than this.
        const TOKENS_PER_CUT: usize = 64;
        let mut tokens = 0;
        while text.len() > PIECE_BYTES && tokens + text.len() > limit && tokens <= limit {
            let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            tokens += self.encode(piece, false).map_or(0, |ids| ids.len().saturating_sub(TOKENS_PER_CUT));
            text = rest;
        }
        tokens > limit
    }

    /// Decodes `ids` as transformers does, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String, TokenizerError> {
        self.inner.decode(ids, false).map_err(TokenizerError)
    }

    pub fn bytes(&self) -> &Arc<TokenBytes> {
        &self.bytes
    }

    pub fn digest(&self) -> u128 {
        self.digest
    }

    pub fn settings(&self) -> &Map<String, Value> {
        &self.settings
    }

    /// Yields the names and texts of `bos_token`, `eos_token` and the like.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let named = self.settings.iter().filter(|(name, _)| name.ends_with("_token"));
        named.filter_map(|(name, token)| Some((name.as_str(), token.as_str().or(token["content"].as_str())?)))
    }

    /// Returns how many tokens `add_special_tokens` puts before a text.
    pub fn added_prefix_len(&self) -> usize {
        let mask = self.inner.encode_fast("a", true).map(|encoding| encoding.get_special_tokens_mask().to_vec());
        mask.unwrap_or_default().iter().take_while(|&&added| added == 1).count()
    }

    /// Returns the tokens that open and close a model's reasoning, if it has them.
    pub fn thinking_markers(&self) -> Option<[u32; 2]> {
        Some([self.inner.token_to_id("<think>")?, self.inner.token_to_id("</think>")?])
    }

    /// Returns the id of the added token whose text is exactly `text`, if there is one.
    pub fn marker_id(&self, text: &str) -> Option<u32> {
        self.inner.get_added_vocabulary().get_vocab().get(text).copied()
    }

    pub fn end_id(&self) -> Option<u32> {
        self.named_tokens().find(|(name, _)| *name == "eos_token").and_then(|(_, text)| self.inner.token_to_id(text))
    }
}
