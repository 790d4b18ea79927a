//! Text as Lark spells it.

use serde_json::Value;

/// Matches exactly `text`.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
