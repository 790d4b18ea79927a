//! `--device cuda`: the real kernels and launch code, on the host shim or on a GPU.

use serde_json::{Value, json};

use crate::own_row::check_own_rows;
use crate::padded_head::check_padding;
use crate::same_bits::check_setups;
use crate::support::*;

pub const CUDA: &str = "--device cuda --kv-cache-tokens 2048";
pub const EXACT: &str = "--device cuda --kv-cache-tokens 2048 --kv-cache-dtype f32";
pub const NATS: f64 = 1e-3;

/// The largest difference between two replies' fractions. All else must be equal.
pub fn distance(a: &Value, b: &Value) -> f64 {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            a.iter().zip(b).map(|(a, b)| distance(a, b)).fold(0.0, f64::max)
        }
        (Value::Object(a), Value::Object(b)) if a.len() == b.len() => {
            a.iter().map(|(key, a)| distance(a, &b[key])).fold(0.0, f64::max)
        }
        _ if a.is_f64() && b.is_f64() => (a.as_f64().unwrap() - b.as_f64().unwrap()).abs(),
        _ if a == b => 0.0,
        _ => panic!("{a} differs from {b}"),
    }
}

/// A whole support has near ties, which the two devices may rank either way.
fn with_supports_by_id(mut choices: Value) -> Value {
    for choice in choices.as_array_mut().unwrap().iter_mut().filter(|choice| !choice["sampling_mask"].is_null()) {
        for entry in choice["logprobs"]["content"].as_array_mut().unwrap() {
            let support = list(&entry["top_logprobs"]);
            assert!(support[1..].is_sorted_by(|a, b| a["logprob"].as_f64() >= b["logprob"].as_f64()));
            entry["top_logprobs"] =
                support.iter().map(|token| (token["token_id"].to_string(), token["logprob"].clone())).collect();
        }
    }
    choices
}

#[test]
fn every_sampling_option_gives_the_tokens_and_logprobs_of_the_cpu() {
    let options = [
        json!({"temperature": 0, "logprobs_mode": "raw", "prompt_logprobs": 1}),
        json!({"temperature": 2, "logprob_token_ids": [97, 5, END_ID], "logprobs": 3}),
        json!({"temperature": 1.5, "top_p": 0.99, "extra_args": {"prl_replay": true}}),
        json!({"top_k": 2, "min_p": 0.05, "logprob_token_ids": [97, 98, 99], "logprobs": 3}),
        json!({"temperature": 2, "top_k": 100, "top_p": 0.9, "n": 2}),
        json!({"frequency_penalty": 0.3, "presence_penalty": 0.4, "repetition_penalty": 1.2, "logit_bias": {"97": 1}}),
        json!({"temperature": 0, "allowed_token_ids": [98, 99, 3], "extra_args": {"prl_replay": true}}),
        json!({"min_tokens": 9, "logit_bias": {END_ID.to_string(): 40}}),
        json!({"structured_outputs": {"regex": "(ab|ac|ba|cb){7}"}}),
    ];
    let base = json!({"max_tokens": 16, "logprobs": 2, "seed": 3});
    let requests = options.map(
        |options| json!({"token_ids": byte_ids(&"abcbbacab".repeat(4)), "sampling_params": merged(&base, options)}),
    );
    for precision in [Precision::Bf16, Precision::F16] {
        let folder = TinyModel::random().save_as(precision, 1);
        let cpu = Server::start(folder.path(), "").post_together(GENERATE, &requests);
        let gpu = Server::start(folder.path(), &format!("{EXACT} --draft-tokens 2"));
        for (reply, wanted) in gpu.post_together(GENERATE, &requests).iter().zip(&cpu) {
            let [ours, theirs] = [reply, wanted].map(|reply| with_supports_by_id(reply["choices"].clone()));
            let distance = [distance(&ours, &theirs), distance(&reply["prompt_logprobs"], &wanted["prompt_logprobs"])];
            println!("{distance:?}");
            assert!(distance.iter().all(|&distance| distance < NATS), "{distance:?}");
            assert_ne!(reply["system_fingerprint"], wanted["system_fingerprint"]);
        }
    }
}

/// Generating attends to the chunks of a long context apart, and scoring folds them in one block, with the same bits.
#[test]
fn a_long_context_matches_the_reference_and_scores_as_it_generated() {
    let model = TinyModel::endless();
    let folder = model.save();
    let prompt = byte_ids(&"abcbbacabcc".repeat(52));
    for (flags, tolerance) in [(EXACT, NATS), (CUDA, 0.02), (&format!("{CUDA} --precision fast"), 0.05)] {
        let server = Server::start(folder.path(), flags);
        let request =
            json!({"prompt": prompt, "max_tokens": 12, "logprobs": 0, "temperature": 2, "seed": 1, "ignore_eos": true});
        let generated = server.post(COMPLETIONS, &request)["choices"][0]["logprobs"].take();
        let tokens = ids(&generated["token_ids"]);
        let served = floats(&generated["token_logprobs"]);
        for ((row, &token), served) in model.deciding_rows(&prompt, &tokens).iter().zip(&tokens).zip(&served) {
            assert!((log_softmax(&row[..VOCABULARY])[token as usize] - served).abs() < tolerance, "{flags}");
        }
        let scoring =
            json!({"prompt": ([&prompt[..], &tokens].concat()), "max_tokens": 0, "echo": true, "logprobs": 0});
        let scored = server.post(COMPLETIONS, &scoring)["choices"][0]["logprobs"]["token_logprobs"].take();
        assert_eq!(floats(&json!(list(&scored)[prompt.len()..])), served);
    }
}

