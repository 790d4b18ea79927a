//! A trainer's mistakes are refused, and destroy neither the served weights nor the requests in flight.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use verirow::rollout::weight_versions;

use crate::support::*;

fn start(first: &Path, broadcasts: &Broadcasts) -> Server {
    Server::start(first, &format!("{} --kv-cache-tokens 200000", broadcasts.flag()))
}

fn assert_refused(server: &Server, folder: &Path, cause: &str) {
    let before = server.get("/weight_info");
    let (status, reply) = server.try_post("/update_weights", &json!({"weight_dir": folder}));
    assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains(cause), "{cause}: {reply}");
    assert_eq!(server.get("/weight_info"), before);
}

fn zero_tail(file: &Path, bytes: usize) {
    let mut content = fs::read(file).unwrap();
    let start = content.len() - bytes;
    content[start..].fill(0);
    fs::write(file, content).unwrap();
}

#[test]
fn a_misplaced_or_unknown_option_aborts_nothing() {
    let broadcasts = Broadcasts::new();
    let server = start(TinyModel::endless().save().path(), &broadcasts);
    let named = json!({"prompt": "a", "max_tokens": 150_000, "ignore_eos": true, "request_id": "named"});
    let _running = [
        server.send_without_reading(COMPLETIONS, &named),
        server.send_without_reading(GENERATE, &endless_rollout(&[97], 1)),
    ];
    server.wait_for_metric("vllm:num_requests_running", &[], 2.0);
    let mistakes = [
        ("/abort_requests", json!({"rid": "a"}), "rid"),
        ("/abort_requests", json!({"request_id": null}), "request_id"),
        ("/abort_requests?request_ids=a", json!({}), "request_ids"),
        ("/pause", json!({"mode": "keep"}), "mode"),
        ("/pause?mod=keep", json!({}), "mod"),
        ("/pause?mode=keep&mode=abort", json!({}), "mode"),
        ("/pause_generation?mode=in_place", json!({}), "mode"),
        ("/pause_generation", json!({"pause_mode": "in_place"}), "pause_mode"),
    ];
    for (path, body, param) in mistakes {
        let (status, reply) = server.try_post(path, &body);
        assert_eq!((status, &reply["error"]["param"]), (400, &json!(param)), "{path}");
    }
    assert_eq!(server.metric("verirow_paused", &[]), 0.0);
    assert_eq!(server.post("/abort_requests", &json!({"request_ids": ["named"]}))["aborted"], 1);

    std::thread::scope(|scope| {
        let pausing = scope.spawn(|| server.post_text("/pause?mode=wait", ""));
        server.wait_for_metric("verirow_paused", &[], 1.0);
        server.order("/resume");
        assert_eq!(pausing.join().unwrap().0, 409, "a request is still in flight");
    });
    assert_eq!(server.order("/abort_requests")["aborted"], 1);
}

#[test]
fn values_that_are_not_finite_or_were_never_written_are_refused() {
    let broadcasts = Broadcasts::new();
    let with_zero_norm = |mut model: TinyModel| {
        model.tensors.get_mut("model.layers.1.post_attention_layernorm.weight").unwrap()[0].fill(0.0);
        model
    };
    let server = start(with_zero_norm(TinyModel::at_step(0)).save().path(), &broadcasts);
    for (precision, value) in [(Precision::Bf16, f32::NAN), (Precision::F16, f32::INFINITY), (Precision::F32, f32::NAN)]
    {
        let mut model = TinyModel::at_step(1);
        // No probe reads this token's row.
        model.tensors.get_mut("model.embed_tokens.weight").unwrap()[201][7] = value;
        let folder = broadcasts.folder("nan");
        write_tensors(&folder.join("model.safetensors"), &model.tensors, precision);
        assert_refused(&server, &folder, "model.embed_tokens.weight: it has a value that is not finite");
    }
    let mut model = TinyModel::at_step(1);
    model.tensors.get_mut("model.layers.0.mlp.up_proj.weight").unwrap().iter_mut().for_each(|row| row.fill(0.0));
    assert_refused(&server, &broadcasts.weights("hole", &model), "up_proj.weight: it has become all zeros");
    for bytes in [8, 100, 20_000] {
        let folder = broadcasts.weights("tail", &TinyModel::at_step(1));
        zero_tail(&folder.join("model.safetensors"), bytes);
        assert_refused(&server, &folder, "still being written");
    }

    // A tensor that began as zeros may stay so, or go back to that.
    server.update(&broadcasts.weights("step_1", &TinyModel::at_step(1)));
    server.update(&broadcasts.weights("step_2", &with_zero_norm(TinyModel::at_step(2))));

    let folder = broadcasts.adapter("adapter", &TinyAdapter::on_every_module(1, 4));
    zero_tail(&folder.join("adapter_model.safetensors"), 5000);
    let (status, reply) = server.try_post("/load_lora_adapter", &json!({"lora_name": "a", "lora_path": folder}));
    assert!(status == 400 && reply.to_string().contains("all zeros"), "{reply}");
}

