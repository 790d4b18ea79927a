//! Tests the shapes of the replies that clients rely on.

use serde_json::{Value, json};

use crate::support::*;

fn chat(options: Value) -> Value {
    merged(
        &json!({"messages": [{"role": "user", "content": "abcabcabcabcabcabcabcabc"}], "max_tokens": 8, "seed": 1}),
        options,
    )
}

#[test]
fn nulls_unknown_fields_and_other_spellings_change_nothing() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--served-model-name acme/tiny");
    let plain = server.post(CHAT, &chat(json!({})));
    assert_eq!(plain["choices"][0]["logprobs"], Value::Null);
    assert_eq!(
        (&plain["object"], &plain["choices"][0]["message"]["role"]),
        (&json!("chat.completion"), &json!("assistant"))
    );
    let same = [
        json!({"stream": null, "logprobs": null, "n": null, "stop": null, "temperature": null, "tools": null}),
        json!({"model": "acme/tiny", "user": "x", "not_a_field": [1], "tools": [], "response_format": {"type": "text"}}),
        json!({"max_tokens": 99, "max_completion_tokens": 8.0, "top_k": -1, "top_p": 1, "repetition_penalty": 1.0}),
        json!({"messages": [{"role": "user", "content": [{"type": "text", "text": "abcabcabcabcabcabcabcabc"}], "name": null}]}),
    ];
    for options in same {
        assert_eq!(bits(&server.post(CHAT, &chat(options.clone()))), bits(&plain), "{options}");
    }
    assert_eq!(server.post_text(CHAT, &format!("\u{feff}{}\r\n", chat(json!({})))).0, 200);

    let models: Value = serde_json::from_str(&server.get("/v1/models").1).unwrap();
    let model = &models["data"][0];
    assert_eq!((&model["id"], &model["max_model_len"]), (&json!("acme/tiny"), &json!(512)));
    assert_eq!(model["root"], folder.path().to_str().unwrap());
    assert_eq!(server.get("/v1/models/acme/tiny"), (200, model.to_string()));
    assert_eq!(server.get("/health").0, 200);
}

#[test]
fn a_stream_sends_the_role_first_and_usage_only_on_request() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let plain = server.stream(CHAT, &chat(json!({"n": 2, "logprobs": true, "stop": ["az", "bz"]})));
    assert!(plain.iter().all(|chunk| chunk.get("usage").is_none() && chunk["object"] == "chat.completion.chunk"));
    for index in 0..2 {
        let opening = &plain[index]["choices"][0];
        assert!(opening["index"] == index && opening["delta"]["content"] == "" && opening["logprobs"].is_null());
        let parts: Vec<_> =
            plain.iter().map(|chunk| &chunk["choices"][0]).filter(|part| part["index"] == index).collect();
        for (place, part) in parts.iter().enumerate() {
            assert_eq!(part["delta"]["role"] == "assistant", place == 0);
            assert_eq!(part["finish_reason"] == "length", place == parts.len() - 1);
        }
    }

    let mut counted = server.stream(CHAT, &chat(json!({"n": 2, "stream_options": {"include_usage": true}})));
    let last = counted.pop().unwrap();
    assert!(list(&last["choices"]).is_empty() && counted.iter().all(|chunk| chunk.get("usage").is_none()));
    let usage = &last["usage"];
    assert_eq!([&usage["prompt_tokens"], &usage["completion_tokens"], &usage["total_tokens"]], [42, 16, 58]);
    assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], 32);

    let running =
        server.stream(CHAT, &chat(json!({"stream_options": {"include_usage": true, "continuous_usage_stats": true}})));
    let counts: Vec<_> = running.iter().map(|chunk| chunk["usage"]["completion_tokens"].as_u64().unwrap()).collect();
    assert!(counts.is_sorted() && counts[0] < 8 && counts[counts.len() - 1] == 8);
}

#[test]
fn choices_are_numbered_prompt_by_prompt_and_differ() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let reply = server.post(COMPLETIONS, &json!({"prompt": [byte_ids("abc"), byte_ids("abc")], "n": 2, "seed": 3}));
    let choices = list(&reply["choices"]);
    assert!(choices.iter().map(|choice| &choice["index"]).eq(&[0, 1, 2, 3]));
    let text = |index: usize| &choices[index]["text"];
    assert!(text(0) == text(2) && text(1) == text(3) && text(0) != text(1));
    assert_eq!([&reply["usage"]["prompt_tokens"], &reply["usage"]["completion_tokens"]], [6, 64]);
}

