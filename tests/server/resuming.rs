//! `resume_token_ids`: a reply that is broken at any position goes on as it would have, here or on another server.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::audit::{audit, record};
use crate::cuda::CUDA;
use crate::support::*;
use crate::tools::saying;

fn resumed(request: &Value, tokens: impl Into<Value>) -> Value {
    let mut request = request.clone();
    let options = if request["sampling_params"].is_object() { &mut request["sampling_params"] } else { &mut request };
    options["resume_token_ids"] = tokens.into();
    request
}

fn calls(choice: &Value) -> &[Value] {
    choice["message"]["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

/// A piece's bytes may begin within a character, so only its `token` strings must join to its text.
fn assert_tokens_join(message: &Value, logprobs: &Value) {
    for channel in ["content", "reasoning_content"] {
        assert_eq!(message[channel].as_str().unwrap_or_default(), texts(&logprobs[channel]).concat());
    }
}

/// Resumes a chat at every position of `whole`, its unbroken reply. Returns each piece's record.
fn check_every_break(server: &Server, request: &Value, whole: &Value) -> Vec<Value> {
    let unbroken = &whole["choices"][0];
    let tokens = Vec::from_iter(entries(unbroken).iter().map(|entry| entry["token_id"].clone()));
    let mut records = Vec::new();
    for count in 0..=tokens.len() {
        let request = resumed(request, &tokens[..count]);
        let case = format!("{request}");
        let piece = record(server, CHAT, request.clone());
        let choice = &piece["reply"]["choices"][0];
        assert_eq!(entries(choice), entries(unbroken)[count..], "{case}");
        assert_tokens_join(&choice["message"], &choice["logprobs"]);
        assert!(calls(unbroken).ends_with(calls(choice)), "{case}: {choice}");
        for name in ["finish_reason", "stop_reason"] {
            assert_eq!(choice[name], unbroken[name], "{case}");
        }
        let usage = &piece["reply"]["usage"];
        assert_eq!(usage["completion_tokens"], tokens.len() - count, "{case}");
        assert_eq!(usage["total_tokens"], whole["usage"]["total_tokens"], "{case}");

        let chunks = server.stream(CHAT, &request);
        let parts = Vec::from_iter(chunks[1..].iter().map(|chunk| &chunk["choices"][0]));
        for part in &parts {
            assert_tokens_join(&part["delta"], &part["logprobs"]);
        }
        assert_eq!(Vec::from_iter(parts.iter().flat_map(|part| entries(part))), entries(choice), "{case}");
        let indexed = calls(choice).iter().enumerate().map(|(index, call)| merged(call, json!({"index": index})));
        assert_eq!(streamed_calls(&chunks), Vec::from_iter(indexed), "{case}");
        records.push(piece);
    }
    records
}

fn assert_all_hold(model: &std::path::Path, flags: &str, records: &[Value]) {
    let (status, printed) = audit(model, flags, records);
    assert!(status == 0 && printed.starts_with(&format!("Replies that hold: {} (", records.len())), "{printed}");
}

/// Returns a chat with some of the options whose state a break could lose.
fn random_chat(random: &mut ChaCha8Rng) -> Value {
    let letters = [97, 98, 99, 0xe2, 0x82, 0xac, token_id(b"\xe2\x82"), token_id(b"\xack"), END_ID];
    let options = [
        json!({"frequency_penalty": 0.7, "presence_penalty": 0.9}),
        json!({"repetition_penalty": 1.6}),
        json!({"min_tokens": 7, "logit_bias": {END_ID.to_string(): 9}}),
        json!({"stop": ["abc", "cca", "€k"], "include_stop_str_in_output": random.random_bool(0.3)}),
        json!({"bad_words": ["ab", "ccb"]}),
        json!({"top_k": 3, "logprobs_mode": "processed"}),
    ];
    let constraints = [
        json!({"structured_outputs": {"regex": "(a(bb|c€)|b€?k|cca){3,6}"}}),
        json!({"structured_outputs": {"json": {"type": "array", "items": {"enum": ["€", "ab", 1]}, "minItems": 2, "uniqueItems": true}}, "bad_words": null}),
        json!({"allowed_token_ids": letters, "logit_bias": {"226": 6, "130": 6, "172": 6, "257": 6, "258": 6}}),
    ];
    let mut request = json!({
        "messages": [{"role": "user", "content": "abcab"}], "max_tokens": 16, "temperature": 2,
        "seed": random.random::<u32>(), "logprobs": true, "top_logprobs": 2,
    });
    for option in options.into_iter().filter(|_| random.random_bool(0.5)) {
        request = merged(&request, option);
    }
    merged(&request, constraints[random.random_range(0..constraints.len())].clone())
}

fn check_random_chats(device: &str, cases: usize) {
    let folder = TinyModel::random().save();
    let first = Server::start(folder.path(), &format!("{device} --speculation off"));
    let second =
        Server::start(folder.path(), &format!("{device} --draft-tokens 3 --max-batch-tokens 9 --plan-ahead on"));
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    let mut records = Vec::new();
    let mut moved = 0;
    for _ in 0..cases {
        let request = random_chat(random);
        let whole = first.post(CHAT, &merged(&request, json!({"return_token_ids": true})));
        records.extend(check_every_break(&second, &request, &whole));

        // A plain continuation, with the earlier tokens in its prompt, forgets that they were generated.
        let tokens = ids(&whole["choices"][0]["token_ids"]);
        let (earlier, rest) = tokens.split_at(tokens.len() / 2);
        let prompt = [&ids(&whole["prompt_token_ids"])[..], earlier].concat();
        let plain = json!({"messages": null, "top_logprobs": null, "prompt": prompt, "return_token_ids": true});
        let continued = first.post(COMPLETIONS, &merged(&request, plain));
        moved += usize::from(!ids(&continued["choices"][0]["token_ids"]).starts_with(rest));
    }
    assert!(3 * moved >= cases, "only {moved} of {cases} replies depend on the state at the break");
    assert_all_hold(folder.path(), device, &records);
}

#[test]
fn a_sampled_reply_goes_on_from_every_position_with_the_same_bits() {
    check_random_chats("", 24);
}

#[test]
fn on_cuda_it_does_too() {
    check_random_chats(CUDA, 2);
}

#[test]
fn reasoning_a_character_and_a_stop_string_may_straddle_the_break() {
    let [open, close] = THINKING_IDS;
    let folder = TinyModel::scripted(&[10, open, 104, 0xc3, 0xa9, 46, close, 9, 111, 0xe2, 0x82, 0xac, 107, 33]).save();
    let server = Server::start(folder.path(), "");
    let base = json!({"messages": [{"role": "user", "content": "a"}], "temperature": 0, "logprobs": true});
    let cases = [
        (json!({}), "hé.", "o€k!"),
        (json!({"stop": "€k"}), "hé.", "o"),
        (json!({"stop": "o€x"}), "hé.", "o€k!"),
        (json!({"thinking_token_budget": 3}), "hé", "o€k!"),
    ];
    for (options, reasoning, content) in cases {
        let request = merged(&base, options);
        let whole = server.post(CHAT, &request);
        let message = &whole["choices"][0]["message"];
        assert_eq!([&message["reasoning_content"], &message["content"]], [reasoning, content]);
        check_every_break(&server, &request, &whole);
    }
}

fn tool() -> Value {
    json!({"type": "function", "name": "f", "parameters": {"type": "object"}})
}

fn chat_with_tool() -> Value {
    let tools = [json!({"type": "function", "function": tool()})];
    json!({"messages": [{"role": "user", "content": "a"}], "tools": tools, "temperature": 0, "seed": 1, "logprobs": true})
}

/// The first call ends in the fifth token, and the second in the seventh. The first is long enough to be streamed.
fn calling_model() -> tempfile::TempDir {
    let long = "x".repeat(600);
    saying(&[
        b"Voil\xc3",
        b"\xa0. <tool",
        format!("_call>{{\"name\": \"f\", \"arguments\": {{\"a\": \"{long}").as_bytes(),
        b"y\"}}</tool_call",
        b">\n<tool_call>{\"name\"",
        b": \"f\"}</tool_call",
        b">\xc3",
        b"\xa7a",
    ])
}

#[test]
fn a_call_is_whole_in_the_piece_where_it_ends() {
    let folder = calling_model();
    let server = Server::start(folder.path(), "--speculation off");
    let whole = server.post(CHAT, &chat_with_tool());
    let records = check_every_break(&server, &chat_with_tool(), &whole);
    let counts = Vec::from_iter(records.iter().map(|piece| calls(&piece["reply"]["choices"][0]).len()));
    assert_eq!(counts, [2, 2, 2, 2, 2, 1, 1, 0, 0, 0]);
    assert_all_hold(folder.path(), "", &records);
}

#[test]
fn a_stored_response_that_was_resumed_keeps_its_whole_turn() {
    let folder = calling_model();
    let template = "{# <tool_call> #}{{ tools | map(attribute='function.name') | join }}{% for message in messages %}\
        {{ message.content }}{{ message.tool_calls | default([]) | tojson }}{% endfor %}{{ '\\n' }}";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let server = Server::start(folder.path(), "");
    let request = json!({"input": "a", "tools": [tool()], "temperature": 0, "seed": 1, "return_token_ids": true});
    let next_prompt = |response: &Value| {
        let next = json!({"previous_response_id": response["id"], "max_output_tokens": 1});
        server.post(RESPONSES, &merged(&request, next))["prompt_token_ids"].take()
    };
    let whole = server.post(RESPONSES, &request);
    let wanted = next_prompt(&whole);
    assert!(list(&wanted).len() > 600);
    let tokens = ids(&whole["token_ids"]);
    for count in 1..=tokens.len() {
        assert_eq!(next_prompt(&server.post(RESPONSES, &resumed(&request, &tokens[..count]))), wanted, "{count}");
    }
}

#[test]
fn every_route_resumes_and_passes_the_audit() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let options = json!({"max_tokens": 9, "seed": 4, "temperature": 2, "frequency_penalty": 1, "ignore_eos": true});
    let with = |fields: Value| merged(&merged(&options, json!({"return_token_ids": true})), fields);
    let messages = json!([{"role": "user", "content": "abcab"}]);
    let requests = [
        (COMPLETIONS, with(json!({"prompt": "abc", "logprobs": 1, "prompt_logprobs": 1}))),
        (GENERATE, json!({"token_ids": [97, 98], "sampling_params": merged(&options, json!({"logprobs": 1}))})),
        (RESPONSES, with(json!({"input": messages}))),
        (MESSAGES, with(json!({"messages": messages}))),
    ];
    let mut records = Vec::new();
    for (path, request) in requests {
        let choice = |reply: &Value| reply["choices"].get(0).unwrap_or(reply).clone();
        let whole = choice(&server.post(path, &request));
        let tokens = ids(&whole["token_ids"]);
        for count in 0..=tokens.len() {
            let request = resumed(&request, &tokens[..count]);
            records.push(record(&server, path, merged(&request, json!({"stream": true}))));
            records.push(record(&server, path, request));
            let piece = choice(&records.last().unwrap()["reply"]);
            assert_eq!(ids(&piece["token_ids"]), tokens[count..], "{path}");
            assert_eq!(piece["prompt_logprobs"], whole["prompt_logprobs"], "{path}");
            for (name, all) in whole["logprobs"].as_object().into_iter().flatten() {
                assert_eq!(list(&piece["logprobs"][name]), &list(all)[count..], "{path}: {name}");
            }
        }
    }
    assert_all_hold(folder.path(), "", &records);

    let mut forged = records[7].clone();
    let first = forged["request"]["resume_token_ids"][0].as_u64().unwrap();
    forged["request"]["resume_token_ids"][0] = (first ^ 1).into();
    assert_eq!(audit(folder.path(), "", &[forged]).0, 1);
}

#[test]
fn each_choice_of_a_group_resumes_after_its_own_tokens() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let params = json!({"max_tokens": 12, "seed": 1, "n": 3, "temperature": 2, "logprobs": 0, "ignore_eos": true});
    let request = json!({"token_ids": [97, 98], "sampling_params": params});
    let whole = server.post(GENERATE, &request);
    let counts = [5, 0, 12];
    let earlier =
        list(&whole["choices"]).iter().zip(counts).map(|(choice, count)| json!(list(&choice["token_ids"])[..count]));
    let rest = server.post(GENERATE, &resumed(&request, Value::from_iter(earlier)));
    for ((piece, unbroken), count) in list(&rest["choices"]).iter().zip(list(&whole["choices"])).zip(counts) {
        assert_eq!(ids(&piece["token_ids"]), ids(&unbroken["token_ids"])[count..]);
        assert_eq!(sampled_logprobs(piece), sampled_logprobs(unbroken)[count..]);
    }
    assert_eq!([&rest["usage"]["prompt_tokens"], &rest["usage"]["completion_tokens"]], [2 + 17, 36 - 17]);
}