#[test]
fn a_folder_that_is_used_again_must_have_every_shard_written_anew() {
    let broadcasts = Broadcasts::new();
    let server = start(TinyModel::at_step(0).save().path(), &broadcasts);
    let folder = broadcasts.folder("latest");
    let write_shard = |step: u64, shard: usize| {
        let model = TinyModel::at_step(step);
        let file = folder.join(format!("model-0000{}-of-00002.safetensors", shard + 1));
        write_tensors(&file, model.tensors.iter().skip(shard).step_by(2), Precision::Bf16);
    };
    write_shard(1, 0);
    write_shard(1, 1);
    server.update(&folder);
    server.update(&folder);
    write_shard(2, 0);
    for _ in 0..2 {
        assert_refused(&server, &folder, "model-00002-of-00002.safetensors: it is as it was");
    }
    write_shard(2, 1);
    server.update(&folder);
    let tokens = byte_ids("abcbbacab");
    assert!(largest_gap(&server.scores(None, &tokens), &TinyModel::at_step(2).scores(&tokens)) < 1e-4);
}

#[test]
fn a_compiled_models_names_are_read() {
    let broadcasts = Broadcasts::new();
    let server = start(TinyModel::at_step(0).save().path(), &broadcasts);
    let tokens = byte_ids("abcbbacab");
    let spellings: [fn(&str) -> String; 2] = [
        |name| format!("_orig_mod.{name}"),
        |name| name.replace(".mlp", "._orig_mod.mlp").replace(".self_attn", "._checkpoint_wrapped_module.self_attn"),
    ];
    for (step, spelling) in (1..).zip(spellings) {
        let mut model = TinyModel::at_step(step);
        let wanted = model.scores(&tokens);
        model.tensors = model.tensors.into_iter().map(|(name, rows)| (spelling(&name), rows)).collect();
        server.update(&broadcasts.weights("compiled", &model));
        assert!(largest_gap(&server.scores(None, &tokens), &wanted) < 1e-4);
    }
}

#[test]
fn each_load_of_an_adapter_has_its_own_label() {
    let broadcasts = Broadcasts::new();
    let server = start(TinyModel::at_step(0).save().path(), &broadcasts);
    let label = |model: Value| {
        let body = json!({"model": model, "token_ids": [97], "sampling_params": {"max_tokens": 1}});
        weight_versions(&server.post(GENERATE, &body)["choices"][0]).unwrap()[0].version.clone()
    };
    let labels = [1, 2, 1].map(|seed| {
        server.load_adapter("policy", &broadcasts.adapter("latest", &TinyAdapter::on_every_module(seed, 4)));
        label("policy".into())
    });
    for (label, load) in labels.iter().zip(1..) {
        assert!(label.starts_with(&format!("default+policy@{load}.")), "{label}");
    }
    assert_eq!(label(Value::Null), "default");
    let named = json!({"lora_name": "policy", "lora_path": broadcasts.folder("latest"), "weight_version": "7"});
    server.post("/load_lora_adapter", &named);
    server.update(&broadcasts.weights("step_1", &TinyModel::at_step(1)));
    assert_eq!(label("policy".into()), "step_1+7");

    let events = server.stream(MESSAGES, &json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}));
    let served: Value = serde_json::from_str(&server.get("/weight_info").1).unwrap();
    assert_eq!(events[0]["message"]["system_fingerprint"], served["system_fingerprint"]);
}
