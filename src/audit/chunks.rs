//! Joins a stream's chunks into one reply, because chunk boundaries vary from run to run.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Map, Value};

use super::difference::{is_empty, quoted};

/// These string fields are concatenated across chunks. Any other string is complete in one chunk.
const GROWING_TEXTS: [&str; 5] = ["text", "content", "reasoning", "reasoning_content", "arguments"];
/// A later chunk may overwrite these fields. Any other field that chunks repeat must keep its value.
const CHANGING: [&str; 7] = [
    "id",
    "model",
    "system_fingerprint",
    "completion_tokens",
    "total_tokens",
    "prompt_tokens_details",
    "completion_tokens_details",
];

/// The fingerprints in a stream's chunks. The joined reply has only the last one.
#[derive(Default)]
pub struct ChunkFingerprints {
    pub all: BTreeSet<String>,
    /// For each choice's index, the fingerprint of the chunk that ends it. Other choices may go on with later weights.
    pub at_finish: HashMap<u64, String>,
}

impl ChunkFingerprints {
    pub fn of(chunks: &[Value]) -> Self {
        let mut fingerprints = Self::default();
        for chunk in chunks {
            let Some(fingerprint) = chunk["system_fingerprint"].as_str() else { continue };
            fingerprints.all.insert(fingerprint.to_owned());
            for choice in chunk["choices"].as_array().into_iter().flatten() {
                if let Some(index) = choice["index"].as_u64().filter(|_| choice["finish_reason"].is_string()) {
                    fingerprints.at_finish.entry(index).or_insert_with(|| fingerprint.to_owned());
                }
            }
        }
        fingerprints
    }
}

/// Returns the joined reply, or else says how the chunks contradict each other.
pub fn join(chunks: Vec<Value>) -> Result<Value, String> {
    let mut whole = Value::Object(Map::new());
    for (index, chunk) in chunks.into_iter().enumerate().filter(|(_, chunk)| chunk.is_object()) {
        add(&mut whole, chunk, "").map_err(|cause| format!("chunk {index}: {cause}"))?;
    }
    Ok(whole)
}

fn add(whole: &mut Value, part: Value, key: &str) -> Result<(), String> {
    match (whole, part) {
        (_, Value::Null) => {}
        (whole, part) if CHANGING.contains(&key) => *whole = part,
        (Value::Object(members), Value::Object(later)) => {
            for (key, value) in later {
                let key = if key == "delta" { "message".to_owned() } else { key };
                let member = members.entry(&key).or_insert(Value::Null);
                if member.is_null() && value.is_object() {
                    *member = Map::new().into();
                } else if member.is_null() && is_indexed(&key) && value.is_array() {
                    *member = Value::Array(Vec::new());
                }
                add(member, value, &key)?;
            }
        }
        (Value::Array(items), Value::Array(later)) if is_indexed(key) => {
            for item in later {
                let index = item["index"].as_u64();
                let place = items.partition_point(|known| known["index"].as_u64() < index);
                if items.get(place).is_none_or(|known| known["index"] != item["index"]) {
                    items.insert(place, Map::new().into());
                }
                if items[place]["finish_reason"].is_string() && has_tokens(&item) {
                    return Err(format!("choice {} goes on after its `finish_reason`", item["index"]));
                }
                add(&mut items[place], item, "")?;
            }
        }
        // A chat stream sends `prompt_token_ids` in two chunks, so that list isn't concatenated.
        (Value::Array(items), Value::Array(later)) if key != "prompt_token_ids" => items.extend(later),
        (Value::String(text), Value::String(later)) if GROWING_TEXTS.contains(&key) => *text += &later,
        (whole, part) if whole.is_null() || *whole == part => *whole = part,
        (whole, part) => return Err(format!("`{key}` is {}, and was {} before", quoted(&part), quoted(whole))),
    }
    Ok(())
}

/// Returns whether a choice carries output. Some proxies repeat a finished choice without any in the usage chunk.
fn has_tokens(choice: &Value) -> bool {
    let paths = ["/text", "/token_ids", "/logprobs", "/delta/content", "/delta/reasoning_content", "/delta/tool_calls"];
    paths.iter().filter_map(|path| choice.pointer(path)).any(|part| !is_empty(part))
}

fn is_indexed(key: &str) -> bool {
    key == "choices" || key == "tool_calls"
}