#[test]
fn a_resumed_reply_dumps_its_own_rows_after_its_whole_context() {
    let folder = TinyModel::random().save();
    let dumps = tempfile::tempdir().unwrap();
    let server = Server::start(folder.path(), &format!("--dump-logits {}", dumps.path().display()));
    let request = json!({"prompt": [97, 98], "max_tokens": 6, "seed": 1, "ignore_eos": true, "return_token_ids": true});
    let whole = server.post(COMPLETIONS, &request);
    let tokens = ids(&whole["choices"][0]["token_ids"]);
    let rest = server.post(COMPLETIONS, &resumed(&request, &tokens[..2]));
    let [whole, rest] = [whole, rest].map(|reply| Dump::read(dumps.path(), &reply, 0));
    assert_eq!(rest.rows, whole.rows[2..]);
    assert_eq!(ids(&rest.description["prompt_token_ids"]), [97, 98, tokens[0], tokens[1]]);
    assert_eq!(ids(&rest.description["token_ids"]), tokens[2..]);
}

#[test]
fn tokens_that_the_request_cannot_have_generated_are_refused_by_name() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let base = json!({"prompt": "abc", "max_tokens": 4, "stream": true});
    let grammar = json!({"regex": "ab+c"});
    let cases = [
        (
            json!({"structured_outputs": grammar}),
            json!([97, 99]),
            "the token 99 at position 1, which the request's grammar",
        ),
        (json!({"structured_outputs": grammar}), json!([97, END_ID]), "at position 1, which the request's grammar"),
        (json!({"structured_outputs": grammar, "n": 2}), json!([[97], [98]]), "`resume_token_ids[1]` has the token 98"),
        (json!({"stop": "ab"}), json!([97, 98, 99]), "goes on after position 1, where the reply ends"),
        (json!({}), json!([END_ID, 97]), "goes on after position 0"),
        (json!({}), json!([97, 97, 97, 97, 97]), "has 5 tokens, and the reply may have at most 4"),
        (json!({}), json!([VOCABULARY]), "`resume_token_ids[0]`"),
        (json!({}), json!("ab"), "`resume_token_ids` must be"),
        (json!({"n": 2}), json!([97]), "a list of ids for each of the 2 choices; got 1"),
        (json!({"echo": true}), json!([97]), "`echo` can't be used beside `resume_token_ids`"),
    ];
    for (options, tokens, cause) in cases {
        let (status, reply) = server.try_post(COMPLETIONS, &resumed(&merged(&base, options), tokens));
        assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains(cause), "{cause}: {reply}");
    }
    let chat = json!({"messages": [{"role": "assistant", "content": "a"}], "echo": true, "resume_token_ids": [97]});
    assert_eq!(server.try_post(CHAT, &chat).1["error"]["param"], "echo");
}
