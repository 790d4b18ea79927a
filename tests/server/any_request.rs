//! Seeded random requests: valid ones are served, and one bad field among them is refused by name.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::support::*;

/// Returns each field, with values that docs/api.md allows and values that it doesn't.
fn fields() -> Vec<(&'static str, Value, Value)> {
    let flag = |name| (name, json!([true, false]), json!([0, "true"]));
    vec![
        ("temperature", json!([0, 1e-30, 0.7, 2]), json!([-1e-9, 2.001, 1e308])),
        ("top_p", json!([1e-300, 0.5, 1]), json!([0, 1.001, -1])),
        ("min_p", json!([0, 0.3, 1]), json!([-0.1, 2])),
        ("top_k", json!([-1, 0, 1, 7.0, i64::MAX]), json!([-2, 1.5, u64::MAX])),
        ("seed", json!([-1, 0, i64::MIN, u64::MAX]), json!([0.5, 1e30])),
        ("n", json!([1, 3]), json!([0, 4097, -1])),
        ("min_tokens", json!([0, 2]), json!([-1, 9])),
        ("repetition_penalty", json!([1e-300, 1.3, 100]), json!([0, 101])),
        ("frequency_penalty", json!([-2, 2]), json!([2.5, -3])),
        ("presence_penalty", json!([-2, 0.1]), json!([2.5])),
        (
            "logit_bias",
            json!([{}, {"0": -100, "264": 100}, {"5": null}]),
            json!([{"265": 1}, {"01": 1}, {"1": 101}, [1]]),
        ),
        ("allowed_token_ids", json!([[97], [226, 130, 255, 262]]), json!([[], [265], [-1], 5])),
        ("stop", json!(["", "a", ["ab", "€"], []]), json!([[null], 1, "a".repeat(4097)])),
        ("stop_token_ids", json!([[], [98, 98]]), json!([[299], ["1"], vec![1; 1025]])),
        ("prompt_logprobs", json!([0, 3, -1, 1024]), json!([1025, -2])),
        ("logprobs_mode", json!(["raw", "processed_logprobs"]), json!(["raw_logits", 1])),
        ("guided_regex", json!([""]), json!(["a+"])),
        flag("ignore_eos"),
        flag("skip_special_tokens"),
        flag("include_stop_str_in_output"),
    ]
}

fn any_json(random: &mut ChaCha8Rng, depth: usize) -> Value {
    let words = ["", "role", "content", "user", "type", "text", "<|end|>", "\0\u{feff}", "😀", "{{ 1 }}"];
    let count = random.random_range(0..4);
    match random.random_range(0..if depth == 0 { 3 } else { 5 }) {
        0 => list(&json!([null, true, 0, -1, 1e308, u64::MAX, 0.5])).choose(random).unwrap().clone(),
        1 => random.random_range(0..300).into(),
        2 => json!(words.choose(random)),
        3 => (0..count).map(|_| any_json(random, depth - 1)).collect(),
        _ => (0..count).map(|_| (*words.choose(random).unwrap(), any_json(random, depth - 1))).collect(),
    }
}

fn request(random: &mut ChaCha8Rng, route: &str) -> Value {
    let mut options = json!({"max_tokens": 4, "logprobs": true, "unheard_of": any_json(random, 3)});
    for (name, valid, _) in fields() {
        match random.random_range(0..4) {
            0 => options[name] = list(&valid).choose(random).unwrap().clone(),
            1 => options[name] = Value::Null,
            _ => {}
        }
    }
    match route {
        CHAT => merged(&options, json!({"messages": [{"role": "user", "content": "abcab"}]})),
        COMPLETIONS => merged(&options, json!({"prompt": "abcab"})),
        _ => json!({"token_ids": [97, 98], "sampling_params": options}),
    }
}

fn options(body: &mut Value) -> &mut Value {
    if body.get("sampling_params").is_some() { &mut body["sampling_params"] } else { body }
}

#[test]
fn valid_requests_are_served_and_a_bad_field_is_named() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let random = &mut ChaCha8Rng::seed_from_u64(1);
    let fields = fields();
    for route in [CHAT, COMPLETIONS, GENERATE].repeat(250) {
        let mut body = request(random, route);
        let choices = options(&mut body)["n"].as_u64().unwrap_or(1) as usize;
        assert_eq!(list(&server.post(route, &body)["choices"]).len(), choices);

        let (name, _, invalid) = fields.choose(random).unwrap();
        options(&mut body)[name] = list(invalid).choose(random).unwrap().clone();
        let (status, reply) = server.try_post(route, &body);
        assert!(status == 400 && reply["error"]["param"].as_str().unwrap().contains(name), "{body}: {reply}");
    }
}

#[test]
fn no_value_in_any_field_gives_a_server_error() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--max-model-len 64");
    let random = &mut ChaCha8Rng::seed_from_u64(2);
    let own = "messages prompt token_ids tokens max_tokens logprobs top_logprobs echo logprob_token_ids extra_args priority \
        chat_template_kwargs continue_final_message stream_options cache_salt tool_choice response_format best_of \
        tools structured_outputs";
    let names: Vec<_> = own.split_whitespace().chain(fields().into_iter().map(|(name, ..)| name)).collect();
    let mut served = 0;
    for route in [CHAT, COMPLETIONS, GENERATE].repeat(500) {
        let mut body = request(random, route);
        let target = if random.random() { options(&mut body) } else { &mut body };
        target[names.choose(random).unwrap()] = any_json(random, 3);
        for route in [route, "/tokenize", "/detokenize"] {
            let (status, reply) = server.try_post(route, &body);
            assert!(status == 200 || (status == 400 && reply["error"]["param"].is_string()), "{body}: {reply}");
            served += usize::from(status == 200);
        }
    }
    assert!((500..4000).contains(&served), "{served}");
}
