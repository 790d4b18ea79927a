//! Each model family against transformers, on the tiny checkpoints of `tests/fixtures/families`.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

pub fn fixture(name: &str) -> PathBuf {
    fixtures().join("families").join(name)
}

pub fn read_json(path: PathBuf) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Returns a copy of a checkpoint, with a change to its config.
pub fn changed_fixture(name: &str, change: Value) -> TempDir {
    changed_checkpoint(&fixture(name), change)
}

pub fn changed_checkpoint(original: &Path, change: Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    copy_files(original, folder.path());
    let config = merged(&read_json(original.join("config.json")), change);
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// Checks each checkpoint in `folder` against the folder's `expected.json`.
pub fn check_logprobs(folder: &Path) {
    let expected = read_json(folder.join("expected.json"));
    let request = json!({
        "prompt": expected["text"], "echo": true, "logprobs": 0, "max_tokens": expected["new_tokens"],
        "temperature": 0, "ignore_eos": true,
    });
    for (name, case) in expected["cases"].as_object().unwrap() {
        let distance = |logprobs: &Value| {
            let pairs = list(&logprobs["token_logprobs"])[1..].iter().zip(floats(&case["logprobs"]));
            pairs.map(|(served, wanted)| (served.as_f64().unwrap() - wanted).abs()).fold(0.0, f64::max)
        };
        let reply = Server::start(folder.join(name), "").post(COMPLETIONS, &request);
        let choice = &reply["choices"][0];
        assert_eq!(choice["logprobs"]["token_ids"], case["token_ids"], "{name}");
        assert!(distance(&choice["logprobs"]) < 1e-4, "{name}: {}", distance(&choice["logprobs"]));
        println!("{name}: {:.1e} nats", distance(&choice["logprobs"]));
        // In transformers, each of these slips in reading the weights moves the logprobs by this much.
        let slips = case["moved_by"].as_object().unwrap();
        assert!(slips.len() >= 3 && slips.values().all(|moved| moved.as_f64() > Some(0.1)), "{name}");
        // The echo hides what the tokenizer put before the text.
        assert!(choice["text"].as_str().unwrap().starts_with(expected["text"].as_str().unwrap()), "{name}");
        let chunked = Server::start(folder.join(name), "--max-batch-tokens 5 --cpu-kernels portable");
        assert!((0..2).all(|_| bits(&chunked.post(COMPLETIONS, &request)) == bits(&reply)), "{name}");

        for change in list(&case["changes"]) {
            let changed = changed_checkpoint(&folder.join(name), change.clone());
            let scoring = merged(&request, json!({"prompt": case["token_ids"], "max_tokens": 0}));
            let changed = Server::start(changed.path(), "--allow-unused-weights").post(COMPLETIONS, &scoring);
            assert!(distance(&changed["choices"][0]["logprobs"]) > 0.01, "{name} with {change}");
        }
    }
}

#[test]
fn logprobs_match_transformers_and_each_setting_matters() {
    check_logprobs(&fixture(""));
    let expected = read_json(fixture("expected.json"));
    assert!(expected["cases"]["qwen3"]["moved_by_padding"].as_f64() > Some(0.01));
}

#[test]
fn a_byte_fallback_tokenizer_keeps_its_rules() {
    let server = Server::start(fixture("mistral"), "");
    let vocabulary = &read_json(fixture("mistral/tokenizer.json"))["model"]["vocab"];
    let forced = |token: &str| json!({"allowed_token_ids": [vocabulary[token]], "max_tokens": 2});
    let chat = |options: Value| {
        let request = json!({"messages": [{"role": "user", "content": "a"}], "logprobs": true});
        server.post(CHAT, &merged(&request, options))["choices"][0].clone()
    };

    // A text's first space belongs to the tokenizer, but one that continues a prompt is real.
    let reply = chat(forced("▁the"));
    assert_eq!(reply["message"]["content"], "the the");
    assert_joins(&reply["message"], &reply["logprobs"]);
    assert_eq!(server.post("/detokenize", &json!({"tokens": vec![&vocabulary["▁the"]; 2]}))["prompt"], "the the");
    assert_eq!(
        chat(merged(&forced("▁the"), json!({"continue_final_message": true})))["message"]["content"],
        " the the"
    );
    assert_eq!(
        server.post(COMPLETIONS, &merged(&forced("▁the"), json!({"prompt": "a"})))["choices"][0]["text"],
        " the the"
    );

    for end in ["</s>", "<|eot|>"] {
        assert_eq!(list(&chat(forced(end))["logprobs"]["other"]).len(), 1);
    }

    // `a` and `<0x61>` have the same text, and both keep their entry.
    let twins = json!({"prompt": "a", "logprobs": 2, "logprob_token_ids": [vocabulary["<0x61>"], vocabulary["a"]]});
    let reply = server.post(COMPLETIONS, &merged(&forced("a"), twins));
    let top = reply["choices"][0]["logprobs"]["top_logprobs"][0].as_object().unwrap();
    assert!(top.keys().eq(&["a".to_owned(), format!("token_id:{}", vocabulary["<0x61>"])]));
    assert_eq!(top["a"], reply["choices"][0]["logprobs"]["token_logprobs"][0]);
}

#[test]
fn no_draft_reads_past_the_last_learned_position() {
    let request = json!({"prompt": "a cat sat, ".repeat(20), "max_tokens": 999, "temperature": 0, "ignore_eos": true, "logprobs": 0});
    let wanted = Server::start(fixture("gpt2"), "--speculation off").post(COMPLETIONS, &request);
    assert_eq!(wanted["usage"]["total_tokens"], 256);
    for drafter in ["", "--draft-model self", &format!("--draft-model {}", fixture("gpt2").display())] {
        let server = Server::start(fixture("gpt2"), &format!("--draft-tokens 7 --plan-ahead on {drafter}"));
        assert_eq!(bits(&server.post(COMPLETIONS, &request)), bits(&wanted), "{drafter}");
    }
    assert!(refusal(command(fixture("gpt2"), "--max-model-len 257")).contains("256"));
}

#[test]
fn settings_of_the_older_families_that_we_do_not_compute_are_refused_by_name() {
    let cases = [
        ("gpt2", "add_cross_attention", json!(true)),
        ("gpt2", "activation_function", json!("relu")),
        ("gpt2", "hidden_size", json!(64)),
        ("gpt2", "n_positions", json!(1)),
        ("gpt_neox", "hidden_act", json!("gelu_10")),
        ("gpt_neox", "num_key_value_heads", json!(2)),
        ("gpt_neox", "rope_theta", json!(500.0)),
    ];
    for (family, key, value) in cases {
        let folder = changed_fixture(family, json!({key: value}));
        assert!(refusal(command(folder.path(), "")).contains(&format!("`{key}`")), "{key}");
    }
}
