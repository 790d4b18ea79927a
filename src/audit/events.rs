//! Reads the streamed events of `/v1/responses` and `/v1/messages`. It rebuilds the whole reply from them, and
//! normalizes streams so that two can be compared.

use serde_json::{Value, json};

fn extend(whole: &mut Value, part: &Value) {
    match (whole, part) {
        (Value::String(text), Value::String(more)) => *text += more,
        (Value::Array(items), Value::Array(more)) => items.extend(more.iter().cloned()),
        (whole @ Value::Null, _) => *whole = part.clone(),
        _ => {}
    }
}

/// Returns the field `key` of `value`, first replacing `value` with an empty object if it isn't an object.
fn member<'a>(value: &'a mut Value, key: &str) -> &'a mut Value {
    if !value.is_object() {
        *value = json!({});
    }
    &mut value[key]
}

/// The fields of a delta event that carry the next part of a text or a list.
const GROWING_PATHS: [&str; 5] = ["/delta", "/delta/text", "/delta/thinking", "/delta/partial_json", "/logprobs"];

/// Merges consecutive deltas into one event, because their boundaries vary from run to run. Deltas that differ in any
/// other field stay separate, and so won't match the replayed stream.
pub fn merge_deltas(events: Vec<Value>) -> Value {
    let mut merged: Vec<Value> = Vec::new();
    for mut event in events.into_iter().filter(|event| event["type"] != "ping") {
        if let Some(members) = event.as_object_mut() {
            members.shift_remove("sequence_number");
        }
        let is_delta =
            event["type"].as_str().is_some_and(|kind| kind.ends_with(".delta") || kind == "content_block_delta");
        match merged.last_mut().filter(|last| is_delta && without_parts(last) == without_parts(&event)) {
            Some(last) => {
                for path in GROWING_PATHS {
                    if let Some((whole, part)) = last.pointer_mut(path).zip(event.pointer(path)) {
                        extend(whole, part);
                    }
                }
            }
            None => merged.push(event),
        }
    }
    merged.into()
}

/// Returns a copy of an event in which each growing member is null.
fn without_parts(event: &Value) -> Value {
    let copy =
        |(key, value): (&String, &Value)| (key.clone(), if key == "logprobs" { Value::Null } else { value.clone() });
    let mut rest: Value = event.as_object().into_iter().flatten().map(copy).collect();
    for path in GROWING_PATHS {
        if let Some(part) = rest.pointer_mut(path).filter(|part| part.is_string()) {
            *part = Value::Null;
        }
    }
    rest
}

/// Rebuilds a Responses API reply. Its texts are taken from the deltas, since those are what a client has read.
pub fn join_response(events: &[Value]) -> Value {
    let mut response =
        events.iter().rfind(|event| event["response"].is_object()).map_or(json!({}), |event| event["response"].clone());
    for (index, item) in response["output"].as_array_mut().into_iter().flatten().enumerate() {
        let mut text = json!("");
        let mut logprobs = json!([]);
        for event in events.iter().filter(|event| event["output_index"] == index && event["delta"].is_string()) {
            extend(&mut text, &event["delta"]);
            extend(&mut logprobs, &event["logprobs"]);
        }
        // A tool search has no deltas.
        if item["type"] == "tool_search_call" {
            continue;
        }
        let call_key = if item["type"] == "custom_tool_call" { "input" } else { "arguments" };
        match item.pointer_mut("/content/0") {
            Some(part) => {
                *member(part, "text") = text;
                *member(part, "logprobs") = logprobs;
            }
            None => *member(item, call_key) = text,
        }
    }
    response
}

pub fn join_message(events: &[Value]) -> Value {
    let mut message = json!({});
    let mut blocks = Vec::new();
    for event in events {
        let block = event["index"].as_u64().and_then(|index| blocks.get_mut(index as usize));
        match (event["type"].as_str(), block) {
            (Some("message_start"), _) if event["message"].is_object() => message = event["message"].clone(),
            (Some("content_block_start"), _) => blocks.push(event["content_block"].clone()),
            (Some("content_block_delta"), Some(block)) => {
                for (key, part) in event["delta"].as_object().into_iter().flatten().filter(|(key, _)| *key != "type") {
                    extend(member(block, key), part);
                }
                extend(member(block, "logprobs"), &event["logprobs"]);
            }
            (Some("message_delta" | "error"), _) => {
                let fields = [event, &event["delta"]].into_iter().filter_map(Value::as_object).flatten();
                for (key, value) in fields.filter(|(key, _)| *key != "type" && *key != "delta") {
                    message[key] = value.clone();
                }
            }
            _ => {}
        }
    }
    for block in blocks.iter_mut().filter_map(Value::as_object_mut) {
        if let Some(Value::String(json)) = block.shift_remove("partial_json") {
            block.insert("input".to_owned(), serde_json::from_str(&json).unwrap_or_else(|_| json!({})));
        }
    }
    message["content"] = blocks.into();
    message
}
