//! Tests the logprobs of prompts.

use serde_json::{Value, json};

use crate::support::*;

const HEAD_ROWS: &str = "verirow_prompt_head_rows_total";

fn long_prompt() -> Vec<u32> {
    byte_ids(&"abcbbacab, caé".repeat(8))
}

fn scoring(prompt: impl Into<Value>) -> Value {
    json!({"prompt": prompt.into(), "echo": true, "logprobs": 3, "max_tokens": 0})
}

#[test]
fn each_prompt_token_is_scored_by_the_row_before_it() {
    let model = TinyModel::random();
    let prompt = long_prompt();
    let folder = model.save();
    let server = Server::start(folder.path(), "--max-batch-tokens 50");
    let reply =
        server.post(COMPLETIONS, &merged(&scoring(prompt.clone()), json!({"prompt_logprobs": 30, "temperature": 0.3})));
    let choice = &reply["choices"][0];
    assert_eq!(
        (&choice["text"], &reply["usage"]["completion_tokens"]),
        (&json!("abcbbacab, caé".repeat(8)), &json!(0))
    );
    assert!(
        [&choice["logprobs"]["token_logprobs"], &choice["logprobs"]["top_logprobs"], &choice["prompt_logprobs"]]
            .iter()
            .all(|entries| entries[0].is_null() && list(entries).len() == prompt.len())
    );

    let rows: Vec<_> = model.logits(&prompt).iter().map(|row| log_softmax(&row[..VOCABULARY])).collect();
    for (position, &token) in prompt.iter().enumerate().skip(1) {
        let row = &rows[position - 1];
        let served = choice["logprobs"]["token_logprobs"][position].as_f64().unwrap();
        assert!((served - row[token as usize]).abs() < 1e-4);
        assert!((served - rows[position][token as usize]).abs() > 1e-4, "a shift by one would show");
        let map = choice["prompt_logprobs"][position].as_object().unwrap();
        let (first, entry) = map.iter().next().unwrap();
        assert_eq!((first, &entry["logprob"]), (&token.to_string(), &json!(served)));
        let rank = |id: usize| row.iter().filter(|&&other| other >= row[id]).count();
        assert_eq!(map.len(), 30 + usize::from(rank(token as usize) > 30));
        for (id, entry) in map {
            let id = id.parse::<usize>().unwrap();
            let served = entry["logprob"].as_f64().unwrap();
            assert!((served - row[id]).abs() < 1e-4 && entry["rank"].as_u64().unwrap().abs_diff(rank(id) as u64) <= 1);
        }
        assert!((3..=4).contains(&choice["logprobs"]["top_logprobs"][position].as_object().unwrap().len()));
    }
}

#[test]
fn scoring_a_speculated_sampled_reply_returns_its_logprobs_bit_for_bit() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--draft-tokens 4");
    let prompt = long_prompt();
    let request =
        json!({"prompt": prompt, "max_tokens": 90, "logprobs": 3, "temperature": 0.8, "top_p": 0.9, "seed": 2});
    let reply = server.post(COMPLETIONS, &request);
    assert!(drafts(&reply).0 > 0 && drafts(&reply).1 > 0);
    let generated = &reply["choices"][0]["logprobs"];
    let whole = [prompt.clone(), ids(&generated["token_ids"])].concat();

    // The text is scored with a cold cache, then from the states that generating left, then from the cached scores.
    for (salt, cached, head_rows) in [("cold", 0, 209), ("", 208, 209), ("", 208, 1)] {
        let before = server.metric(HEAD_ROWS, &[]);
        let scored = server.post(COMPLETIONS, &merged(&scoring(whole.clone()), json!({"cache_salt": salt})));
        for name in ["token_logprobs", "top_logprobs"] {
            assert_eq!(&list(&scored["choices"][0]["logprobs"][name])[prompt.len()..], list(&generated[name]));
        }
        assert_eq!(scored["usage"]["prompt_tokens_details"]["cached_tokens"], cached);
        assert_eq!(server.metric(HEAD_ROWS, &[]) - before, f64::from(head_rows));
    }
}

