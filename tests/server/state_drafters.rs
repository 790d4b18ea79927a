//! The drafters that read the model's states, in a server. The engine's own tests hold their logits to an oracle.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cuda::EXACT;
use crate::families::{changed_fixture, fixture, read_json};
use crate::same_bits::opening_request;
use crate::support::*;

const ALLOWED_IDS: [u32; 3] = [40, 90, 200];

/// A copy of a target, and of its drafter unless that is its own head.
struct Pair {
    target: TempDir,
    drafter: TempDir,
    label: String,
}

impl Pair {
    fn new(name: &str) -> Self {
        let drafters = fixtures().join("drafters");
        let target = changed_fixture(
            read_json(drafters.join("expected.json"))["cases"][name]["target"].as_str().unwrap(),
            json!({}),
        );
        let pair =
            Self { target, drafter: tempfile::tempdir().unwrap(), label: name.split('-').next().unwrap().to_owned() };
        let folder = if pair.label == "mtp" { &pair.target } else { &pair.drafter }.path();
        fs::rename(folder.join("model.safetensors"), folder.join("text.safetensors")).ok();
        for file in fs::read_dir(drafters.join(name)).unwrap().flatten() {
            fs::copy(file.path(), folder.join(file.file_name())).unwrap();
        }
        pair
    }

    fn flag(&self) -> String {
        if self.label == "mtp" { String::new() } else { format!("--draft-model {}", self.drafter.path().display()) }
    }

    fn start(&self, flags: &str) -> Server {
        Server::start(self.target.path(), &format!("--max-model-len 192 {} {flags}", self.flag()))
    }

    fn outcomes(&self, server: &Server) -> [f64; 2] {
        assert_eq!(server.metric("verirow_drafter_failures_total", &[]), 0.0);
        let label = format!("drafter=\"{}\"", self.label);
        ["accepted", "rejected"].map(|outcome| server.metric("verirow_draft_tokens_total", &[&label, outcome]))
    }
}

fn cases() -> Vec<String> {
    read_json(fixtures().join("drafters/expected.json"))["cases"].as_object().unwrap().keys().cloned().collect()
}

fn requests() -> Vec<Value> {
    let base = json!({"prompt": "a cat sat on the mat, and then to me it came", "max_tokens": 40, "logprobs": 2, "ignore_eos": true});
    let options = [
        json!({"temperature": 0, "allowed_token_ids": ALLOWED_IDS}),
        json!({"seed": 1, "n": 5, "max_tokens": 120, "allowed_token_ids": ALLOWED_IDS, "temperature": 2}),
        json!({"seed": 2, "structured_outputs": {"regex": "[bdfh]{30}"}, "ignore_eos": false, "presence_penalty": 0.5}),
        json!({"seed": 3, "prompt": "a", "top_p": 0.8}),
    ];
    options.map(|options| merged(&base, options)).into()
}

fn all_bits(server: &Server) -> Vec<String> {
    let opening = server.post(COMPLETIONS, &opening_request());
    server.post_together(COMPLETIONS, &requests()).iter().chain([&opening]).map(bits).collect()
}

#[test]
fn each_gives_the_bits_of_none_with_a_warm_cache_under_preemption_and_on_a_quantized_target() {
    for name in cases() {
        let pair = Pair::new(&name);
        let too_small = refusal(command(
            pair.target.path(),
            &format!("--max-model-len 192 --kv-cache-tokens 16 --kv-cache-dtype f16 {}", pair.flag()),
        ));
        let smallest = too_small.split("which takes ").nth(1).unwrap().trim();
        for (precision, flags, evidence) in [
            ("", "--draft-tokens 3 --max-batch-tokens 33".to_owned(), "vllm:prefix_cache_hits_total"),
            (
                "--quantization q8_0 --kv-cache-dtype f16",
                format!("--draft-tokens 2 --kv-cache-tokens {smallest}"),
                "vllm:num_preemptions_total",
            ),
            ("", String::new(), "verirow_drafter_rows_total"),
        ] {
            let wanted = all_bits(&pair.start(&format!("{precision} --speculation off")));
            let server = pair.start(&format!("{precision} {flags}"));
            (0..2).for_each(|_| assert!(all_bits(&server) == wanted, "{name} {flags}"));
            assert!(server.metric(evidence, &[]) > 0.0, "{name} {flags}");
            assert!(pair.outcomes(&server).iter().all(|&count| count > 0.0) || flags.is_empty(), "{name} {flags}");
        }
    }
}

