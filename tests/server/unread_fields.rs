//! A field that this API knows anywhere, and that would change the result, is honoured or refused where it stands.

use serde_json::{Value, json};

use crate::support::*;

fn plain_request(path: &str) -> Value {
    let messages = json!([{"role": "user", "content": "a"}]);
    match path {
        COMPLETIONS => json!({"prompt": "a", "max_tokens": 2}),
        GENERATE => json!({"token_ids": [97], "sampling_params": {"max_tokens": 2}}),
        RESPONSES => json!({"input": "a", "max_output_tokens": 2}),
        "/detokenize" => json!({"tokens": [97]}),
        _ => json!({"messages": messages, "max_tokens": 2}),
    }
}

#[test]
fn a_field_in_the_wrong_place_is_refused_by_its_name() {
    let schema = json!({"type": "object", "properties": {"a": {"const": 1}}});
    let calls = json!([{"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}]);
    let turns = json!([{"role": "assistant", "content": "a", "tool_calls": calls}, {"role": "user", "content": "a"}]);
    let cases = [
        (GENERATE, json!({"seed": 1}), "seed"),
        (GENERATE, json!({"max_tokens": 1}), "max_tokens"),
        (GENERATE, json!({"temperature": 0}), "temperature"),
        (GENERATE, json!({"prl_replay": true}), "prl_replay"),
        (GENERATE, json!({"sampling_params": {"cache_salt": "a"}}), "sampling_params.cache_salt"),
        (GENERATE, json!({"sampling_params": {"model": "tuned"}}), "sampling_params.model"),
        (GENERATE, json!({"sampling_params": {"max_new_tokens": 1}}), "sampling_params.max_new_tokens"),
        (CHAT, json!({"system": "a"}), "system"),
        (CHAT, json!({"stop_sequences": ["a"]}), "stop_sequences"),
        (CHAT, json!({"sampling_params": {"seed": 1}}), "sampling_params"),
        (CHAT, json!({"include_reasoning": false}), "include_reasoning"),
        (CHAT, json!({"watermarking": true}), "watermarking"),
        (
            CHAT,
            json!({"tools": [{"function": {"name": "f", "input_schema": schema}}]}),
            "tools[0].function.input_schema",
        ),
        (CHAT, json!({"tools": [{"function": {"name": "f"}, "parameters": schema}]}), "tools[0].parameters"),
        (
            CHAT,
            json!({"response_format": {"type": "json_object", "json_schema": {"schema": schema}}}),
            "response_format.json_schema",
        ),
        (COMPLETIONS, json!({"top_logprobs": 2}), "top_logprobs"),
        (COMPLETIONS, json!({"messages": turns}), "messages"),
        (MESSAGES, json!({"tools": [{"name": "f", "parameters": schema}]}), "tools[0].parameters"),
        (MESSAGES, json!({"messages": turns}), "messages[0].tool_calls"),
        (MESSAGES, json!({"instructions": "a"}), "instructions"),
        (MESSAGES, json!({"max_completion_tokens": 6}), "max_completion_tokens"),
        (MESSAGES, json!({"stop": ["a"], "stop_sequences": ["b"]}), "stop"),
        (
            MESSAGES,
            json!({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}),
            "context_management",
        ),
        (RESPONSES, json!({"system": "a"}), "system"),
        (RESPONSES, json!({"input": turns}), "input[0].tool_calls"),
        (
            RESPONSES,
            json!({"input": [{"type": "reasoning", "summary": [], "encrypted_content": "a"}]}),
            "input[0].encrypted_content",
        ),
        (
            RESPONSES,
            json!({"tools": [{"type": "function", "name": "f", "input_schema": schema}]}),
            "tools[0].input_schema",
        ),
        (RESPONSES, json!({"input": "a".repeat(600), "truncation": "auto"}), "truncation"),
        (RESPONSES, json!({"thinking": {"type": "disabled"}}), "thinking"),
        ("/v1/messages/count_tokens", json!({"instructions": "a"}), "instructions"),
        ("/tokenize", json!({"truncate_prompt_tokens": 1}), "truncate_prompt_tokens"),
        ("/tokenize", json!({"prompt": "a"}), "prompt"),
        ("/detokenize", json!({"skip_special_tokens": true}), "skip_special_tokens"),
    ];
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let wrong = cases.into_iter().filter_map(|(path, fields, param)| {
        let (status, reply) = server.try_post(path, &merged(&plain_request(path), fields));
        (status != 400 || reply["error"]["param"] != param)
            .then(|| format!("{path} {param}: {status} {}", reply["error"]))
    });
    assert_eq!(wrong.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn fields_that_mean_nothing_or_ask_for_nothing_are_ignored() {
    let cases = [
        (CHAT, json!({"user": "u", "store": true, "frobnicate": 1, "system": "", "stop_sequences": null})),
        (CHAT, json!({"modalities": ["text"], "include_reasoning": true, "kv_transfer_params": {"a": 1}})),
        (COMPLETIONS, json!({"top_logprobs": 0, "tools": [], "tool_choice": "none"})),
        (GENERATE, json!({"sampling_params": {"max_tokens": 2, "return_token_ids": true, "output_kind": 2}})),
        (MESSAGES, json!({"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}})),
        (MESSAGES, json!({"stop": ["a"], "stop_sequences": ["a"], "max_completion_tokens": 2.0})),
        (RESPONSES, json!({"truncation": "auto"})),
    ];
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    for (path, fields) in cases {
        server.post(path, &merged(&plain_request(path), fields));
    }
}

#[test]
fn named_ids_are_scored_at_each_prompt_position() {
    let model = TinyModel::random();
    let folder = model.save();
    let server = Server::start(folder.path(), "");
    let prompt = byte_ids("abcab");
    let named = [5_usize, 97, 200];
    let rows = model.logits(&prompt);
    let options = json!({"prompt_logprobs": 1, "logprob_token_ids": named, "max_tokens": 1});
    // The second request finds the first one's scores in the cache.
    let completion = server.post(COMPLETIONS, &merged(&options, json!({"prompt": prompt})));
    let rollout = server.post(GENERATE, &json!({"token_ids": prompt, "sampling_params": options}));
    for scores in [&completion["choices"][0]["prompt_logprobs"], &rollout["prompt_logprobs"]] {
        assert_eq!(list(scores).len(), prompt.len());
        for (entries, row) in list(scores)[1..].iter().zip(&rows) {
            let wanted = log_softmax(&row[..VOCABULARY]);
            for id in named {
                let entry = &entries[id.to_string()];
                assert!((entry["logprob"].as_f64().unwrap() - wanted[id]).abs() < 1e-4, "{entries}");
                assert_eq!(entry["rank"], wanted.iter().filter(|&&other| other >= wanted[id]).count());
            }
        }
    }
}

#[test]
fn a_response_says_whether_it_was_stored() {
    let folder = TinyModel::random().save();
    let file = folder.path().join("tenants.toml");
    // So many tenants leave each a small store, whatever the machine's memory.
    let tenants: String = (0..4000).map(|id| format!("[[tenant]]\nname = 't{id}'\nkeys = ['key-{id}']\n")).collect();
    std::fs::write(&file, tenants).unwrap();
    let mut server = Server::start(folder.path(), &format!("--tenants {}", file.display()));
    server.key = Some("key-0");
    for (bytes, is_stored) in [(1, true), (8 << 20, false)] {
        let body = merged(&plain_request(RESPONSES), json!({"metadata": {"note": "a".repeat(bytes)}}));
        let whole = server.post(RESPONSES, &body);
        let events = server.stream(RESPONSES, &body);
        for response in [&whole, &events.last().unwrap()["response"]] {
            assert_eq!(response["store"], is_stored);
            let (status, _) = server.get(&format!("{RESPONSES}/{}", response["id"].as_str().unwrap()));
            assert_eq!(status == 200, is_stored);
        }
    }
}
