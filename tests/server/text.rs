//! Text, bytes and entries agree: streamed or not, speculated or not.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// The tokens split `é` and `€`, and the stop string `STOP` begins and ends inside tokens.
const SCRIPT: [&[u8]; 11] = [b"\n", b"A", b"\xc3", b"\xa9", b" w", b"\xe2\x82", b"\xack", b"xS", b"T", b"O", b"Py"];
const TEXT: &str = "Aé w€kxSTOPy";

fn model() -> TempDir {
    TinyModel::scripted(&SCRIPT.map(token_id)).save()
}

/// The prompt holds the reply, so that the lookup drafter proposes all of it.
fn request(options: Value) -> Value {
    let messages = json!([{"role": "user", "content": format!("\n{TEXT}")}]);
    merged(&json!({"messages": messages, "temperature": 0, "logprobs": true, "top_logprobs": 2}), options)
}

fn servers(folder: &TempDir) -> [Server; 2] {
    ["--draft-tokens 12", "--speculation off"].map(|flags| Server::start(folder.path(), flags))
}

#[test]
fn a_token_is_the_text_that_it_completes() {
    let folder = model();
    let servers = servers(&folder);
    let choice = &reply_in_every_form(&servers, &request(json!({})))["choices"][0];
    assert_eq!(texts(&choice["logprobs"]["content"]), ["A", "", "é", " w", "", "€k", "xS", "T", "O", "Py"]);
    assert_eq!(texts(&choice["logprobs"]["other"]), ["<|end|>"]);
    assert_eq!(choice["logprobs"]["content"][4]["top_logprobs"][0]["token"], "bytes:\\xe2\\x82");
    assert_eq!((&choice["finish_reason"], &choice["stop_reason"]), (&json!("stop"), &Value::Null));

    for max_tokens in 1..=10 {
        let reply = reply_in_every_form(&servers, &request(json!({"max_tokens": max_tokens})));
        let text = reply["choices"][0]["message"]["content"].as_str().unwrap();
        assert_eq!(text.ends_with('\u{fffd}'), [2, 5].contains(&max_tokens), "{text}");
        assert_eq!(reply["choices"][0]["finish_reason"], "length");
    }
}

#[test]
fn a_stop_string_inside_kept_drafts_ends_the_reply_where_it_would_without_them() {
    let folder = model();
    let servers = servers(&folder);
    let reply = reply_in_every_form(&servers, &request(json!({"stop": ["STO", "never"]})));
    let choice = &reply["choices"][0];
    assert_eq!(texts(&choice["logprobs"]["content"]), ["A", "", "é", " w", "", "€k", "x"]);
    assert_eq!(texts(&choice["logprobs"]["other"]), ["T", "O"]);
    assert_eq!((&choice["stop_reason"], &reply["usage"]["completion_tokens"]), (&json!("STO"), &json!(9)));
    // All tokens were drafts, and two correct drafts followed the stop string.
    assert_eq!(drafts(&reply), (9, 2));

    let cases = [
        (json!({"stop": "STOP"}), "Aé w€kx", 10),
        (json!({"stop": "STOP", "include_stop_str_in_output": true}), "Aé w€kxSTOP", 10),
        (json!({"stop": "€"}), "Aé w", 6),
        (json!({"stop": "k"}), "Aé w€", 6),
        (json!({"stop": "A"}), "", 1),
        (json!({"stop": ["é w€kxSTOQ", "Pyz"]}), TEXT, 11),
        (json!({"stop": "STOP", "max_tokens": 8}), "Aé w€kxST", 8),
        (json!({"stop": ["A", "T"], "min_tokens": 1}), "Aé w€kxS", 8),
        (json!({"stop_token_ids": [token_id(b"\xa9")]}), "A\u{fffd}", 3),
        (json!({"skip_special_tokens": false, "ignore_eos": true, "max_tokens": 11}), "Aé w€kxSTOPy<|end|>", 11),
    ];
    for (options, text, tokens) in cases {
        let reply = reply_in_every_form(&servers, &request(options.clone()));
        assert_eq!(reply["choices"][0]["message"]["content"], text, "{options}");
        assert_eq!(reply["usage"]["completion_tokens"], tokens, "{options}");
    }
}

#[test]
fn completions_list_every_token_with_its_offset_in_the_text() {
    let folder = model();
    let body = json!({"prompt": format!("\n{TEXT}\n"), "temperature": 0, "logprobs": 20, "stop": "STOP"});
    for server in servers(&folder) {
        let choice = &server.post(COMPLETIONS, &body)["choices"][0];
        assert_eq!(choice["text"], "Aé w€kx");
        assert_eq!(choice["logprobs"]["tokens"], json!(["A", "", "é", " w", "", "€k", "x", "T", "O", "Py"]));
        assert_eq!(choice["logprobs"]["text_offset"], json!([0, 1, 1, 2, 4, 4, 6, 7, 7, 7]));
        assert!(list(&choice["logprobs"]["top_logprobs"]).iter().all(|top| top.as_object().unwrap().len() == 20));
        assert_chunks_join(&server.stream(COMPLETIONS, &body), choice);
    }
}
