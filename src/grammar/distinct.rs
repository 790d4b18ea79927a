//! Enforces `uniqueItems` for arrays of strings or integers while decoding, since a grammar can't express it.
//!
//! An array is recognized by the key before it, joined to it by any of the separators that tool call formats use. Text
//! that only looks like such an array is tracked too, which at worst forbids a duplicate there.

use std::sync::Arc;

/// Only the end of a key is compared.
const KEY_BYTES: usize = 32;
const JOINERS: &[u8] = b":=>";

/// Returns true for a token that can begin an array or end an item.
pub fn is_structural(bytes: &[u8]) -> bool {
    bytes.iter().any(|byte| b"[],\"".contains(byte))
        || bytes.iter().all(|byte| b"-0123456789".contains(byte) || byte.is_ascii_whitespace())
}

/// Only letters and digits of a key are compared, since other bytes may be escaped or be white space around the key.
fn is_compared(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric()
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    BetweenItems,
    Number,
    Text,
    Escape,
}

#[derive(Clone, Default)]
struct OpenArray {
    earlier: Arc<Vec<serde_json::Value>>,
    item: Vec<u8>,
    place: Place,
}

struct Repetition;

impl OpenArray {
    fn end_item(&mut self) -> Result<bool, Repetition> {
        self.place = Place::BetweenItems;
        let text = std::mem::take(&mut self.item);
        let Ok(item) = serde_json::from_slice(if text == b"-0" { b"0" } else { &text }) else { return Ok(false) };
        if self.earlier.contains(&item) {
            return Err(Repetition);
        }
        Arc::make_mut(&mut self.earlier).push(item);
        Ok(true)
    }

    /// Returns false once the array has ended, or has turned out to be something else.
    fn push(&mut self, byte: u8) -> Result<bool, Repetition> {
        if self.place == Place::Number && !byte.is_ascii_digit() && !self.end_item()? {
            return Ok(false);
        }
        let was_text = self.place == Place::Text;
        self.place = match (self.place, byte) {
            (Place::Text, b'\\') => Place::Escape,
            (Place::Text | Place::Escape, _) | (_, b'"') => Place::Text,
            (_, b'-' | b'0'..=b'9') => Place::Number,
            _ => return Ok(byte == b',' || byte.is_ascii_whitespace()),
        };
        self.item.push(byte);
        // No digit can follow a zero, so a second zero is refused at once.
        if (was_text && byte == b'"') || matches!(&self.item[..], b"0" | b"-0") { self.end_item() } else { Ok(true) }
    }
}

#[derive(Clone)]
pub struct DistinctItems {
    keys: Arc<[Vec<u8>]>,
    /// The most recent letters and digits of the output, which are compared with the keys.
    tail: Vec<u8>,
    follows_joiner: bool,
    open: Vec<OpenArray>,
}

impl DistinctItems {
    /// The empty key stands for any array.
    pub fn new<'a>(keys: impl Iterator<Item = &'a str>) -> Self {
        let ending = |key: &str| {
            // Escaping a control character adds letters, so such a key can't be recognized and matches every array.
            let bytes = Vec::from_iter(key.bytes().filter(|byte| is_compared(byte) && !key.contains(char::is_control)));
            bytes[bytes.len().saturating_sub(KEY_BYTES)..].to_vec()
        };
        Self { keys: keys.map(ending).collect(), tail: Vec::new(), follows_joiner: false, open: Vec::new() }
    }

    /// Moves past `bytes`, and returns false if they repeat an item.
    pub fn push(&mut self, bytes: &[u8]) -> bool {
        let mut is_distinct = true;
        for byte in bytes {
            self.open.retain_mut(|array| array.push(*byte).inspect_err(|_| is_distinct = false).unwrap_or(false));
            if *byte == b'['
                && self.keys.iter().any(|key| key.is_empty() || (self.follows_joiner && self.tail.ends_with(key)))
            {
                self.open.push(OpenArray::default());
            }
            self.follows_joiner = JOINERS.contains(byte) || (self.follows_joiner && byte.is_ascii_whitespace());
            if is_compared(byte) {
                self.tail.push(*byte);
            }
        }
        self.tail.drain(..self.tail.len().saturating_sub(KEY_BYTES));
        is_distinct
    }

    pub fn allows(&self, bytes: &[u8]) -> bool {
        (self.open.is_empty() && !bytes.contains(&b'[')) || self.clone().push(bytes)
    }
}
