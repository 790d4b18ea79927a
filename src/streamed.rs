//! JSON values that are generated during serialization, so that a large reply is never in memory all at once.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt::{self, Display};

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Serialize, Serializer};

/// A list backed by an iterator. It can be serialized only once.
pub struct StreamedList<'a, T>(RefCell<Box<dyn Iterator<Item = T> + 'a>>);

impl<'a, T> StreamedList<'a, T> {
    pub fn new(items: impl Iterator<Item = T> + 'a) -> Self {
        Self(RefCell::new(Box::new(items)))
    }
}

impl<T: Serialize> Serialize for StreamedList<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(&mut *self.0.borrow_mut())
    }
}

impl<T: JsonSchema> JsonSchema for StreamedList<'_, T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        Vec::<T>::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Vec::<T>::json_schema(generator)
    }
}

/// A base64 string of 32-bit little-endian words, backed by an iterator. It can be serialized only once.
pub struct Base64Words(RefCell<Box<dyn Iterator<Item = u32>>>);

impl Base64Words {
    pub fn new(words: impl Iterator<Item = u32> + 'static) -> Self {
        Self(RefCell::new(Box::new(words.fuse())))
    }
}

impl Display for Base64Words {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        // The chunk size is a multiple of three, so that only the last chunk gets base64 padding.
        const PIECE_WORDS: usize = 768;
        let mut words = self.0.borrow_mut();
        loop {
            let piece: Vec<u8> = words.by_ref().take(PIECE_WORDS).flat_map(u32::to_le_bytes).collect();
            if piece.is_empty() {
                return Ok(());
            }
            formatter.write_str(&BASE64_STANDARD.encode(piece))?;
        }
    }
}

impl Serialize for Base64Words {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
