//! Responses and Messages give what the same chat gives. `tests/clients` holds their shapes to the SDKs.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::audit::{audit, record};
use crate::support::*;

/// Returns one request in the three formats.
fn requests(seed: usize) -> [(&'static str, Value); 3] {
    let schema =
        json!({"type": "object", "properties": {"a": {"type": "string", "pattern": "^[abc]{50}$"}}, "required": ["a"]});
    let bias = json!({THINKING_IDS[0].to_string(): 100, THINKING_IDS[1].to_string(): -100});
    let shared = json!({"seed": seed, "temperature": 1.5, "top_logprobs": 2, "logit_bias": bias, "thinking_token_budget": 6, "parallel_tool_calls": false});
    let system = json!({"role": "system", "content": "c"});
    let user = json!({"role": "user", "content": "abcab"});
    let mut bodies = [
        json!({"messages": [system, user], "max_tokens": 200, "logprobs": true}),
        json!({"instructions": "c", "input": "abcab", "max_output_tokens": 200}),
        json!({"system": "c", "messages": [user], "max_tokens": 200, "logprobs": true}),
    ];
    let further = if seed.is_multiple_of(2) {
        let format = json!({"type": "json_schema", "schema": schema});
        [
            json!({"response_format": {"type": "json_schema", "json_schema": format}}),
            json!({"text": {"format": format}}),
            json!({"output_config": {"format": format}}),
        ]
    } else {
        [
            json!({"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}], "tool_choice": "required"}),
            json!({"tools": [{"type": "function", "name": "f", "parameters": schema}], "tool_choice": "required"}),
            json!({"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}}),
        ]
    };
    bodies.iter_mut().zip(further).for_each(|(body, further)| *body = merged(&merged(body, further), shared.clone()));
    let [chat, response, message] = bodies;
    [(CHAT, chat), (RESPONSES, response), (MESSAGES, message)]
}

fn joined<'a>(parts: impl Iterator<Item = (&'a Value, &'a Value)>) -> (String, Vec<&'a Value>) {
    let (texts, lists): (Vec<_>, Vec<_>) = parts.unzip();
    (
        texts.into_iter().filter_map(Value::as_str).collect(),
        lists.into_iter().filter_map(Value::as_array).flatten().collect(),
    )
}

#[test]
fn a_seeded_reply_has_the_text_and_logprobs_of_the_same_chat_streamed_or_not() {
    let folder = TinyModel::endless().save();
    let server = Server::start(folder.path(), "--draft-tokens 3");
    for seed in 0..4 {
        let [chat, response, message] = requests(seed).map(|(path, body)| server.post(path, &body));
        let [_, of_response, of_message] = requests(seed).map(|(path, body)| server.stream(path, &body));
        let choice = &chat["choices"][0];
        let blocks = &message["content"];
        assert_eq!(list(&choice["logprobs"]["reasoning_content"]).len(), 6, "{choice}");
        for (index, channel, key) in [(0, "reasoning_content", "thinking"), (1, "content", "text")] {
            let part = &response["output"][index]["content"][0];
            let at = |event: &&Value| event["output_index"] == index || event["index"] == index;
            let of_text = |event: &&Value| event["type"].as_str().unwrap().ends_with("text.delta");
            let forms = [
                joined([(&part["text"], &part["logprobs"])].into_iter()),
                joined([(&blocks[index][key], &blocks[index]["logprobs"])].into_iter()),
                joined(
                    of_response.iter().filter(at).filter(of_text).map(|event| (&event["delta"], &event["logprobs"])),
                ),
                joined(of_message.iter().filter(at).map(|event| (&event["delta"][key], &event["logprobs"]))),
            ];
            let wanted = joined([(&choice["message"][channel], &choice["logprobs"][channel])].into_iter());
            forms.into_iter().for_each(|form| assert_eq!(form, wanted));
        }
        let ends = [&response, &message, &of_response.last().unwrap()["response"], &of_message[of_message.len() - 2]];
        ends.into_iter().for_each(|end| assert_eq!(end["other_logprobs"], choice["logprobs"]["other"]));
        if let Some(arguments) = choice["message"]["tool_calls"][0]["function"]["arguments"].as_str() {
            let parts = Vec::from_iter(of_message.iter().filter_map(|event| event["delta"]["partial_json"].as_str()));
            assert!(parts.len() > 2 && parts.concat() == arguments && response["output"][1]["arguments"] == arguments);
            assert_eq!(blocks[1]["input"], serde_json::from_str::<Value>(arguments).unwrap());
        } else {
            assert!(seed.is_multiple_of(2) && choice["message"]["content"].as_str().unwrap().len() > 50);
        }
    }
}

#[test]
fn an_audit_reads_both_and_finds_an_edit() {
    let folder = TinyModel::endless().save();
    let server = Server::start(folder.path(), "");
    let forms = |(path, body): (&'static str, Value)| {
        let bare = json!({"logprobs": null, "top_logprobs": null});
        [json!({}), json!({"stream": true}), bare].map(|form| record(&server, path, merged(&body, form)))
    };
    let records = Vec::from_iter((0..2).flat_map(requests).flat_map(forms));
    let (status, printed) = audit(folder.path(), "", &records);
    assert!(status == 0 && printed.starts_with("Replies that hold: 18 ("), "{printed}");
    let edited = |record: &Value| {
        let reply = record["reply"].to_string();
        let changed = ["a", "b", "c"].into_iter().fold(reply, |reply, letter| {
            reply
                .replace(&format!("{letter}\\\""), "z\\\"")
                .replace(&format!("{letter}\"}}}}]"), "z\"}}]")
                .replace(&format!(":\"{letter}\""), ":\"z\"")
        });
        merged(record, json!({"reply": serde_json::from_str::<Value>(&changed).unwrap()}))
    };
    let (status, printed) = audit(folder.path(), "", &Vec::from_iter(records.iter().map(edited)));
    assert!(status == 1 && printed.contains("Failed: 18."), "{printed}");
}

#[test]
fn a_stored_response_is_its_tenants_alone_and_gives_the_whole_conversations_bits() {
    let folder = TinyModel::endless().save();
    let file = folder.path().join("tenants.toml");
    std::fs::write(&file, "[[tenant]]\nname = 'a'\nkeys = ['key-a']\n[[tenant]]\nname = 'b'\nkeys = ['key-b']")
        .unwrap();
    let mut server = Server::start(folder.path(), &format!("--tenants {}", file.display()));
    server.key = Some("key-a");
    let base = json!({"seed": 1, "max_output_tokens": 9, "return_token_ids": true, "allowed_token_ids": [97, 98]});
    let ask = |server: &Server, fields: Value| server.try_post(RESPONSES, &merged(&base, fields));
    let (_, first) = ask(&server, json!({"input": "one", "instructions": "only here"}));
    let next = json!({"input": "two", "previous_response_id": first["id"]});
    let whole = json!({"input": [{"role": "user", "content": "one"}, first["output"][0], {"role": "user", "content": "two"}], "store": false});
    let [(_, continued), (_, unstored)] = [next.clone(), whole].map(|fields| ask(&server, fields));
    assert!(first["status"] == "incomplete" && list(&continued["prompt_token_ids"]).len() > 40);
    assert_eq!(continued["prompt_token_ids"], unstored["prompt_token_ids"]);
    assert_eq!(ask(&server, json!({"input": "a", "previous_response_id": unstored["id"]})).0, 404);
    server.key = Some("key-b");
    assert_eq!(
        [ask(&server, next).0, server.get(&format!("{RESPONSES}/{}", first["id"].as_str().unwrap())).0],
        [404; 2]
    );
}

#[test]
fn a_stream_that_waits_gets_comments() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), &format!("--updates-from {}", folder.path().display()));
    server.post("/pause?mode=keep", &json!({}));
    let request = |path| json!({if path == RESPONSES { "input" } else { "messages" }: [{"role": "user", "content": "a"}], "max_tokens": 1, "stream": true});
    for client in [CHAT, RESPONSES, MESSAGES].map(|path| server.send_without_reading(path, &request(path))) {
        assert!(BufReader::new(client).lines().any(|line| line.unwrap() == ": keep-alive"));
    }
}

#[test]
fn a_prompt_is_truncated_on_either_side_and_alternatives_go_up_to_the_flag() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--max-logprobs 40");
    let base = json!({"prompt": format!("abc{}xyz", "-".repeat(600)), "max_tokens": 2, "return_token_ids": true, "logprobs": 40});
    let kept = |fields| ids(&server.post(COMPLETIONS, &merged(&base, fields))["choices"][0]["prompt_token_ids"]);
    assert_eq!(kept(json!({"truncate_prompt_tokens": 3})), byte_ids("xyz"));
    assert_eq!(kept(json!({"truncate_prompt_tokens": 3, "truncation_side": "right"})), byte_ids("abc"));
    assert_eq!(kept(json!({"truncate_prompt_tokens": -1})).len(), 510);
    let (_, refusal) =
        server.try_post(COMPLETIONS, &merged(&base, json!({"truncate_prompt_tokens": -1, "max_tokens": 512})));
    assert_eq!(refusal["error"]["param"], "truncate_prompt_tokens");
    let chat = |top: usize| {
        server.try_post(CHAT, &json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "logprobs": true, "top_logprobs": top}))
    };
    assert!(list(&entries(&chat(40).1["choices"][0])[0]["top_logprobs"]).len() == 40 && chat(41).0 == 400);
}
