//! The audit passes every true record and no edited one. These tests edit each field of real replies in turn.

use serde_json::{Value, json};

use crate::audit::{audit, record};
use crate::support::*;

/// The fields that docs/audit.md says aren't compared.
const VARYING: [&str; 13] = [
    "id",
    "item_id",
    "request_id",
    "created",
    "created_at",
    "model",
    "store",
    "sequence_number",
    "weight_versions",
    "prompt_tokens_details",
    "completion_tokens_details",
    "input_tokens_details",
    "cache_read_input_tokens",
];
/// Those that it says a client may drop.
const DROPPABLE: [&str; 10] = [
    "seed",
    "token_id",
    "token_ids",
    "position",
    "other",
    "other_logprobs",
    "prompt_token_ids",
    "prompt_logprobs",
    "reasoning",
    "system_fingerprint",
];

fn records(server: &Server) -> Vec<Value> {
    let schema =
        json!({"type": "object", "properties": {"x": {"enum": [1]}}, "required": ["x"], "additionalProperties": false});
    let messages = json!([{"role": "user", "content": "abcab".repeat(4)}]);
    let text =
        json!({"seed": 1, "max_tokens": 2, "top_logprobs": 1, "allowed_token_ids": [97, 98], "return_token_ids": true});
    let call = json!({"seed": 1, "max_tokens": 90, "parallel_tool_calls": false, "structured_outputs": {"disable_any_whitespace": true}});
    let requests = [
        (CHAT, &text, json!({"messages": messages, "logprobs": true, "stream_options": {"include_usage": true}})),
        (
            CHAT,
            &call,
            json!({"messages": messages, "tools": [{"function": {"name": "f", "parameters": schema}}], "tool_choice": "required"}),
        ),
        (COMPLETIONS, &text, json!({"prompt": "ab", "top_logprobs": null, "logprobs": 1})),
        (RESPONSES, &text, json!({"input": messages})),
        (
            RESPONSES,
            &call,
            json!({"input": messages, "tools": [{"type": "function", "name": "f", "parameters": schema}], "tool_choice": "required"}),
        ),
        (MESSAGES, &text, json!({"messages": messages, "logprobs": true})),
        (
            MESSAGES,
            &call,
            json!({"messages": messages, "tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}}),
        ),
    ];
    let forms = requests.iter().flat_map(|(path, shared, own)| {
        [false, true]
            .map(|stream| record(server, path, merged(&merged(shared, own.clone()), json!({"stream": stream}))))
    });
    forms.collect()
}

/// Lists the JSON pointer of every value below `value` that isn't empty. Of a long list, it takes the ends.
fn pointers(value: &Value, pointer: String, found: &mut Vec<String>) {
    match value {
        Value::Object(members) => {
            for (key, member) in members.iter().filter(|(key, _)| !VARYING.contains(&key.as_str())) {
                pointers(member, format!("{pointer}/{key}"), found);
            }
        }
        Value::Array(items) => {
            let is_near_an_end = |&index: &usize| items.len() < 16 || index < 4 || index + 4 >= items.len();
            for index in (0..items.len()).filter(is_near_an_end).take(if items.first().is_some_and(Value::is_number) {
                1
            } else {
                16
            }) {
                pointers(&items[index], format!("{pointer}/{index}"), found);
            }
        }
        _ => {}
    }
    if !value.is_null() && *value != "" && *value != json!([]) {
        found.push(pointer);
    }
}

fn as_floats(value: &mut Value) {
    match value {
        Value::Object(members) => members.values_mut().for_each(as_floats),
        Value::Array(items) => items.iter_mut().for_each(as_floats),
        Value::Number(number) => *value = number.as_f64().into(),
        _ => {}
    }
}

/// Returns a record with one value of its reply changed or removed, unless the audit is documented to allow that.
fn edits(record: &Value, pointer: &str) -> Vec<Value> {
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    let parent = record.pointer(parent).unwrap();
    let is_opening = parent["status"] == "in_progress" || pointer.starts_with("/reply/0/message/");
    let changed = match record.pointer(pointer).unwrap() {
        _ if key == "system_fingerprint" && is_opening => None,
        Value::String(text) => Some(json!(format!("{text}z"))),
        Value::Number(number) => Some(json!(number.as_f64().unwrap() + 1.0)),
        Value::Bool(flag) => Some(json!(!flag)),
        _ => None,
    };
    // Each chunk repeats the fields at its top, and so loses nothing with one of them.
    let is_chunk = record["reply"].is_array() && record["reply"][0]["choices"].is_array();
    let is_repeated = is_chunk && !["tool_calls", "function", "logprobs", "name"].contains(&key);
    let may_go = DROPPABLE.contains(&key) || is_repeated || key.parse::<usize>().is_ok();
    let values = changed.into_iter().chain((!may_go).then_some(Value::Null));
    let edit = |value| {
        let mut edited = record.clone();
        *edited.pointer_mut(pointer).unwrap() = value;
        edited
    };
    values.map(edit).collect()
}

#[test]
fn true_records_hold_also_with_every_number_written_as_a_float() {
    let folder = TinyModel::endless().save();
    let mut records = records(&Server::start(folder.path(), "--max-model-len 2048"));
    for rewrites in [false, true] {
        records.iter_mut().filter(|_| rewrites).for_each(as_floats);
        let (status, printed) = audit(folder.path(), "--max-model-len 2048", &records);
        assert!(status == 0 && printed.starts_with("Replies that hold: 14 ("), "{printed}");
    }
}

#[test]
fn no_record_with_a_changed_or_removed_field_holds() {
    let folder = TinyModel::endless().save();
    let mut edited = Vec::new();
    let mut names = Vec::new();
    for record in records(&Server::start(folder.path(), "--max-model-len 2048")) {
        let mut found = Vec::new();
        pointers(&record["reply"], "/reply".to_owned(), &mut found);
        for pointer in found.iter().filter(|pointer| *pointer != "/reply") {
            for edit in edits(&record, pointer) {
                names.push(format!("{} {pointer} = {}", record["path"], edit.pointer(pointer).unwrap()));
                edited.push(edit);
            }
        }
    }
    let (_, printed) = audit(folder.path(), "--max-model-len 2048", &edited);
    let holds = |&(line, _): &(usize, &String)| !printed.contains(&format!("line {line} "));
    let passed: Vec<_> = (1..).zip(&names).filter(holds).map(|(_, name)| name).collect();
    assert!(passed.is_empty() && names.len() > 1000, "of {}: {passed:#?}", names.len());
    let failed = |name: &str| {
        let line = names.iter().position(|known| known.contains(name)).unwrap() + 1;
        printed.contains(&format!("line {line} fails"))
    };
    assert!(
        ["/reply/usage/input_tokens =", "/tool_calls/0/function = null", "/part/text = \""].map(failed) == [true; 3]
    );
}
