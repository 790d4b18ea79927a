//! Bad requests get an error that names the field, the limit and the value.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn each_mistake_is_named() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let chat_body = json!({"messages": [{"role": "user", "content": "abc"}], "max_tokens": 4});
    let completion_body = json!({"prompt": "abc", "max_tokens": 4});
    let both = [
        (json!({"temperature": 2.5}), "`temperature` must be a number from 0 to 2; got 2.5."),
        (json!({"temperature": "hot"}), "`temperature` must be a number from 0 to 2; got \"hot\"."),
        (json!({"top_p": 0}), "`top_p` must be a number above 0 and at most 1; got 0."),
        (json!({"top_k": -2}), "`top_k` must be an integer from -1 to"),
        (json!({"n": 0}), "`n` must be an integer from 1 to 4096; got 0."),
        (json!({"seed": 1.5}), "`seed` must be an integer"),
        (json!({"max_tokens": -1}), "`max_tokens` must be an integer from"),
        (json!({"min_tokens": 5}), "`min_tokens` must be an integer from 0 to 4; got 5."),
        (json!({"stop": [1]}), "`stop[0]` must be a string; got 1."),
        (json!({"stop": vec!["x"; 257]}), "`stop` must have at most 256 items; got 257."),
        (
            json!({"logit_bias": {"265": 1}}),
            "`logit_bias` keys must be token ids below 265, the vocabulary's size; got [\"265\"].",
        ),
        (json!({"logit_bias": {"1": 101}}), "`logit_bias.1` must be a number from -100 to 100; got 101."),
        (json!({"allowed_token_ids": [END_ID], "min_tokens": 1}), "`allowed_token_ids` has only ids that"),
        (json!({"stream_options": {"include_usage": 1}}), "`stream_options.include_usage` must be true or false"),
        (json!({"response_format": {"type": "xml"}}), "`response_format.type` must be one of"),
        (
            json!({"structured_outputs": {"regex": "a", "choice": ["a"]}}),
            "`structured_outputs.choice` can't be used beside",
        ),
        (json!({"guided_regex": "a"}), "`guided_regex` is not supported"),
    ];
    let chat = [
        (json!({"messages": null}), "`messages` is required."),
        (json!({"messages": []}), "`messages` must have at least 1 item; got 0."),
        (
            json!({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}),
            "`messages[0].content[0].type` is not",
        ),
        (json!({"top_logprobs": 2}), "`top_logprobs` of 2 needs `logprobs` to be true."),
        (
            json!({"logprobs": true, "top_logprobs": 1025}),
            "`top_logprobs` must be an integer from 0 to 1024 (the server's --max-logprobs); got 1025.",
        ),
        (json!({"tools": [{"type": "function"}]}), "`tools[0].function` is required."),
        (json!({"tools": [{"type": "custom"}]}), "`tools[0].type` is not supported"),
        (json!({"tools": [{"function": {"name": "a b"}}]}), "`tools[0].function.name` must be 1 to 128 letters"),
        (json!({"tool_choice": "required"}), "`tool_choice` demands a call, which needs `tools`."),
        (json!({"tool_choice": {"function": {"name": "f"}}}), "`tool_choice.function.name` must be the name of one of"),
    ];
    let completions = [
        (json!({"prompt": ""}), "`prompt` must have at least 1 token; got 0."),
        (json!({"prompt": [[1], [2, 265]]}), "`prompt[1][1]` must be an integer from 0 to 264; got 265."),
        (
            json!({"logprobs": 1025}),
            "`logprobs` must be an integer from 0 to 1024 (the server's --max-logprobs); got 1025.",
        ),
    ];
    let cases = both
        .iter()
        .chain(&chat)
        .map(|case| (CHAT, case))
        .chain(both.iter().chain(&completions).map(|case| (COMPLETIONS, case)));
    for (route, (options, message)) in cases {
        let base = if route == CHAT { &chat_body } else { &completion_body };
        let (status, reply) = server.try_post(route, &merged(base, options.clone()));
        assert!(
            status == 400 && reply["error"]["message"].as_str().unwrap().starts_with(message),
            "{options}: {reply}"
        );
        assert_eq!(reply["error"]["param"], message.split('`').nth(1).unwrap());
        assert_eq!(reply["error"]["type"], "invalid_request_error");
    }
    server.post(CHAT, &chat_body);
}

