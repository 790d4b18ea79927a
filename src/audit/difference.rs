//! Finds where a recorded reply differs from the true one.
//!
//! Clients add nulls and drop what is empty or unknown to them, so a record need not have every field. All that it has
//! must be true.

use serde_json::Value;

use super::verdict::Verdict;

/// These differ from run to run, or from server to server.
const UNCHECKED: [&str; 15] = [
    "id",
    "object",
    "created",
    "model",
    "request_id",
    "role",
    "kept_drafts",
    "weight_versions",
    "prompt_tokens_details",
    "completion_tokens_details",
    "provider_specific_fields",
    "created_at",
    "input_tokens_details",
    "input_tokens",
    "cache_read_input_tokens",
];
/// To leave out or add one of these changes what the reply says.
const SUBSTANCE: [&str; 9] =
    ["output", "thinking", "input", "text", "message", "content", "reasoning_content", "tool_calls", "arguments"];
/// Without one of these, a reply that has it can't be checked.
const NEEDED: [&str; 4] = ["status", "choices", "logprobs", "finish_reason"];
const QUOTED_BYTES: usize = 40;

fn is_empty(value: &Value) -> bool {
    value.is_null() || *value == "" || value.as_array().is_some_and(Vec::is_empty)
}

/// Returns what the differences come to, a false claim before one that can't be checked.
pub fn judge(recorded: &Value, own: &Value) -> Option<Verdict> {
    let mut doubt = None;
    compare(recorded, own, "", &mut doubt).err().map(Verdict::Fails).or(doubt.map(Verdict::Unknown))
}

fn compare(recorded: &Value, own: &Value, path: &str, doubt: &mut Option<String>) -> Result<(), String> {
    match (recorded, own) {
        (Value::Object(claimed), Value::Object(members)) => {
            let keys = members.keys().chain(claimed.keys().filter(|key| !members.contains_key(*key)));
            // Among logprobs, a key may be a token that is spelled like a field.
            let is_field = |key: &str, names: &[&str]| !path.contains("logprobs") && names.contains(&key);
            for key in keys.map(String::as_str).filter(|key| !is_field(key, &UNCHECKED)) {
                let is_needed = is_field(key, &NEEDED);
                let (recorded, own) = (&recorded[key], &own[key]);
                let path = if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
                // The members of a map of logprobs are tokens, and no fields.
                let is_substance = SUBSTANCE.contains(&key) || own.is_f64() || own["logprob"].is_f64();
                match (is_empty(recorded), is_empty(own)) {
                    (true, true) => {}
                    // A call's input is the model's own, so no part of it may be left out.
                    _ if key == "input" && recorded != own => return Err(mismatch(recorded, own, &path)),
                    (true, false) if is_needed => _ = doubt.get_or_insert(format!("the reply lacks `{path}`")),
                    (true, false) if !is_substance && recorded.is_null() => {}
                    (false, true) if !is_substance && !members.contains_key(key) && !recorded.is_f64() => {
                        doubt.get_or_insert(format!("this set-up's replies have no `{path}`; give the server's flags"));
                    }
                    _ => compare(recorded, own, &path, doubt)?,
                }
            }
            Ok(())
        }
        (Value::Array(claimed), Value::Array(items)) => {
            for (index, (recorded, own)) in claimed.iter().zip(items).enumerate() {
                compare(recorded, own, &format!("{path}[{index}]"), doubt)?;
            }
            let (found, wanted) = (claimed.len(), items.len());
            if found == wanted { Ok(()) } else { Err(format!("`{path}` has {found} items, and should have {wanted}")) }
        }
        // JSON doesn't tell 0 from 0.0.
        _ if recorded == own || (own.is_f64() && recorded.as_f64() == own.as_f64()) => Ok(()),
        _ => Err(mismatch(recorded, own, path)),
    }
}

fn mismatch(recorded: &Value, own: &Value, path: &str) -> String {
    format!("`{path}` is {}, and should be {}", quoted(recorded), quoted(own))
}

pub fn quoted(value: &Value) -> String {
    let text = value.to_string();
    if text.len() <= QUOTED_BYTES { text } else { format!("{}...", &text[..text.floor_char_boundary(QUOTED_BYTES)]) }
}
