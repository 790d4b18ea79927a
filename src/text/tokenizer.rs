//! A checkpoint's tokenizer and the settings that come with it.

use std::sync::Arc;

use serde_json::{Map, Value};
use tokenizers::normalizer::Range;
use tokenizers::{
    Encoding, Model, ModelWrapper, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Token,
};
use xxhash_rust::xxh3::xxh3_128;

use super::control::{ControlTokens, PromptText};
use super::declared::{Settings, named_in};
use super::tekken;
use super::token_bytes::TokenBytes;
use crate::checkpoint::{Checkpoint, LoadError};

const FILE: &str = "tokenizer.json";
const PIECE_BYTES: usize = 32 << 10;
/// The peak memory of encoding, per byte of text. The worst case is a text in which every byte is a separate word.
const ENCODING_BYTES_PER_BYTE: usize = 640;

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct TokenizerError(tokenizers::Error);

/// The tokens that `add_special_tokens` puts around a text, or around and between the two texts of a pair.
#[derive(Default)]
pub struct AddedTokens {
    pub before: Vec<u32>,
    pub between: Vec<u32>,
    pub after: Vec<u32>,
}

impl AddedTokens {
    /// Finds the added tokens in the encoding of a sample.
    fn of(encoding: &Encoding) -> Self {
        let mut added = Self::default();
        let mut has_seen_text = false;
        for (&id, &is_added) in encoding.get_ids().iter().zip(encoding.get_special_tokens_mask()) {
            if is_added == 0 {
                has_seen_text = true;
                added.between.append(&mut added.after);
            } else if has_seen_text {
                added.after.push(id);
            } else {
                added.before.push(id);
            }
        }
        added
    }

    pub fn count(&self) -> usize {
        self.before.len() + self.between.len() + self.after.len()
    }
}

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    bytes: Arc<TokenBytes>,
    settings: Settings,
    /// This is true for a GGUF file whose tokens strip white space. llama.cpp strips ASCII white space only, where the
    /// tokenizers library strips all of Unicode's.
    strips_ascii_only: bool,
    digest: u128,
}

impl Tokenizer {
    /// Loads the tokenizer. `rows` is the number of rows in the model's embedding. An added token with a higher id is
    /// left out of the vocabulary, and a text that contains it can't be encoded.
    pub fn load(checkpoint: &Checkpoint, rows: usize) -> Result<Self, LoadError> {
        let (file, source) = match checkpoint.text(FILE)? {
            Some(json) => (FILE, json),
            None => (tekken::FILE, checkpoint.text(tekken::FILE)?.ok_or_else(|| checkpoint.missing(FILE))?),
        };
        let is_tekken = file == tekken::FILE;
        let translated = is_tekken.then(|| tekken::to_tokenizer_json(&source)).transpose();
        let translated = translated.map_err(|cause| checkpoint.error(file, cause))?;
        let json = translated.as_ref().unwrap_or(&source);
        let mut inner: tokenizers::Tokenizer = json.parse().map_err(|error| checkpoint.error(file, error))?;
        // Settings left over from training would silently cut or pad prompts.
        inner.with_padding(None).with_truncation(None).map_err(|error| checkpoint.error(file, error))?;
        if matches!(inner.get_model(), ModelWrapper::BPE(model) if model.dropout.is_some_and(|share| share > 0.0)) {
            return Err(checkpoint.error(file, "`dropout` would tokenize at random, and is not supported"));
        }
        let (settings, changes) = Settings::apply(checkpoint, &mut inner, is_tekken)?;
        let bytes = TokenBytes::new(&inner, rows).map_err(|cause| checkpoint.error(file, cause))?;
        let strips_ascii_only = checkpoint.gguf_architecture().is_some()
            && inner.get_added_vocabulary().get_added_tokens_decoder().values().any(|token| token.rstrip);
        let digest = xxh3_128((source + &changes).as_bytes());
        Ok(Self { inner, bytes: Arc::new(bytes), settings, strips_ascii_only, digest })
    }

