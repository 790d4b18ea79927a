//! Reads requests into their declared types. One declaration generates both the parser and the OpenAPI schema.
//!
//! Errors name the field, the limit and the value. Null means left out, and unknown fields are ignored.

mod declare;
mod field;
mod types;

pub(super) use declare::{inline_schema, keywords, request_type};
pub use field::{Declared, Field, FromField, Result};
pub use types::{Count, Entries, Integer, Lazy, List, Number, Positive, ServedModel, Text, TokenIds, UNLIMITED};