#[test]
fn errors_outside_the_fields_have_the_same_shape() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let replies = [
        (server.post_text(CHAT, "{\"messages\":"), 400, "not valid JSON"),
        (server.post_text(CHAT, "[]"), 400, "`body` must be an object"),
        (
            server.post_text(CHAT, r#"{"model": "other", "messages": [{"role": "user", "content": "a"}]}"#),
            404,
            "\"other\" is not served here",
        ),
        (server.post_text("/v1/moderations", "{}"), 404, "POST /v1/chat/completions"),
        (server.get(CHAT), 405, "takes POST"),
    ];
    for ((status, body), wanted_status, phrase) in replies {
        let error: Value = serde_json::from_str(&body).unwrap();
        assert!(status == wanted_status && error["error"]["message"].as_str().unwrap().contains(phrase), "{body}");
    }

    let (status, reply) = server.try_post(COMPLETIONS, &json!({"prompt": "a ".repeat(4 << 20)}));
    assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains("has more than 512 tokens"));
    assert!(!cfg!(target_os = "linux") || server.memory("VmHWM") < 200 << 20, "it was tokenized whole");

    let (status, reply) = server.try_post(COMPLETIONS, &json!({"prompt": "a".repeat(512), "stream": true}));
    assert_eq!((status, &reply["error"]["code"]), (400, &json!("context_length_exceeded")));
    for phrase in ["prompt is too long", "maximum context length is 512", "has 512 tokens"] {
        assert!(reply["error"]["message"].as_str().unwrap().contains(phrase));
    }
}

#[test]
fn extreme_but_valid_options_give_finite_numbers() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let base = json!({"prompt": "abcabc", "logprobs": 3, "logprobs_mode": "processed", "seed": -7});
    let extremes = [
        json!({"temperature": 1e-40}),
        json!({"temperature": 1e-300, "top_k": i64::MAX}),
        json!({"top_p": 1e-300, "min_p": 1}),
        json!({"repetition_penalty": 1e-300, "seed": u64::MAX}),
        json!({"allowed_token_ids": [5, 5], "top_k": 9, "top_p": 0.3}),
    ];
    for options in extremes {
        let reply = server.post(COMPLETIONS, &merged(&base, options.clone()));
        let values = floats(&reply["choices"][0]["logprobs"]["token_logprobs"]);
        assert!(values.len() == 16 && values.iter().all(|value| (-2.0..=0.0).contains(value)), "{options}: {values:?}");
    }
}

#[test]
fn limits_are_checked_before_the_costly_work() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let nested = |depth| format!(r#"{{"prompt": "\"[[[[", "x": {}{}}}"#, "[".repeat(depth), "]".repeat(depth));
    assert_eq!(server.post_text(COMPLETIONS, &nested(63)).0, 200);
    // Each of these prompts would overflow the context, if it were tokenized.
    let with_long_prompts = |count, more| merged(&json!({"prompt": vec!["a".repeat(600); count]}), more).to_string();
    let biases: Value = (0..266).map(|id| (id.to_string(), json!(1))).collect();
    let cases = [
        (nested(64), 400, "nested more than 64 deep"),
        (format!(r#"{{"prompt": [{}1]}}"#, "1,".repeat(4_000_000)), 413, "more than 4000000 JSON values"),
        (with_long_prompts(4097, json!({})), 400, "`prompt` must have at most 4096 items"),
        (with_long_prompts(2, json!({"n": 2049})), 400, "`n` must be an integer from 1 to 2048"),
        (with_long_prompts(1, json!({"logit_bias": biases})), 400, "`logit_bias` must have at most 265 items"),
    ];
    for (body, wanted, phrase) in cases {
        let (status, text) = server.post_text(COMPLETIONS, &body);
        assert!(status == wanted && text.contains(phrase), "{text}");
    }
    assert!(!cfg!(target_os = "linux") || server.memory("VmHWM") < 150 << 20, "the values were built");
    let chat = json!({"messages": [{"role": "user", "content": "a", "extra": vec![0; 250_000]}]});
    assert!(server.post_text(CHAT, &chat.to_string()).1.contains("at most 250000 JSON values in all; got 250005"));
    let unsent = read_to_end(server.send_raw("POST /tokenize HTTP/1.1\r\nContent-Length: 33554433\r\n\r\n"));
    assert!(unsent.starts_with("HTTP/1.1 413") && unsent.contains("over 33554432 bytes"), "{unsent}");
}