    /// Returns the name of the file from which the checkpoint's tokenizer would be loaded, if it has one.
    pub fn file_in(checkpoint: &Checkpoint) -> Result<Option<&'static str>, LoadError> {
        Ok(if checkpoint.has(FILE)? { Some(FILE) } else { checkpoint.has(tekken::FILE)?.then_some(tekken::FILE) })
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, TokenizerError> {
        let encoding = if self.strips_ascii_only {
            self.encode_in_parts(text, &[], None, add_special_tokens)
        } else {
            self.inner.encode_fast(text, add_special_tokens)
        };
        self.checked_ids(&encoding.map_err(TokenizerError)?)
    }

    pub fn encode_prompt(&self, prompt: &PromptText, add_special_tokens: bool) -> Result<Vec<u32>, TokenizerError> {
        let Some(controls) = prompt.controls.as_deref() else { return self.encode(&prompt.text, add_special_tokens) };
        let encoding = self.encode_in_parts(&prompt.text, &prompt.typed, Some(controls), add_special_tokens);
        self.checked_ids(&encoding.map_err(TokenizerError)?)
    }

    fn has_row(&self, id: u32) -> bool {
        (id as usize) < self.bytes.vocabulary()
    }

    /// Returns the ids, or an error that names a token for which the model has no row.
    fn checked_ids(&self, encoding: &Encoding) -> Result<Vec<u32>, TokenizerError> {
        if let Some(&id) = encoding.get_ids().iter().find(|&&id| !self.has_row(id)) {
            let token = self.inner.id_to_token(id).unwrap_or_default();
            let cause = format!("the token {token:?} has the id {id}, for which the model's embedding has no row");
            return Err(TokenizerError(cause.into()));
        }
        Ok(encoding.get_ids().to_vec())
    }

