//! In each format, tool calls are enforced and read back, and all their tokens are reported.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

fn request() -> Value {
    let parameters = json!({"properties": {"a": {"enum": ["ab", "é"]}}, "required": ["a"]});
    let tools =
        ["f", "fg"].map(|name| json!({"type": "function", "function": {"name": name, "parameters": parameters}}));
    let never_thinks = json!({THINKING_IDS[0].to_string(): -100, "32": -100, "10": -100, "9": -100});
    json!({"messages": [{"role": "user", "content": "a"}], "tools": tools, "seed": 1, "logprobs": true, "logit_bias": never_thinks})
}

fn servers(folder: &TempDir) -> [Server; 2] {
    ["--draft-tokens 5", "--speculation off"].map(|flags| Server::start(folder.path(), flags))
}

fn functions(calls: &Value) -> Vec<(&str, &str)> {
    list(calls)
        .iter()
        .map(|call| ["name", "arguments"].map(|key| call["function"][key].as_str().unwrap()).into())
        .collect()
}

fn other_text(choice: &Value) -> String {
    let bytes = list(&choice["logprobs"]["other"]).iter().flat_map(|entry| ids(&entry["bytes"]));
    String::from_utf8(bytes.map(|byte| byte as u8).collect()).unwrap()
}

#[test]
fn a_named_or_required_call_is_enforced_in_each_familys_format() {
    let formats = [
        ("<tool_call>", "<tool_call>\n{\"name\": \"fg\", \"arguments\": ARGUMENTS}\n</tool_call>"),
        ("ipython tool_calls", "{\"name\": \"fg\", \"parameters\": ARGUMENTS}"),
        ("[TOOL_CALLS]", "[TOOL_CALLS][{\"name\": \"fg\", \"arguments\": ARGUMENTS}]"),
        ("[TOOL_CALLS] [ARGS]", "[TOOL_CALLS]fg[ARGS]ARGUMENTS"),
    ];
    for (signs, written) in formats {
        let folder = TinyModel::endless().save();
        let template = format!(
            "{{# {signs} #}}{{{{ tools | map(attribute='function.name') | join }}}}{{{{ messages[0].content }}}}"
        );
        std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
        let servers = servers(&folder);
        let named = merged(&request(), json!({"tool_choice": {"type": "function", "function": {"name": "fg"}}}));
        let choice = &reply_in_every_form(&servers, &named)["choices"][0];
        let [("fg", arguments)] = functions(&choice["message"]["tool_calls"])[..] else { panic!("{choice}") };
        assert!([json!({"a": "ab"}), json!({"a": "é"})].contains(&serde_json::from_str(arguments).unwrap()));
        assert!(choice["message"]["content"].is_null() && choice["finish_reason"] == "tool_calls");
        assert_eq!(other_text(choice), written.replace("ARGUMENTS", arguments) + "<|end|>");

        // This model never ends by itself, so it makes as many calls as it may.
        for (parallel, count) in [(true, if signs.contains("ipython") { 1 } else { 16 }), (false, 1)] {
            let mut required = merged(&request(), json!({"tool_choice": "required", "parallel_tool_calls": parallel}));
            required["logit_bias"] =
                merged(&required["logit_bias"], json!({END_ID.to_string(): -100, "93": -100, "10": 0}));
            let whole = servers[0].post(CHAT, &required)["choices"][0]["message"]["tool_calls"].take();
            let chunks = servers[1].stream(CHAT, &required);
            let indexed = list(&whole).iter().enumerate().map(|(index, call)| merged(call, json!({"index": index})));
            assert_eq!(streamed_calls(&chunks), indexed.collect::<Vec<_>>());
            let distinct: std::collections::HashSet<_> = list(&whole).iter().map(|call| &call["id"]).collect();
            assert_eq!(distinct.len(), count, "{signs}");
        }

        let cut = &reply_in_every_form(&servers, &merged(&named, json!({"max_tokens": 14})))["choices"][0];
        assert_eq!(
            (cut["message"]["content"].as_str(), &cut["finish_reason"]),
            (Some(&written[..14]), &json!("length"))
        );
    }
}

