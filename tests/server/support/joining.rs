//! The rules by which texts, bytes and entries agree.

use serde_json::Value;

use super::replies::{bits, entries, ids, list};
use super::server::{CHAT, Server};

pub fn texts(entries: &Value) -> Vec<&str> {
    list(entries).iter().map(|entry| entry["token"].as_str().unwrap()).collect()
}

/// Asserts that the entries' tokens and bytes join to the text of a chat's message or a chunk's delta.
pub fn assert_joins(message: &Value, logprobs: &Value) {
    for channel in ["content", "reasoning_content"] {
        let text = message[channel].as_str().unwrap_or_default();
        let bytes = list(&logprobs[channel]).iter().flat_map(|entry| ids(&entry["bytes"])).map(|byte| byte as u8);
        assert_eq!(text, texts(&logprobs[channel]).concat());
        assert_eq!(text, String::from_utf8_lossy(&bytes.collect::<Vec<_>>()));
    }
}

/// Asserts that a completion's chunks add up to its whole `choice`.
pub fn assert_chunks_join(chunks: &[Value], choice: &Value) {
    let parts = || chunks.iter().map(|chunk| &chunk["choices"][0]);
    assert_eq!(choice["text"], parts().map(|part| part["text"].as_str().unwrap()).collect::<String>());
    for (name, whole) in choice["logprobs"].as_object().unwrap() {
        assert!(parts().flat_map(|part| list(&part["logprobs"][name])).eq(list(whole)), "{name}");
    }
}

/// Returns the whole reply, after checking that both servers give it alike, streamed or not, and that each form follows
/// the joining rules.
pub fn reply_in_every_form(servers: &[Server; 2], body: &Value) -> Value {
    let reply = servers[0].post(CHAT, body);
    let choice = &reply["choices"][0];
    assert_joins(&choice["message"], &choice["logprobs"]);
    let generated = reply["usage"]["completion_tokens"].as_u64().unwrap();
    assert!(entries(choice).iter().map(|entry| entry["position"].as_u64().unwrap()).eq(0..generated));
    for server in servers {
        assert_eq!(bits(&server.post(CHAT, body)), bits(&reply));
        let chunks = server.stream(CHAT, body);
        let choices: Vec<&Value> = chunks[1..].iter().map(|chunk| &chunk["choices"][0]).collect();
        choices.iter().for_each(|part| assert_joins(&part["delta"], &part["logprobs"]));
        assert_eq!(choices.iter().flat_map(|part| entries(part)).collect::<Vec<_>>(), entries(choice));
        assert_eq!(choices.last().unwrap()["finish_reason"], choice["finish_reason"]);
    }
    reply
}

/// Joins the parts of a chat stream's calls, as OpenAI's clients do.
pub fn streamed_calls(chunks: &[Value]) -> Vec<Value> {
    let mut calls: Vec<Value> = Vec::new();
    for part in chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["tool_calls"].as_array()).flatten() {
        let Some(call) = calls.get_mut(part["index"].as_u64().unwrap() as usize) else {
            calls.push(part.clone());
            continue;
        };
        let [so_far, more] = [&*call, part].map(|call| call["function"]["arguments"].as_str().unwrap());
        call["function"]["arguments"] = format!("{so_far}{more}").into();
    }
    calls
}