#[test]
fn endings_and_choices_share_their_prefix_and_get_what_they_get_alone() {
    let folder = TinyModel::random().save();
    let prefix = &long_prompt()[..96];
    // The prefix ends with a page, whose last row is followed by another token in each prompt.
    let prompts = ["a", "bca", "cc", "x"].map(|ending| [prefix, &byte_ids(ending)].concat());
    let request = merged(&scoring(prompts.to_vec()), json!({"n": 2, "max_tokens": 1, "seed": 1}));
    let shared = Server::start(folder.path(), "");
    let reply = shared.post(COMPLETIONS, &request);
    assert_eq!(shared.metric("vllm:iteration_tokens_total_sum", &[]), 96.0 + 2.0 * 7.0);
    assert!(shared.metric(HEAD_ROWS, &[]) <= 95.0 + 2.0 * 7.0);
    assert_eq!(bits(&reply), bits(&Server::start(folder.path(), "--no-prefix-cache").post(COMPLETIONS, &request)));
}

#[test]
fn preempted_and_cancelled_neighbours_shift_nothing() {
    let folder = TinyModel::random().save();
    let prompts: Vec<Vec<u32>> = (0..8).map(|index| long_prompt()[index..40 + 5 * index].to_vec()).collect();
    let request = merged(&scoring(prompts), json!({"max_tokens": 60, "seed": 4, "ignore_eos": true}));
    let wanted = bits(&Server::start(folder.path(), "--no-prefix-cache --speculation off").post(COMPLETIONS, &request));
    let server = Server::start(folder.path(), "--kv-cache-tokens 176 --max-batch-tokens 9");
    let leaver = merged(&scoring(long_prompt()), json!({"max_tokens": 50, "n": 200, "ignore_eos": true}));
    for round in 1..=4 {
        let client = server.send_without_reading(COMPLETIONS, &leaver);
        server.wait_until("vllm:num_requests_waiting", &[], |waiting| waiting > 0.0);
        let reply = std::thread::scope(|scope| {
            let reply = scope.spawn(|| server.post(COMPLETIONS, &request));
            drop(client);
            reply.join().unwrap()
        });
        assert_eq!(bits(&reply), wanted, "round {round}");
    }
    assert!(server.metric("vllm:num_preemptions_total", &[]) > 0.0);
    assert!(server.metric("vllm:request_success_total", &["abort"]) > 0.0);
}

#[test]
fn an_echo_streams_with_the_same_offsets_and_keeps_the_ending_token() {
    let folder = TinyModel::scripted(&[0xc3, 0xa9, 120, 121]).save();
    // Without speculation each step gives one token, so the stream has several chunks.
    let server = Server::start(folder.path(), "--speculation off");
    // The prompt ends inside a character that the reply completes.
    let request =
        json!({"prompt": [0xc3, 0xa9, END_ID, 0xc3], "echo": true, "logprobs": 1, "temperature": 0, "stop": "xz"});
    let choice = &server.post(COMPLETIONS, &request)["choices"][0];
    assert_eq!(choice["text"], "é<|end|>éxy");
    assert_eq!(choice["logprobs"]["tokens"], json!(["", "é", "<|end|>", "", "é", "x", "y", "<|end|>"]));
    assert_eq!(choice["logprobs"]["text_offset"], json!([0, 0, 1, 8, 8, 9, 10, 11]));
    let chunks = server.stream(COMPLETIONS, &request);
    assert!(chunks.len() > 2);
    assert_chunks_join(&chunks, choice);

    let ending = server.post(COMPLETIONS, &merged(&request, json!({"prompt": "xy", "max_tokens": 1})));
    assert_eq!(ending["choices"][0]["logprobs"]["token_ids"], json!([120, 121, END_ID]));
    let lone = server.post(COMPLETIONS, &merged(&request, json!({"prompt": "x", "max_tokens": 0})));
    assert_eq!(lone["choices"][0]["logprobs"]["token_logprobs"], json!([null]));
}