/// An adapter for the first layer's up projection.
fn adapter_for(target: &Path) -> TinyAdapter {
    let config = read_json(target.join("config.json"));
    let [hidden, inner] = ["hidden_size", "intermediate_size"].map(|name| config[name].as_u64().unwrap() as usize);
    let matrix = |side: &str, rows: usize, columns: usize| {
        let row = |row| Vec::from_iter((0..columns).map(|column| ((row * columns + column) as f32).sin() / 2.0));
        (format!("base_model.model.model.layers.0.mlp.up_proj.lora_{side}.weight"), Vec::from_iter((0..rows).map(row)))
    };
    TinyAdapter {
        tensors: [matrix("A", 4, hidden), matrix("B", inner, 4)].into(),
        config: json!({"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["up_proj"]}),
    }
}

#[test]
fn each_kind_drafts_for_an_adapter_beside_its_base_in_either_precision() {
    for (name, precision) in [("dflash", "exact"), ("dflash2", "fast"), ("eagle3", "fast"), ("mtp", "exact")] {
        let pair = Pair::new(name);
        let broadcasts = Broadcasts::new();
        let adapter = broadcasts.adapter("tuned", &adapter_for(pair.target.path()));
        let flags = format!("--precision {precision} --lora-modules tuned={}", adapter.display());
        let both = [json!({}), json!({"model": "tuned"})].map(|model| merged(&requests()[1], model));
        let replies = |server: &Server| Vec::from_iter(server.post_together(COMPLETIONS, &both).iter().map(bits));
        let wanted = replies(&pair.start(&format!("{flags} --speculation off")));
        assert!(wanted[0] != wanted[1], "{name}: the adapter changes nothing");

        let server = pair.start(&format!("{flags} --draft-tokens 3"));
        server.post(COMPLETIONS, &both[1]);
        assert!(pair.outcomes(&server).iter().all(|&count| count > 0.0), "{name}");
        assert!(replies(&server) == wanted, "{name}");
    }
}

/// Returns which tokens were kept drafts. The reply is too short for the lookup to have much of a say.
fn kept_drafts(server: &Server, salt: &str) -> Vec<Value> {
    let request = |seed: u64| {
        let options = json!({"seed": seed, "temperature": 1, "max_tokens": 4, "return_kept_drafts": true, "cache_salt": format!("{salt}{seed}")});
        merged(&requests()[0], options)
    };
    (0..40).map(|seed| server.post(COMPLETIONS, &request(seed))["choices"][0]["kept_drafts"].clone()).collect()
}

#[test]
fn on_cuda_each_drafts_what_it_drafts_on_the_cpu() {
    for name in ["dflash-sliding", "dflash2", "dspark", "eagle3", "eagle3-sliding", "mtp-experts"] {
        let pair = Pair::new(name);
        let short = json!({"max_tokens": 10, "temperature": 1, "seed": 5, "n": 2});
        let unquantized = if pair.label == "mtp" { "" } else { "--draft-quantization none" };
        let [on_cpu, on_gpu] = ["", EXACT].map(|device| {
            let server = pair.start(&format!("{device} {unquantized} --draft-tokens 3"));
            server.post(COMPLETIONS, &merged(&requests()[0], short.clone()));
            pair.outcomes(&server)
        });
        assert!(on_cpu == on_gpu && on_cpu[0] + on_cpu[1] > 6.0, "{name}: {on_cpu:?} and {on_gpu:?}");
    }
}

/// Flips the sign of every other value in the last quarter of a file of bf16 tensors.
fn spoil(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    let count = bytes.len() / 16;
    bytes.iter_mut().rev().step_by(4).take(count).for_each(|high_byte| *high_byte ^= 0x80);
    fs::write(file, bytes).unwrap();
}

/// A context or a head that outlived an update would draft other tokens.
#[test]
fn after_an_update_each_drafts_what_it_drafts_in_a_fresh_server() {
    for name in ["dflash", "eagle3", "mtp"] {
        let old = Pair::new(name);
        let new = Pair::new(name);
        spoil(&new.target.path().join(if name == "mtp" { "mtp.safetensors" } else { "model.safetensors" }));
        let flags = format!("--draft-tokens 2 --no-prefix-cache --updates-from {}", new.target.path().display());
        let server = old.start(&flags);
        let wanted = kept_drafts(&new.start(&flags), "");
        let before = kept_drafts(&server, "before");
        server.update(new.target.path());
        let after = kept_drafts(&server, "after");
        let differences = |found: &[Value]| found.iter().zip(&wanted).filter(|(found, wanted)| found != wanted).count();
        // The choice between this drafter and the lookup depends on earlier replies.
        assert!(
            differences(&before) > 2 * differences(&after),
            "{name}: {} and {}",
            differences(&before),
            differences(&after)
        );
    }
}

#[test]
fn an_update_of_the_head_alone_drops_the_old_heads_state_from_requests_in_flight_and_from_the_cache() {
    let old = Pair::new("mtp");
    let new = Pair::new("mtp");
    spoil(&new.target.path().join("mtp.safetensors"));
    // With one row in each step, the many choices are still in flight when the pause comes.
    let server = old.start(&format!("--max-batch-tokens 1 --updates-from {}", new.target.path().display()));
    let body = json!({"prompt": vec![40; 70], "max_tokens": 1});
    let cached_tokens = || server.post(COMPLETIONS, &body)["usage"]["prompt_tokens_details"]["cached_tokens"].clone();
    assert!(cached_tokens() == 0 && cached_tokens() != 0);
    let long = json!({"prompt": [90], "max_tokens": 190, "ignore_eos": true, "n": 4096});
    let in_flight = server.send_without_reading(COMPLETIONS, &long);
    server.wait_for_tokens();
    server.order("/pause?mode=keep&clear_cache=false");
    assert!(server.metric("vllm:num_requests_running", &[]) > 0.0);
    let fingerprint =
        || serde_json::from_str::<Value>(&server.get("/weight_info").1).unwrap()["system_fingerprint"].clone();
    let before = fingerprint();
    server.update(new.target.path());
    assert_eq!(fingerprint(), before);
    server.wait_for_metric("vllm:num_requests_running", &[], 0.0);
    drop(in_flight);
    server.order("/resume");
    assert_eq!(cached_tokens(), 0);
}

#[test]
fn a_drafter_for_another_model_or_of_an_unknown_kind_is_refused_by_name() {
    for (name, target, change, cause) in [
        ("dflash", "qwen3", json!({"num_target_layers": 36}), "`num_hidden_layers` is 36, and the model's is 3"),
        ("dflash", "qwen3", json!({"hidden_size": 64}), "`hidden_size` is 64, and the model's is 32"),
        ("dflash", "gemma3", json!({}), "`vocab_size` is 320, and the model's is 267"),
        ("dflash-speculators", "qwen3_5", json!({}), "its target is a \"Gemma3ForCausalLM\""),
        ("eagle3", "qwen3", json!({"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}), "layer 9, and the model has 3"),
        ("eagle3", "qwen3", json!({"eagle_aux_hidden_state_layer_ids": "all"}), "must be a list of layers"),
        ("eagle3", "qwen3", json!({"speculators_model_type": "medusa"}), "\"medusa\" is not supported"),
        ("eagle3", "qwen3", json!({"norm_before_fc": false}), "input_norm.weight"),
        ("eagle3-early", "qwen3", json!({"speculators_version": "0.9.0"}), "its target is a \"LlamaForCausalLM\""),
        (
            "eagle3-specforge",
            "qwen3",
            json!({"eagle_config": {"use_aux_hidden_state": false}}),
            "`use_aux_hidden_state`",
        ),
        ("dspark", "qwen3", json!({"markov_head_type": "rnn"}), "`markov_head_type` \"rnn\" is not supported"),
        ("dspark", "qwen3", json!({"mask_token_id": null}), "`mask_token_id` must be"),
    ] {
        let pair = Pair::new(name);
        let config = pair.drafter.path().join("config.json");
        fs::write(&config, merged(&read_json(config.clone()), change).to_string()).unwrap();
        let message = refusal(command(fixture(target), &pair.flag()));
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_drafters_pickle_is_read_only_without_safetensors_and_is_refused_by_name_if_it_is_cut_short() {
    let pair = Pair::new("eagle3-flat");
    let file = pair.drafter.path().join("pytorch_model.bin");
    let whole = fs::read(&file).unwrap();
    fs::write(&file, &whole[..whole.len() / 2]).unwrap();
    let message = refusal(command(pair.target.path(), &pair.flag()));
    assert!(message.contains("pytorch_model.bin: not a whole file"), "{message}");

    let same_shapes = fixtures().join("drafters/eagle3-specforge/model.safetensors");
    fs::copy(same_shapes, pair.drafter.path().join("model.safetensors")).unwrap();
    let server = pair.start("--draft-tokens 2");
    server.post(COMPLETIONS, &requests()[1]);
    assert!(pair.outcomes(&server).iter().sum::<f64>() > 0.0);
}

#[test]
fn a_head_that_does_not_fit_leaves_the_model_serving() {
    let pair = Pair::new("mtp");
    fs::copy(fixtures().join("drafters/mtp-experts/mtp.safetensors"), pair.target.path().join("mtp.safetensors"))
        .unwrap();
    let server = pair.start("");
    assert!(all_bits(&server) == all_bits(&Server::start(fixture("qwen3_5"), "--max-model-len 192")));
    assert!(!server.get("/metrics").1.contains("drafter=\"mtp\""));
}