#[test]
fn a_salt_keeps_cached_prefixes_apart_and_the_context_caps_a_reply() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--max-model-len 45");
    let cached = |salt: Value| {
        let reply = server.post(CHAT, &chat(json!({"cache_salt": salt})));
        assert_eq!(
            (&reply["usage"]["total_tokens"], &reply["choices"][0]["finish_reason"]),
            (&json!(45), &json!("length"))
        );
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].clone()
    };
    assert_eq!([Value::Null, json!("a"), json!("a"), Value::Null].map(cached), [0, 0, 32, 32]);
}

#[test]
fn min_tokens_holds_off_the_end_and_defaults_come_from_the_checkpoint() {
    let folder = TinyModel::random().save();
    std::fs::write(folder.path().join("generation_config.json"), r#"{"top_k": 1, "eos_token_id": [100, 262]}"#)
        .unwrap();
    let server = Server::start(folder.path(), "");
    let eager = chat(json!({"logit_bias": {"100": 100}}));
    assert_eq!(server.post(CHAT, &eager)["usage"]["completion_tokens"], 1);
    assert_eq!(server.post(CHAT, &merged(&eager, json!({"min_tokens": 5})))["usage"]["completion_tokens"], 6);

    let text = |options| server.post(CHAT, &merged(&chat(json!({"max_tokens": 30})), options))["choices"].clone();
    assert_eq!(text(json!({})), text(json!({"temperature": 0})));
    assert_ne!(text(json!({"top_k": 0})), text(json!({"temperature": 0})));
}

#[test]
fn metrics_count_what_the_replies_report() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--draft-tokens 3");
    let request = chat(json!({"max_tokens": 50, "logprobs": true, "temperature": 0.5}));
    let replies = [server.post(CHAT, &request), server.post(CHAT, &merged(&request, json!({"logprobs": false})))];
    let (accepted, rejected) = replies.iter().map(drafts).fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
    assert!(accepted > 0 && rejected > 0);
    // Two steps are prefills. Every later step feeds one known token and emits one token that isn't a draft.
    let steps = 100 - accepted;
    let wanted: [(&str, &[&str], u64); 14] = [
        ("vllm:prompt_tokens_total", &[], 84),
        ("vllm:prompt_tokens_cached_total", &[], 32),
        ("vllm:prefix_cache_queries_total", &[], 84),
        ("vllm:generation_tokens_total", &[], 100),
        ("vllm:request_success_total", &["length"], 2),
        ("vllm:time_to_first_token_seconds_bucket", &["+Inf"], 2),
        ("vllm:inter_token_latency_seconds_count", &[], steps - 2),
        ("vllm:spec_decode_num_draft_tokens_total", &[], accepted + rejected),
        ("vllm:spec_decode_num_accepted_tokens_per_pos_total", &[], accepted),
        ("vllm:iteration_tokens_total_sum", &[], 84 - 32 + (steps - 2) + accepted + rejected),
        ("verirow_draft_tokens_total", &["lookup", "sampled", "rejected"], rejected),
        ("verirow_logprob_rows_total", &[], 50),
        ("verirow_step_phase_seconds_count", &["forward"], steps),
        ("vllm:num_requests_running", &[], 0),
    ];
    for (name, labels, value) in wanted {
        assert_eq!(server.metric(name, labels), value as f64, "{name}");
    }
    assert!(server.metric("verirow_step_phase_seconds_sum", &["logprobs"]) > 0.0);

    let page = server.get("/metrics").1;
    let documented = include_str!("../../docs/metrics.md");
    for name in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(documented.contains(&format!("`{name}`")), "{name} is not in docs/metrics.md");
    }
}

#[test]
fn a_flag_puts_the_usage_into_streams_that_decline_it() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--enable-force-include-usage --speculation off");
    let body =
        json!({"prompt": [97, 98], "max_tokens": 5, "ignore_eos": true, "stream_options": {"include_usage": false}});
    let chunks = server.stream(COMPLETIONS, &body);
    assert!(chunks.iter().all(|chunk| chunk["usage"]["prompt_tokens"] == 2), "{chunks:?}");
    let last = chunks.last().unwrap();
    assert!(list(&last["choices"]).is_empty() && last["usage"]["completion_tokens"] == 5, "{last}");
}
