//! Writes text as a Lark string literal.

use serde_json::Value;

/// Returns a Lark literal that matches exactly `text`.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