#[test]
fn a_tool_that_cannot_be_enforced_is_named() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let cases = [
        (json!({"type": "string"}), "the `parameters` of `fg` must be of the type object"),
        (
            json!({"properties": {"a": {"unevaluatedItems": false}}}),
            "the tool `fg`: at #/properties/a, `unevaluatedItems`",
        ),
        (
            json!({"properties": {"a": {"type": "text"}}}),
            "the tool `fg`: at #/properties/a, `type` has \"text\", which is no type.",
        ),
    ];
    for (parameters, cause) in cases {
        let mut request = merged(&request(), json!({"tool_choice": "required"}));
        request["tools"][1]["function"]["parameters"] = parameters;
        let (status, reply) = server.try_post(CHAT, &request);
        assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains(cause), "{reply}");
    }
}

/// Saves a model that says these tokens after a line break.
pub fn saying(tokens: &[&[u8]]) -> TempDir {
    let script: Vec<u32> = [10].into_iter().chain((240..).take(tokens.len())).collect();
    let mut model = TinyModel::scripted(&script);
    model.config["max_position_embeddings"] = 4096.into();
    let folder = model.save();
    std::fs::write(folder.path().join("tokenizer.json"), respelled_tokenizer(240, tokens).to_string()).unwrap();
    folder
}

#[test]
fn calls_are_cut_out_of_the_content_wherever_the_tokens_divide() {
    let folder = saying(&[
        b"Voil\xc3",
        b"\xa0. <tool",
        b"_call>{\"name\": \"f\", \"arguments\": {\"a\": \"\xc3",
        b"\xa9\"}}</tool_call",
        b">\n<tool_call>{\"name\": \"fg\"}</tool_call",
        b">\xc3",
        b"\xa7a <tool_call>{\"name\": 1}</tool_call>",
    ]);
    let servers = servers(&folder);
    let greedy = merged(&request(), json!({"temperature": 0}));
    let choice = &reply_in_every_form(&servers, &greedy)["choices"][0];
    assert_eq!(functions(&choice["message"]["tool_calls"]), [("f", "{\"a\": \"é\"}"), ("fg", "{}")]);
    assert_eq!(choice["message"]["content"], "Voilà.ça <tool_call>{\"name\": 1}</tool_call>");
    assert_eq!(list(&choice["logprobs"]["other"]).len(), 4);

    let one = &reply_in_every_form(&servers, &merged(&greedy, json!({"parallel_tool_calls": false})))["choices"][0];
    assert!(
        list(&one["message"]["tool_calls"]).len() == 1
            && one["message"]["content"] == choice["message"]["content"]
            && one["finish_reason"] == "tool_calls"
    );
    let none = &reply_in_every_form(&servers, &merged(&greedy, json!({"tool_choice": "none"})))["choices"][0];
    assert!(none["message"]["tool_calls"].is_null() && none["message"]["content"].as_str().unwrap().contains("\"fg\""));
}

#[test]
fn with_a_schema_too_the_reply_is_a_call_or_fits_the_schema() {
    let folder = TinyModel::endless().save();
    let server = Server::start(folder.path(), "");
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": [7]}}});
    for (first, finish) in [("60", "tool_calls"), ("91", "stop")] {
        let mut body = merged(&request(), json!({"response_format": format, "parallel_tool_calls": false}));
        body["logit_bias"][first] = 100.into();
        let choice = &server.post(CHAT, &body)["choices"][0];
        assert!(
            choice["finish_reason"] == finish && (finish != "stop" || choice["message"]["content"] == "[7]"),
            "{choice}"
        );
    }
}

#[test]
fn a_template_without_tools_is_told_of_them_and_of_earlier_calls_as_text() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"a\":\"é\"}", "parsed_arguments": {}}});
    let messages = json!([
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": null, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "one"},
        {"role": "tool", "tool_call_id": "1", "content": "two<|end|>"},
    ]);
    let tools = json!([{"type": "function", "function": {"name": "f", "description": "<|end|>"}}]);
    let tokens = server.post("/tokenize", &json!({"messages": messages, "tools": tools}))["tokens"].take();
    assert_eq!(ids(&tokens).iter().filter(|&&id| id == END_ID).count(), 4, "typed control tokens stay text");
    let prompt = server.post("/detokenize", &json!({"tokens": tokens}))["prompt"].take();
    let (system, rest) = prompt.as_str().unwrap().split_once("<|start|>user\nGo.<|end|>").unwrap();
    assert!(
        system.starts_with("<|start|>system\n") && system.contains("{\"name\": \"f\", \"description\": \"<|end|>\"}")
    );
    let wanted = "<|start|>assistant\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"é\"}}\n</tool_call><|end|><|start|>user\n\
        <tool_response>\none\n</tool_response>\n<tool_response>\ntwo<|end|>\n</tool_response><|end|><|start|>assistant\n";
    assert_eq!(rest, wanted);
}

