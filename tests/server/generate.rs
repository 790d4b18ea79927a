//! Tests the generate route, which takes and returns token ids.

use serde_json::{Value, json};
use verirow::rollout::{Row, Selection, decode};

use crate::support::*;

fn request(params: Value) -> Value {
    let base = json!({"max_tokens": 24, "seed": 5, "temperature": 1.5, "ignore_eos": true});
    json!({"token_ids": byte_ids("abcabcbbacab"), "sampling_params": merged(&base, params)})
}

fn rows(server: &Server, params: Value, selection: Selection) -> Vec<Vec<Row>> {
    list(&server.post(GENERATE, &request(params))["choices"])
        .iter()
        .map(|choice| decode(choice, selection).unwrap())
        .collect()
}

#[test]
fn a_support_is_the_nucleus_with_the_samplers_own_probabilities() {
    let model = TinyModel::random();
    let folder = model.save();
    let server = Server::start(folder.path(), "--draft-tokens 3");
    for top_p in [0.97, 1.0] {
        let served = rows(
            &server,
            json!({"max_tokens": 300, "top_p": top_p, "extra_args": {"prl_replay": true}}),
            Selection::Support,
        )
        .remove(0);
        let tokens: Vec<u32> = served.iter().map(|row| row.sampled.id).collect();
        for (row, logits) in served.iter().zip(model.deciding_rows(&byte_ids("abcabcbbacab"), &tokens)) {
            let tempered = log_softmax(&logits[..VOCABULARY].iter().map(|logit| logit / 1.5).collect::<Vec<_>>());
            let kept: Vec<f64> = row.candidates.iter().map(|token| tempered[token.id as usize]).collect();
            let mass = kept.iter().map(|value| value.exp()).sum::<f64>();
            let last = kept[kept.len() - 1];
            assert!(mass > top_p - 1e-5 && mass - last.exp() < top_p + 1e-5);
            assert!(tempered.iter().filter(|&&value| value > last + 1e-4).count() < kept.len());
            assert!(top_p < 1.0 || kept.len() == VOCABULARY);
            for (token, value) in row.candidates.iter().zip(kept) {
                assert!((f64::from(token.logprob) - (value - mass.ln())).abs() < 1e-4);
            }
        }
    }
    assert!(server.metric("vllm:spec_decode_num_accepted_tokens_total", &[]) > 0.0);
}

#[test]
fn compact_equals_native_for_each_choice_and_a_head_ignores_the_sampled_token() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    for (options, selection) in [
        (json!({}), Selection::Head(2)),
        (json!({"top_k": 2}), Selection::Head(2)),
        (json!({"min_p": 0.01}), Selection::Support),
    ] {
        let with = |compact: bool| {
            let extra = json!({"prl_compact_logprobs": compact, "prl_replay": selection == Selection::Support});
            rows(&server, merged(&options, json!({"n": 40, "logprobs": 4, "extra_args": extra})), selection)
        };
        let native = with(false);
        assert_eq!(native, with(true));
        assert!(
            native.iter().all(|rows| rows[0].candidates == native[0][0].candidates && rows[0].candidates.len() >= 2)
        );
        assert!(native.iter().any(|rows| rows[0].sampled != native[0][0].sampled));
    }
}

#[test]
fn ties_are_ranked_by_id_and_a_cutoff_keeps_them_all() {
    // After `a` the model says `b`, and every other token has the same logit.
    let folder = TinyModel::scripted(&[97, 98]).save();
    let server = Server::start(folder.path(), "");
    let ask =
        |params| server.post(GENERATE, &merged(&request(params), json!({"token_ids": [97]})))["choices"][0].clone();
    let greedy = ask(json!({"max_tokens": 1, "temperature": 0, "logprobs": 5}));
    let listed = list(&greedy["logprobs"]["content"][0]["top_logprobs"]);
    assert!(listed.iter().map(|entry| &entry["token"]).eq(&[98, 0, 1, 2, 3].map(|id| format!("token_id:{id}"))));
    assert!(listed.iter().map(|entry| &entry["rank"]).eq(&[1, 2, 3, 4, 5]));
    assert_eq!(decode(&greedy, Selection::Head(3)).unwrap()[0].candidates.len(), 1);
    let masked = ask(json!({"max_tokens": 1, "top_k": 2, "extra_args": {"prl_replay": true}}));
    assert_eq!(decode(&masked, Selection::Support).unwrap()[0].candidates.len(), VOCABULARY);
}

