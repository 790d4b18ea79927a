//! Finds where a recorded reply differs from the one that the server would give.
//!
//! Every field is compared, with the exceptions in `VARYING` and `EXTENSIONS`. Clients add nulls and drop empty values,
//! so null, an empty string, an empty list and a missing field all count as equal.

use serde_json::{Map, Value};

use super::verdict::Verdict;

/// These fields are ignored, because they differ from run to run or from server to server. A choice's spans
/// are checked apart: they must cover its tokens, and each is replayed with the weights that it names.
const VARYING: [&str; 16] = [
    "id",
    "item_id",
    "request_id",
    "created",
    "created_at",
    "x_created",
    "model",
    "store",
    "kept_drafts",
    "weight_versions",
    "system_fingerprints",
    "prompt_tokens_details",
    "completion_tokens_details",
    "input_tokens_details",
    "cache_read_input_tokens",
    "provider_specific_fields",
];
/// OpenAI's and Anthropic's formats lack these fields, so a client may drop them. If present, they must be correct.
const EXTENSIONS: [&str; 10] = [
    "seed",
    "token_id",
    "token_ids",
    "position",
    "other",
    "other_logprobs",
    "prompt_token_ids",
    "prompt_logprobs",
    "reasoning",
    "routed_experts",
];
/// Without one of these, a reply that should have it can't be checked.
const NEEDED: [&str; 5] = ["status", "choices", "logprobs", "finish_reason", "usage"];
/// A reply has these fields only if the server was started with certain flags.
const OF_FLAGS: [&str; 2] = ["routed_experts", "sampling_mask"];
const QUOTED_BYTES: usize = 40;

pub fn is_empty(value: &Value) -> bool {
    value.is_null() || *value == "" || value.as_array().is_some_and(Vec::is_empty)
}

/// Compares two replies, and returns `None` if they agree. A wrong value takes precedence over one that can't be
/// checked. Tool call ids are derived from the seed, so they are compared only if `has_seed` is set.
pub fn judge(recorded: &Value, own: &Value, has_seed: bool) -> Option<Verdict> {
    let mut comparison = Comparison { has_seed, doubt: None };
    let difference = comparison.values(recorded, own, "").err();
    difference.map(Verdict::Fails).or(comparison.doubt.map(Verdict::Unknown))
}

struct Comparison {
    has_seed: bool,
    /// The first reason found why the record can't be fully checked.
    doubt: Option<String>,
}

impl Comparison {
    fn values(&mut self, recorded: &Value, own: &Value, path: &str) -> Result<(), String> {
        match (recorded, own) {
            (Value::Object(claimed), Value::Object(members)) => self.objects(claimed, members, path),
            (Value::Array(claimed), Value::Array(items)) => {
                for (index, (recorded, own)) in claimed.iter().zip(items).enumerate() {
                    self.values(recorded, own, &format!("{path}[{index}]"))?;
                }
                if claimed.len() == items.len() {
                    return Ok(());
                }
                Err(format!("`{path}` has {} items, and should have {}", claimed.len(), items.len()))
            }
            _ if recorded == own => Ok(()),
            _ => Err(mismatch(recorded, own, path)),
        }
    }

    fn objects(
        &mut self,
        claimed: &Map<String, Value>,
        members: &Map<String, Value>,
        path: &str,
    ) -> Result<(), String> {
        // In a completion's `top_logprobs`, the keys are tokens, even if one is spelled like a field name.
        let has_tokens = path.contains("top_logprobs[") && members.values().all(Value::is_number);
        // Within the answers of `/v1/systemone`, the keys are the client's own ids and names.
        let has_names = path == "answers" || path.starts_with("answers.");
        let has_fields = !has_tokens && !has_names;
        let added = claimed.keys().filter(|key| !members.contains_key(*key));
        for key in members.keys().chain(added).map(String::as_str) {
            let path = if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
            let recorded = claimed.get(key).unwrap_or(&Value::Null);
            let own = members.get(key).unwrap_or(&Value::Null);
            match key {
                _ if !has_fields => self.values(recorded, own, &path)?,
                _ if self.varies(key, members) || (is_empty(recorded) && is_empty(own)) => {}
                // A tool call's input is model output, so it must match exactly, including any nulls.
                "input" if recorded != own => return Err(mismatch(recorded, own, &path)),
                "input_tokens" => self.values(&with_cached(claimed), &with_cached(members), &path)?,
                _ if is_empty(recorded) && NEEDED.contains(&key) => self.doubts(format!("the reply lacks `{path}`")),
                _ if recorded.is_null() && is_extension(key, members) => {}
                _ if is_empty(own) && OF_FLAGS.contains(&key) => {
                    self.doubts(format!("this set-up's replies have no `{path}`; give the server's flags"));
                }
                _ => self.values(recorded, own, &path)?,
            }
        }
        Ok(())
    }

    fn varies(&self, key: &str, object: &Map<String, Value>) -> bool {
        let is_call = object.contains_key("function") || object.get("type").is_some_and(|kind| kind == "tool_use");
        let is_call_id = key == "call_id" || (key == "id" && is_call);
        // A stream's opening event is sent before any token is sampled, so its fingerprint is ignored. The final
        // fingerprint is checked separately.
        let is_opening = object.get("status").is_some_and(|status| status == "in_progress")
            || (object.contains_key("stop_sequence") && object.get("stop_reason").is_some_and(Value::is_null));
        if is_call_id { !self.has_seed } else { VARYING.contains(&key) || (key == "system_fingerprint" && is_opening) }
    }

    fn doubts(&mut self, cause: String) {
        self.doubt.get_or_insert(cause);
    }
}

/// `stop_reason` is a standard field in Anthropic's format, but an extension when it is beside OpenAI's
/// `finish_reason`.
fn is_extension(key: &str, object: &Map<String, Value>) -> bool {
    EXTENSIONS.contains(&key) || (key == "stop_reason" && object.contains_key("finish_reason"))
}

/// Returns the total input tokens. Anthropic's format counts cached tokens separately, and only the sum is
/// reproducible.
fn with_cached(usage: &Map<String, Value>) -> Value {
    let count = |key| usage.get(key).and_then(Value::as_u64);
    count("input_tokens").map(|tokens| tokens.saturating_add(count("cache_read_input_tokens").unwrap_or(0))).into()
}

fn mismatch(recorded: &Value, own: &Value, path: &str) -> String {
    format!("`{path}` is {}, and should be {}", quoted(recorded), quoted(own))
}

pub fn quoted(value: &Value) -> String {
    let text = value.to_string();
    if text.len() <= QUOTED_BYTES { text } else { format!("{}...", &text[..text.floor_char_boundary(QUOTED_BYTES)]) }
}
