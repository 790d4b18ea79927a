//! The raw bytes of every token, which the tokenizers crate doesn't expose.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use serde_json::Value;

/// How a vocabulary represents bytes in its token strings.
enum Spelling {
    /// Each byte is one printable character.
    ByteLevel(HashMap<char, u8>),
    /// A marker stands for a space, and `<0xNN>` for a byte.
    Pieces { space_marker: String, byte_fallback: bool },
}

impl Spelling {
    /// Reads the `decoder` of a `tokenizer.json`. Returns its spelling, and whether it drops a text's first space.
    fn of(decoder: &Value) -> Result<(Self, bool), String> {
        let steps = decoder["decoders"].as_array().map_or(std::slice::from_ref(decoder), Vec::as_slice);
        let mut space_marker = None;
        let mut byte_fallback = false;
        let mut strips_space = false;
        for step in steps {
            match step["type"].as_str() {
                Some("ByteLevel") => return Ok((Self::ByteLevel(byte_level_alphabet()), false)),
                Some("Replace") if step["content"] == " " => space_marker = step["pattern"]["String"].as_str(),
                Some("Metaspace") => {
                    space_marker = step["replacement"].as_str();
                    strips_space = step["prepend_scheme"] != "never" && step["add_prefix_space"] != false;
                }
                Some("Strip") if step["content"] == " " && step["stop"] == 0 => strips_space = step["start"] != 0,
                Some("ByteFallback") => byte_fallback = true,
                Some("Fuse") => {}
                _ => return Err(format!("the decoder {} is not supported", step["type"])),
            }
        }
        let space_marker = space_marker.ok_or("the decoder is neither byte-level nor marks spaces")?.to_owned();
        Ok((Self::Pieces { space_marker, byte_fallback }, strips_space))
    }

    fn bytes(&self, token: &str) -> Vec<u8> {
        match self {
            Self::ByteLevel(alphabet) => {
                let bytes: Option<_> = token.chars().map(|letter| alphabet.get(&letter).copied()).collect();
                bytes.unwrap_or_else(|| token.into())
            }
            Self::Pieces { space_marker, byte_fallback } => {
                let hex = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                match hex.filter(|hex| *byte_fallback && hex.len() == 2).map(|hex| u8::from_str_radix(hex, 16)) {
                    Some(Ok(byte)) => vec![byte],
                    _ => token.replace(space_marker, " ").into(),
                }
            }
        }
    }
}

/// Printable Latin-1 bytes stand for themselves; the rest take the code points from 256 on, in order.
pub(super) fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, rest): (Vec<u8>, _) = (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..=255));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(rest)).collect()
}

#[derive(Clone, Default)]
struct Token {
    bytes: Box<[u8]>,
    special: bool,
    /// This is true if the token's label is reserved or belongs to another token, so that `unique_label` can't use it.
    shadowed: bool,
}

pub struct TokenBytes {
    tokens: Vec<Token>,
    /// This is true if the tokenizer adds a space before each text, which decoding must remove.
    strips_leading_space: bool,
    longest: usize,
}

impl TokenBytes {
    /// Builds the table. Added tokens with an id of `rows` or more are left out, because they have no embedding.
    pub(super) fn new(tokenizer: &tokenizers::Tokenizer, rows: usize) -> Result<Self, String> {
        let decoder = serde_json::to_value(tokenizer.get_decoder()).map_err(|error| error.to_string())?;
        let (spelling, strips_leading_space) = Spelling::of(&decoder)?;
        let vocabulary = tokenizer.get_vocab(false);
        let mut added = tokenizer.get_added_tokens_decoder();
        added.retain(|&id, _| (id as usize) < rows);
        let highest = vocabulary.values().chain(added.keys()).max().ok_or("the vocabulary is empty")?;
        let mut tokens = vec![Token::default(); *highest as usize + 1];
        let mut spelled_as_byte = HashSet::new();
        for (text, &id) in &vocabulary {
            tokens[id as usize].bytes = spelling.bytes(text).into();
            if text.starts_with("<0x") {
                spelled_as_byte.insert(id);
            }
        }
        for (id, token) in added {
            let bytes = if matches!(spelling, Spelling::ByteLevel(_)) {
                token.content.into()
            } else {
                spelling.bytes(&token.content)
            };
            tokens[id as usize] = Token { bytes: bytes.into(), special: token.special, shadowed: false };
        }
        let longest = tokens.iter().map(|token| token.bytes.len()).max().unwrap_or(0);
        let mut table = Self { tokens, strips_leading_space, longest };
        let mut ids: Vec<u32> = (0..table.vocabulary() as u32).collect();
        ids.sort_by_key(|id| spelled_as_byte.contains(id));
        let mut labels = HashSet::new();
        for id in ids {
            let label = table.label(id);
            table.tokens[id as usize].shadowed = label.starts_with("token_id:") || !labels.insert(label);
        }
        Ok(table)
    }

    /// Returns the highest id plus one, including the added tokens that the model has a row for.
    pub fn vocabulary(&self) -> usize {
        self.tokens.len()
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        &self.tokens[id as usize].bytes
    }

    /// Returns the length in bytes of the longest token.
    pub fn longest(&self) -> usize {
        self.longest
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.tokens[id as usize].special
    }

    pub fn is_blank(&self, id: u32) -> bool {
        self.bytes(id).iter().all(u8::is_ascii_whitespace)
    }

    /// Returns the bytes that a token adds to the decoded text. The first non-special token clears `at_start`, and
    /// loses its leading space if the tokenizer adds one.
    pub fn shown_bytes(&self, id: u32, at_start: &mut bool) -> &[u8] {
        let strips = !self.is_special(id) && std::mem::take(at_start) && self.strips_leading_space;
        self.bytes(id).strip_prefix(b" ").filter(|_| strips).unwrap_or(self.bytes(id))
    }

    /// Returns whether both vocabularies give each id the same bytes.
    pub fn agrees_with(&self, other: &Self) -> bool {
        self.tokens.iter().map(|token| &token.bytes).eq(other.tokens.iter().map(|token| &token.bytes))
    }

    /// Returns a token's text, or a form such as `bytes:\xe2\x80` if its bytes alone aren't valid UTF-8.
    pub fn label(&self, id: u32) -> String {
        match str::from_utf8(self.bytes(id)) {
            Ok(text) => text.to_owned(),
            Err(_) => self.bytes(id).iter().fold("bytes:".to_owned(), |mut label, byte| {
                write!(label, "\\x{byte:02x}").expect("a string takes any write");
                label
            }),
        }
    }

    /// Returns a name that no other token has: the token's label, or `token_id:N` if that is taken.
    pub fn unique_label(&self, id: u32) -> String {
        if self.tokens[id as usize].shadowed { format!("token_id:{id}") } else { self.label(id) }
    }
}