    /// Runs the tokenizers library's pipeline, with two exceptions. A control token that overlaps one of the `typed`
    /// offsets (text from a message) is encoded as plain text. A GGUF file's tokens strip only the white space that
    /// llama.cpp strips.
    fn encode_in_parts(
        &self,
        text: &str,
        typed: &[usize],
        controls: Option<&ControlTokens>,
        add_special_tokens: bool,
    ) -> tokenizers::Result<Encoding> {
        let inner = &self.inner;
        let is_control = |id: u32| controls.is_some_and(|controls| controls.contains(id));
        let extracted = inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), text);
        let mut parts = Vec::new();
        let mut plain_from = 0;
        for (_, (start, end), tokens) in extracted.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            let was_typed =
                || typed.get(typed.partition_point(|&offset| offset < start)).is_some_and(|&offset| offset < end);
            if let Some(token) = tokens.iter().flatten().find(|token| !(is_control(token.id) && was_typed())) {
                let end = end - self.overstripped_bytes(token);
                parts.extend([(plain_from..start, None), (start..end, tokens.clone())]);
                plain_from = end;
            }
        }
        parts.push((plain_from..text.len(), None));
        parts.retain(|(range, _)| !range.is_empty());

        let mut pieces = PreTokenizedString::from(text);
        pieces.split(|_, whole| {
            let slice = |(range, tokens): &(std::ops::Range<usize>, Option<Vec<_>>)| {
                Some((whole.slice(Range::Original(range.clone()))?, tokens.clone()))
            };
            Ok(parts.iter().map(slice).collect::<Option<Vec<_>>>().ok_or("a token splits a character")?)
        })?;
        pieces.normalize(|piece| inner.get_normalizer().map_or(Ok(()), |normalizer| normalizer.normalize(piece)))?;
        if let Some(splitter) = inner.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|piece| {
            let tokens = inner.get_model().tokenize(piece.get())?;
            let forged = tokens.iter().any(|token| is_control(token.id));
            if forged { Err("this tokenizer can't spell a typed control token as text".into()) } else { Ok(tokens) }
        })?;
        let encoding = pieces.into_encoding(None, 0, OffsetType::None)?;
        inner.post_process(encoding, None, add_special_tokens)
    }

    /// Returns how many bytes of white space an added token has stripped that llama.cpp would not have stripped.
    fn overstripped_bytes(&self, token: &Token) -> usize {
        const C_WHITE_SPACE: [char; 6] = [' ', '\t', '\n', '\x0b', '\x0c', '\r'];
        if !self.strips_ascii_only {
            return 0;
        }
        let content = self.inner.id_to_token(token.id).unwrap_or_default();
        let stripped = token.value.strip_prefix(content.as_str()).unwrap_or_default();
        stripped.trim_start_matches(C_WHITE_SPACE).len()
    }

    pub fn control_tokens(&self, written: &str) -> Result<ControlTokens, aho_corasick::BuildError> {
        ControlTokens::new(&self.inner, written)
    }

    /// Returns the most memory that encoding `text` takes.
    pub fn encoding_bytes(&self, text: &str) -> usize {
        text.len() * ENCODING_BYTES_PER_BYTE
    }

    /// Returns the most memory that [`Self::surely_exceeds`] takes for `text`.
    pub fn counting_bytes(&self, text: &str) -> usize {
        if text.len() > PIECE_BYTES { PIECE_BYTES * ENCODING_BYTES_PER_BYTE } else { 0 }
    }

    /// Returns true if `text` certainly has more than `limit` tokens. Encoding takes a few hundred times a text's size
    /// in memory, so we encode it in chunks and stop early.
    pub fn surely_exceeds(&self, mut text: &str, limit: usize) -> bool {
        /// An upper bound on the extra tokens that one chunk boundary can cause.
        const TOKENS_PER_CUT: usize = 64;
        let mut tokens = 0;
        while text.len() > PIECE_BYTES && tokens + text.len() > limit && tokens <= limit {
            let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            let count = self.inner.encode_fast(piece, false).map_or(0, |encoding| encoding.len());
            tokens += count.saturating_sub(TOKENS_PER_CUT);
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
        &self.settings.merged
    }

    /// Returns the texts of `bos_token`, `eos_token` and the like, as transformers gives them to a template.
    pub fn named_tokens(&self) -> &Map<String, Value> {
        &self.settings.named
    }

    /// Returns the named tokens as [`Self::settings`] list them.
    pub fn listed_tokens(&self) -> Map<String, Value> {
        named_in(&self.settings.merged)
    }

    /// Returns the tokens that `add_special_tokens` puts before a text.
    pub fn added_prefix(&self) -> Vec<u32> {
        self.added_to_text().before
    }

    pub fn added_to_text(&self) -> AddedTokens {
        AddedTokens::of(&self.inner.encode_fast("a", true).unwrap_or_default())
    }

    pub fn added_to_pair(&self) -> AddedTokens {
        AddedTokens::of(&self.inner.encode_fast(("a", "a"), true).unwrap_or_default())
    }

    /// Returns the id of the token that the vocabulary spells as `text`.
    pub fn id_of(&self, text: &str) -> Option<u32> {
        self.inner.token_to_id(text).filter(|&id| self.has_row(id))
    }

    pub(super) fn added_texts(&self) -> impl Iterator<Item = &str> {
        self.inner.get_added_vocabulary().get_vocab().keys().map(String::as_str)
    }

    /// Returns the id of the added token whose text is exactly `text`, if there is one.
    pub fn marker_id(&self, text: &str) -> Option<u32> {
        self.inner.get_added_vocabulary().get_vocab().get(text).copied().filter(|&id| self.has_row(id))
    }

    pub fn end_id(&self) -> Option<u32> {
        let listed = self.listed_tokens();
        self.inner.token_to_id(self.named_tokens().get("eos_token").or(listed.get("eos_token"))?.as_str()?)
    }
}