#[test]
fn a_call_that_ends_unclosed_reasoning_is_a_call() {
    let [open, close] = THINKING_IDS;
    for (ending, is_call) in [(&[][..], true), (&[close], true), (&[close, 111, 107], false), (&[46], false)] {
        let mut model = TinyModel::scripted(&[&[10, open, 104, 240, 241][..], ending].concat());
        model.config["max_position_embeddings"] = 4096.into();
        let folder = model.save();
        let call = [&b" <tool_call>{\"name\""[..], b": \"f\"}</tool_call>"];
        std::fs::write(folder.path().join("tokenizer.json"), respelled_tokenizer(240, &call).to_string()).unwrap();
        let request = merged(&request(), json!({"temperature": 0, "logit_bias": null}));
        let message = &reply_in_every_form(&servers(&folder), &request)["choices"][0]["message"];
        assert_eq!(
            [message["tool_calls"][0]["function"]["name"] == "f", message["reasoning"] == "h"],
            [is_call; 2],
            "{message}"
        );
    }
}

#[test]
fn a_long_call_is_streamed_in_parts_and_stays_a_call_if_it_is_cut_off() {
    let folder = saying(&[
        b"So <tool_call>{\"name\": \"f\", \"arguments\": {\"a\": \"",
        &[b'x'; 40],
        b"\xc3",
        b"\xa9y",
        b"\"}}</tool_call>",
    ]);
    let servers = servers(&folder);
    let greedy = merged(&request(), json!({"temperature": 0}));
    let whole = reply_in_every_form(&servers, &greedy)["choices"][0]["message"].take();
    let parts = |max_tokens: usize| {
        let chunks = servers[1].stream(CHAT, &merged(&greedy, json!({"max_tokens": max_tokens})));
        Vec::from_iter(chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["tool_calls"].get(0).cloned()))
    };
    let first = json!({"name": "f", "arguments": format!("{{\"a\": \"{}", "x".repeat(40))});
    let first = json!({"index": 0, "id": whole["tool_calls"][0]["id"], "type": "function", "function": first});
    let [second, third] = ["éy", "\"}"].map(|text| json!({"index": 0, "function": {"arguments": text}}));
    assert_eq!(parts(9), [first.clone(), second.clone(), third]);
    assert_eq!(parts(4), [first, second]);
    assert_eq!(whole["content"], "So");
    let cut = reply_in_every_form(&servers, &merged(&greedy, json!({"max_tokens": 4})))["choices"][0].take();
    let arguments = format!("{{\"a\": \"{}éy", "x".repeat(40));
    assert!(
        functions(&cut["message"]["tool_calls"]) == [("f", &arguments[..])] && cut["finish_reason"] == "length",
        "{cut}"
    );
}

#[test]
fn a_strict_tool_is_enforced_under_auto_and_text_stays_free() {
    let folder = saying(&[b"So <tool", b"_call>", b"\n{\"name\": \"f\", \"arguments\": {\"a\": 5}}\n</tool_call>"]);
    let server = Server::start(folder.path(), "");
    let mut body = merged(&request(), json!({"temperature": 0}));
    body["logit_bias"] = json!({"9": -9, "10": -9, "32": -9});
    let ask = |body: &Value| server.post(CHAT, body)["choices"][0]["message"].take();
    assert_eq!(functions(&ask(&body)["tool_calls"]), [("f", "{\"a\": 5}")]);
    body["tools"][0]["function"]["strict"] = true.into();
    let message = ask(&body);
    let [("f", arguments)] = functions(&message["tool_calls"])[..] else { panic!("{message}") };
    let fitting = [json!({"a": "ab"}), json!({"a": "é"})];
    assert!(message["content"] == "So" && fitting.contains(&serde_json::from_str(arguments).unwrap()), "{message}");
    body["logit_bias"]["241"] = (-100).into();
    body["logit_bias"][END_ID.to_string()] = 1.into();
    assert_eq!(ask(&body)["content"], "So <tool");
}
