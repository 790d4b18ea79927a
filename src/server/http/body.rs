//! A request's body, whose memory is charged as it grows.

use crate::api::{ApiError, too_large};
use crate::budget::{Budget, Charge, Purpose};

pub struct Body {
    pub bytes: Vec<u8>,
    pub charge: Charge,
    pub limit: usize,
}

impl Body {
    pub fn empty(budget: &Budget, limit: usize) -> Self {
        Self { bytes: Vec::new(), charge: budget.empty_charge(Purpose::Queue), limit }
    }

    /// Makes room for `added` more bytes, or refuses a body that would be too large. `declared_bytes` only caps the
    /// buffer's growth, since a client can declare more than it sends.
    pub fn reserve(&mut self, added: usize, declared_bytes: Option<usize>) -> Result<(), ApiError> {
        let length = self.bytes.len() + added;
        if length > self.limit {
            return Err(too_large(self.limit));
        }
        let old_capacity = self.bytes.capacity();
        if length > old_capacity {
            let doubled = (2 * old_capacity).min(declared_bytes.unwrap_or(self.limit));
            let capacity = doubled.max(length);
            // Both buffers exist during the copy.
            self.charge.grow(capacity)?;
            self.bytes.reserve_exact(capacity - self.bytes.len());
            self.charge.shrink(old_capacity);
        }
        Ok(())
    }

    /// Reads an empty body as an object without fields.
    pub fn or_empty_object(self) -> Self {
        if self.bytes.is_empty() { Self { bytes: b"{}".into(), ..self } } else { self }
    }
}
