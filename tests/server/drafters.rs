//! Every draft model gives the same bits as no speculation, and a bad one costs only speed.

use serde_json::{Value, json};

use crate::same_bits::{check_setups, opening_request, requests};
use crate::support::*;

const DRAFTER_ROWS: &str = "verirow_drafter_rows_total";

/// Returns the random model with slightly changed weights, and a head of another width.
fn relative() -> TinyModel {
    let mut model = TinyModel::random();
    for (name, rows) in &mut model.tensors {
        if name.contains("mlp.down_proj") {
            rows.iter_mut().flatten().for_each(|weight| *weight *= 0.875);
        } else if rows.len() == STRIDE {
            rows.truncate(VOCABULARY + 3);
        }
    }
    model.config["vocab_size"] = (VOCABULARY + 3).into();
    model
}

fn drafted(server: &Server, drafter: &str) -> [f64; 2] {
    let label = format!("drafter=\"{drafter}\"");
    ["accepted", "rejected"].map(|outcome| server.metric("verirow_draft_tokens_total", &[&label, outcome]))
}

#[test]
fn every_drafter_gives_the_bits_of_none_in_a_crowd_and_under_preemption() {
    let folder = relative().save();
    for (source, drafter) in [(folder.path().to_str().unwrap(), "model"), ("self", "self")] {
        let setups = [
            ("--draft-tokens 20", "vllm:prefix_cache_hits_total"),
            ("--draft-tokens 3 --kv-cache-tokens 208 --max-batch-tokens 33", "vllm:num_preemptions_total"),
            ("", DRAFTER_ROWS),
        ];
        let setups = setups.map(|(flags, evidence)| (format!("--draft-model {source} {flags}"), evidence));
        check_setups("", &setups, |server, flags| {
            assert_eq!(server.metric("verirow_drafter_failures_total", &[]), 0.0);
            assert!(!flags.contains("--draft-tokens") || drafted(server, drafter).iter().all(|&count| count > 0.0));
        });
    }
}

#[test]
fn a_server_with_the_default_flags_keeps_drafts() {
    let folder = TinyModel::random().save();
    let request = merged(&opening_request(), json!({"allowed_token_ids": byte_ids("abc")}));
    let wanted = Server::start(folder.path(), "--speculation off").post(COMPLETIONS, &request);
    let prediction = json!({"prediction": {"type": "content", "content": wanted["choices"][0]["text"]}});
    let server = Server::start(folder.path(), "");
    assert_eq!(bits(&server.post(COMPLETIONS, &merged(&request, prediction))), bits(&wanted));
    assert!(drafted(&server, "prediction")[0] > 0.0);
}

/// Any slip in the noise, the sampling options, the cache or its reuse would make an exact copy guess wrong.
#[test]
fn an_exact_copy_is_never_refused() {
    let folder = TinyModel::random().save();
    for (source, drafter) in [(folder.path().to_str().unwrap(), "model"), ("self", "self")] {
        let flags = "--draft-quantization none --draft-tokens 7 --kv-cache-dtype f16 --kv-cache-tokens 400";
        let server = Server::start(folder.path(), &format!("--draft-model {source} {flags}"));
        // Drafts past the end of a reply count as refused.
        let endless: Vec<_> = requests().into_iter().filter(|request| request["stop"].is_null()).collect();
        (0..2).for_each(|_| drop(server.post_together(COMPLETIONS, &endless)));
        let [accepted, rejected] = drafted(&server, drafter);
        assert!(accepted > 300.0 && rejected == 0.0, "{drafter}: {accepted} and {rejected}");
    }
}

#[test]
fn drafters_take_turns_within_one_reply() {
    let target = TinyModel::random().save();
    let draft = TinyModel::scripted(&byte_ids("aba")).save();
    let request = json!({"prompt": "abcab", "max_tokens": 300, "logprobs": 2, "seed": 1, "ignore_eos": true});
    let server = Server::start(target.path(), &format!("--draft-tokens 2 --draft-model {}", draft.path().display()));
    let plain = Server::start(target.path(), "--speculation off");
    assert_eq!(bits(&server.post(COMPLETIONS, &request)), bits(&plain.post(COMPLETIONS, &request)));
    assert!(drafted(&server, "model")[0] > 0.0 && drafted(&server, "lookup")[0] > 0.0);
    let gained = ["tokens", "rows"].map(|name| server.metric(&format!("verirow_verify_{name}_total"), &[]));
    let undrafted = server.metric("verirow_draft_choices_total", &["none"]);
    assert!(gained[0] + undrafted == 300.0 && gained[0] < gained[1], "{gained:?} and {undrafted}");
}

#[test]
fn a_draft_model_reuses_a_prefix_within_its_scope_and_self_runs_no_prompt() {
    let folder = TinyModel::random().save();
    let request = json!({"prompt": "abcbbacab".repeat(3), "max_tokens": 4, "temperature": 0});
    let rows = |server: &Server, salt: &str| {
        let before = server.metric(DRAFTER_ROWS, &[]);
        server.post(COMPLETIONS, &merged(&request, json!({"cache_salt": salt})));
        server.metric(DRAFTER_ROWS, &[]) - before
    };
    let start = |source: &str| Server::start(folder.path(), &format!("--draft-tokens 1 --draft-model {source}"));
    let model = start(folder.path().to_str().unwrap());
    let copy = start("self");
    let [cold, warm, other] = ["a", "a", "b"].map(|salt| rows(&model, salt));
    assert!(cold >= 27.0 && warm <= cold - 16.0 && other >= 27.0, "{cold} {warm} {other}");
    assert!((1.0..4.0).contains(&rows(&copy, "a")));
}

#[test]
fn a_draft_model_of_nans_or_with_a_short_context_costs_only_speed() {
    let mut broken = TinyModel::random();
    let mut short = relative();
    broken.tensors.get_mut("model.norm.weight").unwrap()[0][1] = f32::NAN;
    short.config["max_position_embeddings"] = 50.into();
    for model in [broken, short] {
        let folder = model.save();
        let flags = format!("--draft-tokens 3 --draft-model {}", folder.path().display());
        check_setups("", &[(flags, DRAFTER_ROWS)], |_, _| ());
    }
}

#[test]
fn a_draft_model_with_another_tokenizer_is_refused() {
    let target = TinyModel::random().save();
    let draft = TinyModel::random().save();
    let mut tokenizer = tokenizer_json();
    let vocabulary = &mut tokenizer["model"]["vocab"];
    (vocabulary["a"], vocabulary["b"]) = (Value::from(98), Value::from(97));
    std::fs::write(draft.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let message = refusal(command(target.path(), &format!("--draft-model {}", draft.path().display())));
    assert!(message.contains("has another tokenizer"), "{message}");
}