#[test]
fn the_three_routes_agree_and_name_tokens_as_asked() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let messages = json!([{"role": "user", "content": "abcab"}]);
    let prompt = server.post("/tokenize", &json!({"messages": messages}))["tokens"].clone();
    assert_eq!(
        server.post("/detokenize", &json!({"tokens": prompt}))["prompt"],
        "<|start|>user\nabcab<|end|><|start|>assistant\n"
    );
    assert_eq!(serde_json::from_str::<Value>(&server.get("/tokenizer_info").1).unwrap()["eos_token"], "<|end|>");

    let options = json!({"max_tokens": 3, "seed": 1, "prompt_logprobs": 2, "logprob_token_ids": [7, 98], "return_token_ids": true});
    let chat = merged(&options, json!({"messages": messages, "logprobs": true, "return_tokens_as_token_ids": true}));
    let completion = merged(&options, json!({"prompt": prompt, "logprobs": 5, "return_tokens_as_token_ids": true}));
    let generate = json!({"token_ids": prompt, "sampling_params": options, "return_token_ids": true, "return_tokens_as_token_ids": true});
    let streamed = server.stream(CHAT, &chat);
    let chat = server.post(CHAT, &chat);
    let generate = server.post(GENERATE, &generate);
    let completion = &server.post(COMPLETIONS, &completion)["choices"][0];
    assert_eq!(list(&completion["prompt_logprobs"]).len(), list(&prompt).len());
    for reply in [&chat, &generate, &streamed[1]] {
        assert_eq!((&reply["prompt_logprobs"], &reply["prompt_token_ids"]), (&completion["prompt_logprobs"], &prompt));
    }
    assert!([&chat, &generate].iter().all(|reply| reply["choices"][0]["token_ids"] == completion["token_ids"]));
    let entry = &chat["choices"][0]["logprobs"]["content"][0];
    assert_eq!(entry["token"], format!("token_id:{}", completion["token_ids"][0]));
    assert!(list(&entry["top_logprobs"]).iter().map(|named| &named["token"]).eq(&["token_id:7", "token_id:98"]));
    assert_eq!(entry["top_logprobs"][0]["logprob"], completion["logprobs"]["top_logprobs"][0]["token_id:7"]);
}

#[test]
fn an_impossible_token_is_minus_9999() {
    let folder = TinyModel::random().save();
    let request =
        json!({"prompt": "abc", "logprobs": 1, "top_k": 1, "logprob_token_ids": [48], "logprobs_mode": "processed"});
    let logprobs = &Server::start(folder.path(), "").post(COMPLETIONS, &request)["choices"][0]["logprobs"];
    assert_eq!((&logprobs["token_logprobs"][0], &logprobs["top_logprobs"][0]["0"]), (&json!(0.0), &json!(-9999.0)));
}

#[test]
fn one_batch_of_every_option_gives_each_request_what_it_gets_alone() {
    let folder = TinyModel::random().save();
    let prompt = long_prompt();
    let messages = json!([{"role": "user", "content": "abcabcbbacabcabcab"}]);
    let base = json!({"max_tokens": 150, "seed": 6, "ignore_eos": true, "temperature": 0.9});
    let generate = |params| (GENERATE, json!({"token_ids": prompt, "sampling_params": merged(&base, params)}));
    let requests = [
        (COMPLETIONS, scoring(prompt.clone())),
        (
            COMPLETIONS,
            merged(&scoring(prompt[..70].to_vec()), merged(&base, json!({"logprob_token_ids": [5, 97], "n": 2}))),
        ),
        (COMPLETIONS, merged(&base, json!({"prompt": ["abc", "cab"], "prompt_logprobs": 40, "cache_salt": "s"}))),
        (
            CHAT,
            merged(&base, json!({"messages": messages, "logprobs": true, "logprobs_mode": "processed", "top_k": 2})),
        ),
        (CHAT, merged(&base, json!({"messages": messages, "prompt_logprobs": 1, "continue_final_message": true}))),
        generate(json!({"logprobs": 130, "extra_args": {"prl_compact_logprobs": true}})),
        generate(json!({"top_p": 0.95, "prompt_logprobs": 0, "extra_args": {"prl_replay": true}})),
        generate(json!({"logprobs": true, "temperature": 0, "presence_penalty": 1, "n": 2})),
    ];
    let answer = |server: &Server, (route, body): &(&str, Value)| {
        let reply = server.post(route, body);
        bits(&reply) + &reply["prompt_logprobs"].to_string()
    };
    let alone = Server::start(folder.path(), "--no-prefix-cache --speculation off --threads 1");
    let wanted: Vec<_> = requests.iter().map(|request| answer(&alone, request)).collect();
    let broadcasts = Broadcasts::new();
    let flags = format!("--draft-tokens 3 --max-batch-tokens 40 --threads 2 {}", broadcasts.flag());
    let server = Server::start(folder.path(), &flags);
    // Three of the requests have two sequences.
    server.admit_together(requests.len() + 3, || {
        std::thread::scope(|scope| {
            let replies = requests.each_ref().map(|request| scope.spawn(|| answer(&server, request)));
            assert!(replies.into_iter().map(|reply| reply.join().unwrap()).eq(wanted));
        });
    });
    let sequences = ["sum", "count"].map(|part| server.metric(&format!("verirow_step_sequences_{part}"), &[]));
    assert!(sequences[0] > 2.0 * sequences[1], "they shared steps: {sequences:?}");
}
