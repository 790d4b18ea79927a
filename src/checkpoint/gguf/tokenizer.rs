//! Translates a GGUF file's vocabulary into the `tokenizer.json` that it was made from.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::splitter::{SPLITTERS, byte_level};

const NORMAL: u64 = 1;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
/// Pieces are limited in length, because finding a piece's merges takes quadratic time.
const MAX_PIECE_BYTES: usize = 256;
/// Some converters mark these end tokens as normal tokens, but llama.cpp still treats them as control tokens. It does
/// the same for `</s>`, which we leave out because it is ordinary text in Qwen's vocabulary.
const ALWAYS_CONTROL: [&str; 9] = [
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
];
/// Every added token of Phi-3 strips the white space after it (`rstrip`), except for these.
const PHI3_UNSTRIPPING: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

pub struct Vocabulary<'a> {
    metadata: &'a Map<String, Value>,
    tokens: Vec<&'a str>,
    types: &'a Value,
}

impl<'a> Vocabulary<'a> {
    pub fn new(metadata: &'a Map<String, Value>) -> Result<Self, String> {
        let mut vocabulary = Self { metadata, tokens: Vec::new(), types: &Value::Null };
        vocabulary.types = vocabulary.get("token_type");
        let tokens = vocabulary.get("tokens").as_array().and_then(|tokens| tokens.iter().map(Value::as_str).collect());
        vocabulary.tokens = tokens.ok_or("`tokenizer.ggml.tokens` must be a list of strings")?;
        // Converters invent tokens for the LM head's padding rows. We drop them so that they get no probability.
        while vocabulary.tokens.last().is_some_and(|last| *last == format!("[PAD{}]", vocabulary.tokens.len() - 1)) {
            vocabulary.tokens.pop();
        }
        Ok(vocabulary)
    }

