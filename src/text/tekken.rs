//! Translates Mistral's `tekken.json`, which lists tiktoken's ranked byte strings, into a `tokenizer.json`.

use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::token_bytes::byte_level_alphabet;
use crate::checkpoint::{byte_level, split_by_pattern};

pub const FILE: &str = "tekken.json";
const BOS: &str = "<s>";
/// Files before version 11 may leave their special tokens to the reader.
const FIRST_SPECIAL_TOKENS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] \
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] \
    [/SYSTEM_PROMPT] [TOOL_CONTENT]";
/// Finding a token's merges takes time that grows with the square of its length.
const MAX_TOKEN_BYTES: usize = 1024;

#[derive(Deserialize)]
struct File {
    config: FileConfig,
    vocab: Vec<RankedBytes>,
    special_tokens: Option<Vec<SpecialToken>>,
}

#[derive(Deserialize)]
struct FileConfig {
    pattern: String,
    version: String,
    /// The file lists more tokens than the model uses. This counts the special ones too.
    default_vocab_size: usize,
    default_num_special_tokens: u16,
}

#[derive(Deserialize)]
struct RankedBytes {
    rank: usize,
    token_bytes: String,
}

#[derive(Deserialize)]
struct SpecialToken {
    rank: usize,
    token_str: String,
}

impl File {
    /// Returns the special tokens, which take the first ids.
    fn special_tokens(&self) -> Result<Vec<String>, String> {
        let mut texts = match &self.special_tokens {
            Some(listed) if listed.iter().enumerate().all(|(index, token)| token.rank == index) => {
                Vec::from_iter(listed.iter().map(|token| token.token_str.clone()))
            }
            Some(_) => return Err("the ranks of `special_tokens` must count up from 0".to_owned()),
            None if ["v1", "v2", "v3", "v7"].contains(&self.config.version.as_str()) => {
                FIRST_SPECIAL_TOKENS.split(' ').map(str::to_owned).collect()
            }
            None => return Err("`special_tokens` is missing".to_owned()),
        };
        let count = usize::from(self.config.default_num_special_tokens);
        if texts.len() > count {
            return Err("there are more special tokens than `default_num_special_tokens`".to_owned());
        }
        texts.extend((texts.len()..count).map(|id| format!("<SPECIAL_{id}>")));
        Ok(texts)
    }

    /// Returns the other tokens in the order of their ranks, spelled as in a byte-level vocabulary.
    fn plain_tokens(&self) -> Result<Vec<String>, String> {
        let count = self.config.default_vocab_size.checked_sub(self.config.default_num_special_tokens.into());
        let used = count.filter(|&count| count >= 256).and_then(|count| self.vocab.get(..count));
        let used = used.ok_or("`default_vocab_size` doesn't fit `vocab`")?;
        let letters =
            HashMap::<u8, char>::from_iter(byte_level_alphabet().into_iter().map(|(letter, byte)| (byte, letter)));
        let spell = |(rank, token): (usize, &RankedBytes)| {
            let bytes = BASE64_STANDARD.decode(&token.token_bytes).unwrap_or_default();
            // A byte without a token would be dropped from every text.
            let has_own_byte = u8::try_from(rank).map_or(true, |byte| bytes == [byte]);
            let is_sound = token.rank == rank && has_own_byte && (1..=MAX_TOKEN_BYTES).contains(&bytes.len());
            let spelling = is_sound.then(|| bytes.iter().map(|byte| letters[byte]).collect());
            spelling.ok_or_else(|| format!("entry {rank} of `vocab` is damaged"))
        };
        used.iter().enumerate().map(spell).collect()
    }
}

/// tiktoken merges the pair whose joined bytes have the lowest rank, so each way to split a token in two is a merge.
fn merges_of(tokens: &[String]) -> Vec<(&str, &str)> {
    let ranks = HashMap::<&str, usize>::from_iter(tokens.iter().map(String::as_str).zip(0..));
    let mut merges = Vec::new();
    for token in tokens {
        let first_own = merges.len();
        let splits = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        merges.extend(splits.filter(|(left, right)| ranks.contains_key(left) && ranks.contains_key(right)));
        merges[first_own..].sort_by_key(|(left, right)| (ranks[left], ranks[right]));
    }
    merges
}

/// Like mistral-common, the tokenizer puts `<s>` before a text.
pub fn to_tokenizer_json(text: &str) -> Result<String, String> {
    let file: File = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let special = file.special_tokens()?;
    let plain = file.plain_tokens()?;
    let mut vocab = Map::new();
    for (id, token) in special.iter().chain(&plain).enumerate() {
        if vocab.insert(token.clone(), id.into()).is_some() {
            return Err(format!("the token {token:?} has two ids"));
        }
    }
    let bos_id = special.iter().position(|token| token == BOS).ok_or("no special token is <s>")?;
    let added = special.iter().enumerate().map(|(id, content)| {
        json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let bos_and = |sequence: &str| {
        [json!({"SpecialToken": {"id": BOS, "type_id": 0}}), json!({"Sequence": {"id": sequence, "type_id": 0}})]
    };
    let pair = [bos_and("A"), bos_and("B")].concat();
    let tokenizer = json!({
        "added_tokens": Value::from_iter(added),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": split_by_pattern(&file.config.pattern)},
        "model": {"type": "BPE", "ignore_merges": true, "vocab": vocab, "merges": merges_of(&plain)},
        "post_processor": {
            "type": "TemplateProcessing", "single": bos_and("A"), "pair": pair,
            "special_tokens": {BOS: {"id": BOS, "ids": [bos_id], "tokens": [BOS]}},
        },
        "decoder": byte_level(false),
    });
    Ok(tokenizer.to_string())
}
