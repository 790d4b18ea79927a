//! A request without a seed that repeats a prompt wants separate draws.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::audit::{audit, record};
use crate::support::*;

/// Returns each route that takes several prompts, with the field for them, a prompt and another.
fn routes() -> [(&'static str, &'static str, Value, Value); 2] {
    let chat = |text| json!([{"role": "user", "content": text}]);
    [(COMPLETIONS, "prompt", json!("abc"), json!("cab")), (CHAT_BATCH, "messages", chat("abc"), chat("cab"))]
}

fn options() -> Value {
    json!({"temperature": 2, "max_tokens": 40, "ignore_eos": true, "n": 2, "return_token_ids": true})
}

#[test]
fn each_repeat_is_a_draw_of_its_own_that_its_seed_replays() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    for (path, field, prompt, other) in routes() {
        let prompts = [&prompt, &other, &prompt, &prompt];
        let reply = server.post(path, &merged(&options(), json!({field: prompts})));
        let choices = list(&reply["choices"]);
        assert_eq!(HashSet::<_>::from_iter(choices.iter().map(|choice| &choice["token_ids"])).len(), 8);
        assert!(choices[..4].iter().all(|choice| choice["seed"] == reply["seed"]));
        for (prompt, pair) in prompts.into_iter().zip(choices.chunks(2)) {
            let alone = server.post(path, &merged(&options(), json!({field: [prompt], "seed": pair[1]["seed"]})));
            assert!(list(&alone["choices"]).iter().zip(pair).all(|(a, b)| a["token_ids"] == b["token_ids"]));
        }

        let seeded = server.post(path, &merged(&options(), json!({field: [&prompt, &prompt], "seed": 5})));
        assert_eq!(seeded["choices"][0]["token_ids"], seeded["choices"][2]["token_ids"]);
        assert_eq!(seeded["choices"][2]["seed"], 5);
    }
    let rollout = server.post(GENERATE, &json!({"token_ids": [97], "sampling_params": {"max_tokens": 1}}));
    assert!(rollout["seed"].is_u64() && rollout["choices"][0]["seed"] == rollout["seed"]);
}

#[test]
fn an_audit_follows_each_choices_seed() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let mut records = Vec::new();
    for ((path, field, prompt, _), stream) in routes().into_iter().zip([false, true]) {
        records.push(record(&server, path, merged(&options(), json!({field: [&prompt, &prompt], "stream": stream}))));
    }
    // A record from a release whose choices had no seed of their own has one draw for both.
    let mut old = record(&server, COMPLETIONS, merged(&options(), json!({"prompt": ["abc", "abc"], "seed": 5})));
    old["request"]["seed"] = Value::Null;
    old["reply"]["choices"].as_array_mut().unwrap().iter_mut().for_each(|choice| choice["seed"] = Value::Null);
    records.push(old);
    let (status, printed) = audit(folder.path(), "", &records);
    assert!(status == 0 && printed.starts_with("Replies that hold: 3 ("), "{printed}");

    let edited = (0..4).map(|choice| {
        let mut record = records[0].clone();
        record["reply"]["choices"][choice]["seed"] = 1.into();
        record
    });
    let (_, printed) = audit(folder.path(), "", &Vec::from_iter(edited));
    assert!(printed.contains("Failed: 4."), "{printed}");
}