#[test]
fn padding_is_never_chosen_listed_or_normalized_over() {
    check_padding(EXACT, NATS);
}

#[test]
fn every_token_has_its_own_row() {
    check_own_rows(EXACT, 2, &[4], NATS);
}

#[test]
fn nothing_about_the_run_changes_a_bit() {
    let setups = [
        ("--max-batch-tokens 7 --plan-ahead off".to_owned(), "verirow_device_graph_replays_total"),
        ("--kv-cache-tokens 208 --draft-tokens 2".to_owned(), "vllm:num_preemptions_total"),
    ];
    check_setups("--device cuda --max-model-len 208", &setups, |_, _| ());
}

#[test]
fn an_exact_copy_is_never_refused_as_a_drafter() {
    let folder = TinyModel::random().save();
    for source in ["self", folder.path().to_str().unwrap()] {
        let server = Server::start(
            folder.path(),
            &format!("{CUDA} --draft-model {source} --draft-quantization none --draft-tokens 5"),
        );
        server.post(COMPLETIONS, &json!({"prompt": "abcab", "max_tokens": 40, "seed": 1, "top_p": 0.9}));
        let drafter = if source == "self" { "drafter=\"self" } else { "drafter=\"model" };
        let drafted =
            ["accepted", "rejected"].map(|outcome| server.metric("verirow_draft_tokens_total", &[drafter, outcome]));
        assert!(drafted[0] > 20.0 && drafted[1] == 0.0, "{drafted:?}");
    }
}

/// The scripted model's other logits are all equal.
#[test]
fn ties_go_to_the_lower_id_and_cutoffs_keep_them_all() {
    let folder = TinyModel::scripted(&[97, 200]).save();
    let server = Server::start(folder.path(), CUDA);
    let first =
        |params| server.post(GENERATE, &json!({"token_ids": [97], "sampling_params": params}))["choices"][0].take();
    let greedy = first(json!({"max_tokens": 1, "temperature": 0, "logprobs": 4, "logit_bias": {"200": -100}}));
    assert!(
        list(&greedy["logprobs"]["content"][0]["top_logprobs"])
            .iter()
            .map(|entry| &entry["token_id"])
            .eq(&[0, 1, 2, 3])
    );
    let cut = first(json!({"max_tokens": 1, "top_k": 3, "top_p": 0.999, "extra_args": {"prl_replay": true}}));
    assert_eq!(cut["sampling_mask"]["ids"]["shape"], json!([VOCABULARY]));
}

#[test]
fn a_row_of_nans_fails_only_its_own_request() {
    let mut model = TinyModel::random();
    model.tensors.get_mut("model.embed_tokens.weight").unwrap()[120][3] = f32::NAN;
    let folder = model.save();
    let server = Server::start(folder.path(), CUDA);
    let request = |prompt: &str| json!({"prompt": prompt, "max_tokens": 24, "logprobs": 1, "seed": 1, "echo": true});
    let alone = server.post(COMPLETIONS, &request("abc"));
    std::thread::scope(|scope| {
        let beside = scope.spawn(|| server.post(COMPLETIONS, &request("abc")));
        assert!((0..4).all(|_| server.try_post(COMPLETIONS, &request("axb")).0 == 500));
        assert_eq!(bits(&beside.join().unwrap()), bits(&alone));
    });
}

pub fn with_head_rows(count: usize) -> TinyModel {
    let mut model = TinyModel::random();
    model.tensors.values_mut().filter(|rows| rows.len() == STRIDE).for_each(|rows| rows.resize(count, rows[1].clone()));
    model.config["vocab_size"] = count.into();
    model
}

#[test]
fn the_bytes_of_a_step_do_not_grow_with_the_vocabulary() {
    let bytes = |vocabulary: usize| {
        let folder = with_head_rows(vocabulary).save();
        let mut tokenizer = tokenizer_json();
        for token in tokenizer["added_tokens"].clone().as_array().unwrap() {
            tokenizer["model"]["vocab"][token["content"].as_str().unwrap()] = token["id"].clone();
        }
        (VOCABULARY..vocabulary).for_each(|id| tokenizer["model"]["vocab"][format!("word{id}")] = id.into());
        std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
        let server = Server::start(folder.path(), &format!("{CUDA} --speculation off"));
        let request = json!({"prompt": "abc", "max_tokens": 6, "logprobs": 20, "top_p": 0.9, "seed": 1, "echo": true, "ignore_eos": true});
        server.post(COMPLETIONS, &request);
        let chosen = json!({"logprobs": 0, "return_entropy": true, "prompt_logprob_token_ids": [[5, 6], [7]]});
        server.post(COMPLETIONS, &merged(&json!({"prompt": "cba", "echo": true, "max_tokens": 1, "seed": 1}), chosen));
        assert_eq!(server.try_post("/detokenize", &json!({"tokens": [vocabulary - 1]})).0, 200);
        ["to_device", "to_host"].map(|direction| server.metric("verirow_device_bytes_total", &[direction]))
    };
    let small = bytes(STRIDE);
    assert!(small[1] > 0.0 && small[1] < 2.0 * 4.0 * STRIDE as f64, "less than two of the eleven rows: {small:?}");
    assert_eq!(bytes(10 * STRIDE), small);
}