#[test]
fn small_requests_streams_and_the_servers_mask_flag() {
    let folder = TinyModel::random().save();
    std::fs::write(folder.path().join("generation_config.json"), r#"{"top_k": 1}"#).unwrap();
    let plain = Server::start(folder.path(), "");
    let choice = |server: &Server, params| server.post(GENERATE, &request(params))["choices"][0].clone();
    assert!(choice(&plain, json!({"logprobs": false}))["logprobs"].is_null());
    assert_eq!(choice(&plain, json!({"logprobs": true})), choice(&plain, json!({"logprobs": 1})));
    let sampled_only = choice(&plain, json!({"logprobs": 0}));
    assert!(sampled_only["sampling_mask"].is_null());
    // The checkpoint's default `top_k` of 1 doesn't apply on this route.
    assert!(decode(&sampled_only, Selection::Sampled).unwrap().iter().all(|row| row.sampled.logprob < 0.0));

    let masking = Server::start(folder.path(), "--return-sampling-mask");
    let params = json!({"logprobs": 1, "top_k": 5});
    let whole = choice(&masking, params.clone());
    assert!(list(&whole["sampling_mask"]).iter().all(|mask| ids(mask).len() == 5 && ids(mask).is_sorted()));
    let chunks = masking.stream(GENERATE, &request(params));
    let streamed = chunks.iter().flat_map(|chunk| decode(&chunk["choices"][0], Selection::Support).unwrap());
    assert!(chunks.len() > 1 && streamed.eq(decode(&whole, Selection::Support).unwrap()));

    let greedy = json!({"logprobs": 1, "temperature": 0});
    assert_eq!(choice(&masking, greedy.clone()), choice(&plain, greedy.clone()));
    let replayed = rows(&plain, merged(&greedy, json!({"extra_args": {"prl_replay": true}})), Selection::Support);
    assert!(replayed[0].iter().all(|row| row.candidates == [row.sampled] && row.sampled.logprob == 0.0));

    let first = sampled_only["token_ids"][0].clone();
    let stopped = choice(&plain, json!({"logprobs": 0, "stop_token_ids": [first]}));
    assert_eq!((&stopped["token_ids"], &stopped["stop_reason"]), (&json!([first]), &first));
    assert_eq!(stopped["logprobs"]["content"][0], sampled_only["logprobs"]["content"][0]);
}

#[test]
fn limits_are_errors_and_never_cuts() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--max-logprobs 200 --max-logprob-cells 3000");
    let cases = [
        (json!({"logprobs": 201}), "from 0 to 200 (the server's --max-logprobs); got 201"),
        (json!({"logprobs": -1}), "--max-logprobs"),
        (json!({"logprobs": 200}), "more than 3000 logprobs"),
        (json!({"extra_args": {"prl_replay": true}}), "more than 3000 logprobs"),
        (json!({"extra_args": {"prl_compact_logprobs": true}}), "needs `logprobs`"),
        (json!({"extra_args": {"prl_replay": true}, "logprobs_mode": "raw_logprobs"}), "needs processed logprobs"),
        (json!({"temperature": 3}), "`sampling_params.temperature` must be"),
    ];
    for (params, phrase) in cases {
        let (status, reply) = server.try_post(GENERATE, &request(params));
        assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains(phrase), "{reply}");
    }
    let streamed = merged(&request(json!({"extra_args": {"prl_replay": true}})), json!({"stream": true}));
    assert_eq!(server.try_post(GENERATE, &streamed).1["error"]["code"], "too_many_logprobs");
    let (status, reply) = server.try_post(GENERATE, &merged(&request(json!({})), json!({"token_ids": vec![1; 512]})));
    assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains("maximum context length"));
    server.wait_for_metric("vllm:kv_cache_usage_perc", &[], 0.0);
}