    fn get(&self, key: &str) -> &'a Value {
        self.metadata.get(&format!("tokenizer.ggml.{key}")).unwrap_or(&Value::Null)
    }

    /// Returns the id and the text of the token that has a `role` such as `bos`.
    pub fn named(&self, role: &str) -> Option<(usize, &'a str)> {
        let id = self.get(&format!("{role}_token_id")).as_u64()? as usize;
        Some((id, self.tokens.get(id)?))
    }

    /// Returns the token with the role `bos` or `eos`, if the tokenizer adds it to every text.
    pub fn added(&self, role: &str) -> Option<(usize, &'a str)> {
        let is_llama =
            ["model", "pre"].iter().any(|key| self.get(key).as_str().is_some_and(|name| name.starts_with("llama")));
        let usually_starts = is_llama || *self.get("pre") == "tekken";
        // Gemma 4 needs its start token, although its first files say that none is added.
        let always_starts = *self.get("model") == "gemma4";
        let stated = self.get(&format!("add_{role}_token")).as_bool();
        let adds = if role == "bos" { always_starts || stated.unwrap_or(usually_starts) } else { stated == Some(true) };
        self.named(role).filter(|_| adds)
    }

    fn kind(&self, id: usize) -> u64 {
        match self.types[id].as_u64().unwrap_or(NORMAL) {
            NORMAL if ALWAYS_CONTROL.contains(&self.tokens[id]) => CONTROL,
            kind => kind,
        }
    }

    /// GGUF has no key for `rstrip`, so we recognize Phi-3 by the model's name, as llama.cpp does.
    fn is_named_phi3(&self) -> bool {
        let name = self.metadata.get("general.name").and_then(Value::as_str).unwrap_or_default().to_ascii_lowercase();
        name.contains("phi-3") || name.contains("phi3")
    }

    pub fn control_id(&self, text: &str) -> Option<usize> {
        self.id(text).filter(|&id| self.kind(id) == CONTROL)
    }

    pub fn id(&self, text: &str) -> Option<usize> {
        self.tokens.iter().position(|token| *token == text)
    }

    pub fn to_json(&self) -> Result<Value, String> {
        let mut tokenizer = match self.get("model").as_str() {
            Some("gpt2") => self.byte_level_parts()?,
            Some("llama") => self.piece_parts(self.merges_by_score()?),
            Some("gemma4") => self.piece_parts(self.listed_merges()?),
            _ => {
                return Err(format!(
                    "the tokenizer {} is not supported (only gpt2, llama and gemma4)",
                    self.get("model")
                ));
            }
        };
        let mut ids = Map::new();
        for (id, &token) in self.tokens.iter().enumerate() {
            ids.entry(token).or_insert(id.into());
        }
        tokenizer["model"]["vocab"] = ids.into();
        let is_phi3 = self.is_named_phi3();
        let added = |id: usize| {
            let strips = is_phi3 && !PHI3_UNSTRIPPING.contains(&self.tokens[id]);
            json!({"id": id, "content": self.tokens[id], "special": self.kind(id) != USER_DEFINED, "single_word": false,
                   "lstrip": false, "rstrip": strips, "normalized": false})
        };
        let is_added = |id: &usize| [UNKNOWN, CONTROL, USER_DEFINED].contains(&self.kind(*id));
        tokenizer["added_tokens"] = (0..self.tokens.len()).filter(is_added).map(added).collect();

        let mut single = vec![json!({"Sequence": {"id": "A", "type_id": 0}})];
        let mut specials = Map::new();
        for role in ["bos", "eos"] {
            if let Some((id, text)) = self.added(role) {
                let position = if role == "bos" { 0 } else { single.len() };
                single.insert(position, json!({"SpecialToken": {"id": role, "type_id": 0}}));
                specials.insert(role.to_owned(), json!({"id": role, "ids": [id], "tokens": [text]}));
            }
        }
        tokenizer["post_processor"] =
            json!({"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": specials});
        Ok(tokenizer)
    }

    fn listed_merges(&self) -> Result<Value, String> {
        let known: HashSet<_> = self.tokens.iter().copied().collect();
        let is_sound = |merge: &Value| merge.as_str().is_some_and(|merge| known.contains(&*merge.replacen(' ', "", 1)));
        if let Some(merge) = self.get("merges").as_array().into_iter().flatten().find(|merge| !is_sound(merge)) {
            return Err(format!("the tokenizer is damaged: no token comes of the merge {merge}"));
        }
        Ok(self.get("merges").clone())
    }

    fn byte_level_parts(&self) -> Result<Value, String> {
        let pre = self.get("pre");
        let &(_, splitter) = SPLITTERS.iter().find(|(name, _)| pre == name).ok_or_else(|| {
            format!("`tokenizer.ggml.pre` {pre} is not supported (only {})", SPLITTERS.map(|(name, _)| name).join(", "))
        })?;
        Ok(json!({
            "normalizer": splitter.composes_letters().then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitter.steps()},
            "decoder": byte_level(true),
            "model": {"type": "BPE", "merges": self.listed_merges()?, "ignore_merges": splitter.takes_whole_words()},
        }))
    }

    /// Derives BPE merges from the scores. SentencePiece always merges the adjacent pair whose result scores highest.
    fn merges_by_score(&self) -> Result<Value, String> {
        let mut order: Vec<usize> = (0..self.tokens.len()).filter(|&id| self.kind(id) == NORMAL).collect();
        if let Some(id) = order.iter().find(|&&id| self.tokens[id].len() > MAX_PIECE_BYTES) {
            return Err(format!("the tokenizer is damaged: token {id} has more than {MAX_PIECE_BYTES} bytes"));
        }
        let known: HashSet<&str> = order.iter().map(|&id| self.tokens[id]).collect();
        let scores = self.get("scores");
        let score = |id: usize| scores[id].as_f64().unwrap_or(0.0);
        // Some converters give every token the same score. The tie-break makes runs of spaces merge last even then.
        let is_blank = |id: usize| self.tokens[id].chars().all(|letter| letter == '▁');
        order.sort_by(|&a, &b| score(b).total_cmp(&score(a)).then(is_blank(a).cmp(&is_blank(b))));
        let mut merges = Vec::new();
        for token in order.into_iter().map(|id| self.tokens[id]) {
            let splits = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
            merges.extend(splits.filter(|(left, right)| known.contains(left) && known.contains(right)));
        }
        Ok(json!(merges))
    }

    fn piece_parts(&self, merges: Value) -> Value {
        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut encoding = vec![replace(" ", "▁")];
        let mut decoding = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if *self.get("model") == "llama" && *self.get("add_space_prefix") != false {
            // llama.cpp puts a space before the text and after each added token, even where there is one already.
            encoding.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
            decoding.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let unknown = self.named("unknown").map(|(_, text)| text);
        json!({
            "normalizer": {"type": "Sequence", "normalizers": encoding},
            "pre_tokenizer": null,
            "decoder": {"type": "Sequence", "decoders": decoding},
            "model": {"type": "BPE", "merges": merges, "byte_fallback": true, "fuse_unk": true, "unk_token": unknown},
        })
    }
}
