//! The rules of a checkpoint's `generation_config.json` hold, or the checkpoint is refused.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

fn with_rules(rules: Value) -> TempDir {
    let folder = TinyModel::random().save();
    std::fs::write(folder.path().join("generation_config.json"), rules.to_string()).unwrap();
    folder
}

#[test]
fn suppressed_tokens_are_never_chosen_and_no_raw_logprob_moves() {
    let suppressed = [97, 98];
    let plain = Server::start(with_rules(json!({})).path(), "");
    let server = Server::start(with_rules(json!({"suppress_tokens": [97, 98, 100_000]})).path(), "--draft-tokens 3");
    let prompt = byte_ids("abcab");
    assert_eq!(server.scores(None, &prompt), plain.scores(None, &prompt));

    let body = json!({"token_ids": prompt, "sampling_params": {"seed": 1, "max_tokens": 30, "logprobs": 0, "ignore_eos": true}});
    let [free, reply] = [&plain, &server].map(|server| server.post(GENERATE, &body));
    let has_suppressed =
        |reply: &Value| ids(&reply["choices"][0]["token_ids"]).iter().any(|id| suppressed.contains(id));
    assert!(has_suppressed(&free) && !has_suppressed(&reply));
    assert_ne!(free["system_fingerprint"], reply["system_fingerprint"]);

    // As in transformers, the other tokens share all the mass.
    let tokens = ids(&reply["choices"][0]["token_ids"]);
    let rows = TinyModel::random().logits(&[&prompt[..], &tokens].concat());
    for ((row, &id), served) in rows[prompt.len() - 1..].iter().zip(&tokens).zip(sampled_logprobs(&reply["choices"][0]))
    {
        let mut row = row[..VOCABULARY].to_vec();
        suppressed.iter().for_each(|&id| row[id as usize] = f64::NEG_INFINITY);
        assert!((served - log_softmax(&row)[id as usize]).abs() < 1e-4);
    }
    let (status, refusal) = server.try_post(COMPLETIONS, &json!({"prompt": "a", "allowed_token_ids": suppressed}));
    assert_eq!((status, &refusal["error"]["param"]), (400, &json!("allowed_token_ids")));
}

#[test]
fn stop_strings_are_the_default_stop() {
    let server = Server::start(with_rules(json!({"stop_strings": ["c"]})).path(), "");
    let body = json!({"prompt": "ab", "seed": 1, "max_tokens": 200, "allowed_token_ids": [97, 98, 99]});
    assert_eq!(server.post(COMPLETIONS, &body)["choices"][0]["stop_reason"], "c");
    assert_eq!(server.post(COMPLETIONS, &merged(&body, json!({"stop": []})))["choices"][0]["finish_reason"], "length");
}

#[test]
fn a_rule_that_the_sampler_lacks_is_refused_by_name() {
    for (key, value) in [("num_beams", json!(4)), ("min_length", json!(9)), ("top_h", json!(0.4))] {
        assert!(refusal(command(with_rules(json!({key: value})).path(), "")).contains(key));
    }
}
