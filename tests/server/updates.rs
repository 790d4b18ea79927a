//! Weight updates while serving.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use verirow::rollout::weight_versions;

use crate::cuda::{EXACT, NATS};
use crate::families::fixture;
use crate::support::*;

const CONTEXT: &str = "--kv-cache-tokens 200000";
const HITS: &str = "vllm:prefix_cache_hits_total";

fn request() -> Value {
    json!({"prompt": "abcbbacab".repeat(6), "max_tokens": 24, "logprobs": 2, "echo": true, "seed": 1, "n": 2, "ignore_eos": true})
}

fn weight_info(server: &Server) -> Value {
    serde_json::from_str(&server.get("/weight_info").1).unwrap()
}

/// The request scores its prompt, so the pages, the final states and the remembered scores are all warm.
fn check_update(first: &Path, second: &Path, flags: &str) -> Server {
    let broadcasts = Broadcasts::new();
    let server = Server::start(first, &format!("{} {flags}", broadcasts.flag()));
    let before = [(); 2].map(|()| server.post(COMPLETIONS, &request()));
    assert!(server.metric(HITS, &[]) > 0.0, "{flags}");
    let folder = broadcasts.folder("step_1");
    std::fs::copy(second.join("model.safetensors"), folder.join("model.safetensors")).unwrap();
    server.update(&folder);
    std::fs::remove_dir_all(folder).unwrap();
    let after = server.post(COMPLETIONS, &request());
    let fresh = Server::start(second, flags).post(COMPLETIONS, &request());
    assert_eq!(bits(&after), bits(&fresh), "{flags}");
    assert_ne!(after["system_fingerprint"], before[0]["system_fingerprint"]);
    let of_prompt = |reply: &Value| reply["choices"][0]["logprobs"]["token_logprobs"][20].clone();
    assert_ne!(of_prompt(&after), of_prompt(&before[1]), "{flags}");
    server
}

fn check_tiny_update(flags: &str, nats: f64) {
    let [first, second] = [0, 1].map(|step| TinyModel::at_step(step).save());
    let exact_copy =
        format!("{flags} --max-model-len 512 --draft-model self --draft-quantization none --draft-tokens 4");
    let server = check_update(first.path(), second.path(), &exact_copy);
    let drafted = ["accepted", "rejected"]
        .map(|outcome| server.metric("verirow_draft_tokens_total", &["drafter=\"self", outcome]));
    assert!(drafted[0] > 40.0 && drafted[1] == 0.0, "a copy that kept the old weights would be refused: {drafted:?}");
    let tokens = byte_ids("abcbbacabccabacbbcab");
    let [old, new] =
        [0, 1].map(|step| largest_gap(&server.scores(None, &tokens), &TinyModel::at_step(step).scores(&tokens)));
    assert!(new < nats && old > 0.05, "{new} and {old}");
    check_update(first.path(), second.path(), &format!("{flags} --max-model-len 512 --quantization q8_0"));
}

#[test]
fn after_an_update_a_warm_server_is_a_fresh_one() {
    check_tiny_update("", 1e-4);
}

#[test]
fn cuda_takes_updates_too() {
    check_tiny_update(EXACT, NATS);
}

/// Copies a family's checkpoint, with the low bit of each 16-bit weight flipped.
pub fn changed_copy(name: &str) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in fixture(name).read_dir().unwrap().map(Result::unwrap) {
        let mut bytes = std::fs::read(file.path()).unwrap();
        if file.file_name() == "model.safetensors" {
            let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
            bytes[data..].iter_mut().step_by(2).for_each(|low| *low ^= 1);
        }
        std::fs::write(copy.path().join(file.file_name()), bytes).unwrap();
    }
    copy
}

#[test]
fn snapshots_and_windows_do_not_outlive_their_weights() {
    for name in ["qwen3_5_moe-multimodal", "gemma3"] {
        check_update(&fixture(name), changed_copy(name).path(), "--max-model-len 192");
    }
}

#[test]
fn a_rollout_in_flight_goes_on_as_each_version_would() {
    let broadcasts = Broadcasts::new();
    let prompt = byte_ids(&"abcbbacab".repeat(4));
    let folders = [0, 1, 2].map(|step| TinyModel::at_step(step).save());
    let server = Server::start(folders[0].path(), &format!("{} {CONTEXT} --draft-tokens 3", broadcasts.flag()));
    let plain = json!({"prompt": prompt, "max_tokens": 150_000, "ignore_eos": true});
    let (reply, chunks) = std::thread::scope(|scope| {
        let rollout = scope.spawn(|| server.post(GENERATE, &endless_rollout(&prompt, 5)));
        let stream = scope.spawn(|| server.stream(COMPLETIONS, &plain));
        server.wait_for_metric("vllm:num_requests_running", &[], 2.0);
        for step in [1, 2] {
            server.wait_for_tokens();
            // The first update is paused, as prime-rl's are.
            server.order(if step == 1 { "/pause?mode=keep&clear_cache=false" } else { "/resume" });
            server.update(&broadcasts.weights(&format!("step_{step}"), &TinyModel::at_step(step)));
            server.order("/resume");
            server.wait_for_metric("vllm:num_requests_running", &[], 2.0);
        }
        let before = server.metric(GENERATED, &[]);
        server.wait_until(GENERATED, &[], |now| now > before + 2000.0);
        assert_eq!(server.order("/abort_requests"), json!({"status": "aborted", "aborted": 2}));
        (rollout.join().unwrap(), stream.join().unwrap())
    });

    let choice = &reply["choices"][0];
    let tokens = ids(&choice["token_ids"]);
    let logprobs = sampled_logprobs(choice);
    let spans = weight_versions(choice).unwrap();
    assert_eq!(Vec::from_iter(spans.iter().map(|span| &span.version)), ["default", "step_1", "step_2"]);
    assert_eq!(
        (&choice["finish_reason"], &reply["usage"]["completion_tokens"]),
        (&json!("abort"), &json!(tokens.len()))
    );
    for ((span, folder), fingerprint) in spans.iter().zip(&folders).zip(list(&choice["system_fingerprints"])) {
        let mut request = endless_rollout(&[&prompt, &tokens[..span.tokens.start]].concat(), 5);
        request["sampling_params"]["max_tokens"] = span.tokens.len().into();
        let fresh = Server::start(folder.path(), CONTEXT).post(GENERATE, &request);
        assert_eq!(ids(&fresh["choices"][0]["token_ids"]), tokens[span.tokens.clone()]);
        assert_eq!(sampled_logprobs(&fresh["choices"][0]), logprobs[span.tokens.clone()]);
        assert_eq!(fresh["system_fingerprint"], *fingerprint);
    }
    // A reply that has met several versions says so unasked, and each chunk has its own fingerprint.
    let first = &chunks[0];
    let last = chunks.last().unwrap();
    assert_eq!(last["choices"][0]["system_fingerprints"], choice["system_fingerprints"]);
    assert_eq!(first["system_fingerprint"], choice["system_fingerprints"][0]);
    assert_eq!([&last["system_fingerprint"], &reply["system_fingerprint"]], [&choice["system_fingerprints"][2]; 2]);
    assert_eq!(server.metric("verirow_weight_version", &[]), 2.0);
    assert_eq!(server.metric("verirow_weight_swap_seconds_count", &[]), 2.0);
}

#[test]
fn each_spelling_updates_and_can_be_repeated() {
    let broadcasts = Broadcasts::new();
    let base = TinyModel::at_step(0).save();
    let server = Server::start(base.path(), &format!("{} {CONTEXT}", broadcasts.flag()));
    let first = weight_info(&server);
    assert_eq!(first["weight_version"], "default");
    server.update(&broadcasts.weights("step_0", &TinyModel::at_step(0)));
    assert_eq!(weight_info(&server), merged(&first, json!({"weight_version": "step_0"})));

    let folder = broadcasts.folder("latest");
    let calls = [
        ("/update_weights", json!({"weight_dir": folder}), "latest"),
        ("/collective_rpc", json!({"method": "reload_weights", "kwargs": {"weights_path": folder}}), "latest@"),
        ("/update_weights_from_disk", json!({"model_path": folder, "weight_version": "7", "flush_cache": false}), "7"),
    ];
    for (step, (path, body, label)) in (1..).zip(calls) {
        broadcasts.weights("latest", &TinyModel::at_step(step));
        server.post(path, &body);
        let reply = server.post(COMPLETIONS, &request());
        let info = weight_info(&server);
        assert!(info["weight_version"].as_str().unwrap().starts_with(label), "{info}");
        let fresh = Server::start(TinyModel::at_step(step).save().path(), CONTEXT).post(COMPLETIONS, &request());
        assert_eq!((bits(&reply), &info["system_fingerprint"]), (bits(&fresh), &fresh["system_fingerprint"]));
        server.post(path, &body);
        assert_eq!(weight_info(&server), info);
        assert_eq!(server.post(COMPLETIONS, &request())["usage"]["prompt_tokens_details"]["cached_tokens"], 48);
    }
    let relabelled = server.post("/update_weight_version", &json!({"new_version": "v8"}));
    assert_eq!(relabelled, json!({"success": true, "new_version": "v8"}));
    let reply = server.post(COMPLETIONS, &merged(&request(), json!({"return_weight_versions": true})));
    assert_eq!(reply["choices"][1]["weight_versions"], json!([{"version": "v8", "start": 0, "end": 24}]));
    assert_eq!(server.metric("verirow_weight_updates_total", &["ok"]), 7.0);
}

fn write_shards(folder: &Path, model: &TinyModel, count: usize) {
    for shard in 0..count {
        let path = folder.join(format!("model-{:05}-of-{count:05}.safetensors", shard + 1));
        write_tensors(&path, model.tensors.iter().skip(shard).step_by(count), Precision::Bf16);
    }
}

fn bad_updates(broadcasts: &Broadcasts) -> Vec<(PathBuf, &'static str)> {
    const UP: &str = "model.layers.1.mlp.up_proj.weight";
    let changed = |name, change: fn(&mut TinyModel)| {
        let mut model = TinyModel::at_step(1);
        change(&mut model);
        broadcasts.weights(name, &model)
    };
    let resized = |name, bytes: u64| {
        let folder = changed(name, |_| {});
        std::fs::File::options().write(true).open(folder.join("model.safetensors")).unwrap().set_len(bytes).unwrap();
        folder
    };
    let sharded = |name, counts: &[usize]| {
        counts.iter().for_each(|&count| write_shards(&broadcasts.folder(name), &TinyModel::at_step(1), count));
        broadcasts.folder(name)
    };
    std::fs::remove_file(sharded("gap", &[3]).join("model-00002-of-00003.safetensors")).unwrap();
    changed("beside", |_| {});
    let config = merged(&TinyModel::at_step(1).config, json!({"rope_theta": 1000.0}));
    std::fs::write(changed("rope", |_| {}).join("config.json"), config.to_string()).unwrap();
    vec![
        (resized("short", 50_000), "not a whole safetensors file"),
        // The file has a hole, and takes no room on the disk.
        (resized("huge", 1 << 42), "too little memory"),
        (changed("missing", |model| drop(model.tensors.remove(UP))), "up_proj.weight: the weights have no such tensor"),
        (
            changed("shape", |model| model.tensors.get_mut(UP).unwrap().truncate(9)),
            "up_proj.weight: its shape is [9, 56]",
        ),
        (changed("nan", |model| model.tensors.get_mut(UP).unwrap()[3][3] = f32::NAN), "not finite"),
        (changed("more", |model| drop(model.tensors.insert("value_head".into(), vec![vec![0.0]]))), "value_head"),
        (sharded("stale", &[2, 3]), "model-00001-of-00003.safetensors"),
        (sharded("beside", &[2]), "it may be stale"),
        (broadcasts.folder("gap"), "no such tensor"),
        (broadcasts.folder("rope"), "config.json: it differs"),
        (broadcasts.folder("empty"), "model.safetensors: no such file"),
        (broadcasts.folder("empty").join("step_9"), "no such file or folder"),
        (broadcasts.adapter("lora", &TinyAdapter::on_every_module(1, 4)), "is an adapter"),
    ]
}

#[test]
fn a_bad_update_names_its_cause_and_leaves_the_old_weights() {
    let broadcasts = Broadcasts::new();
    let base = TinyModel::at_step(0).save();
    let server = Server::start(base.path(), &format!("{} {CONTEXT}", broadcasts.flag()));
    let before = server.post(COMPLETIONS, &request());
    let cases = bad_updates(&broadcasts);
    for (folder, cause) in &cases {
        let (status, reply) = server.try_post("/update_weights", &json!({"weight_dir": folder}));
        assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains(cause), "{cause}: {reply}");
        assert_eq!(bits(&server.post(COMPLETIONS, &request())), bits(&before));
    }
    assert_eq!(server.metric("verirow_weight_updates_total", &["failed"]), cases.len() as f64);
    let (status, reply) = server.try_post("/update_weights_from_disk", &json!({"model_path": cases[0].0}));
    assert!(status == 400 && reply["success"] == false && reply["message"].as_str().unwrap().contains(cases[0].1));
    assert_eq!(weight_info(&server)["weight_version"], "default");

    // Numbered shards need no index, and a whole checkpoint is as good as bare weights.
    write_shards(&broadcasts.folder("shards"), &TinyModel::at_step(1), 3);
    server.update(&broadcasts.folder("shards"));
    let from_shards = weight_info(&server);
    let whole = broadcasts.folder("whole");
    for file in TinyModel::at_step(1).save_as(Precision::Bf16, 2).path().read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), whole.join(file.file_name())).unwrap();
    }
    server.update(&whole);
    assert_eq!(weight_info(&server)["system_fingerprint"], from_shards["system_fingerprint"]);
    assert_ne!(from_shards["system_fingerprint"], before["system_fingerprint"]);
}

#[test]
fn a_dump_names_the_weights_and_the_adapter_of_its_rows() {
    let broadcasts = Broadcasts::new();
    let base = TinyModel::at_step(0).save();
    let dumps = broadcasts.folder("dumps");
    let server =
        Server::start(base.path(), &format!("{} {CONTEXT} --dump-logits {}", broadcasts.flag(), dumps.display()));
    server.update(&broadcasts.weights("step_1", &TinyModel::at_step(1)));
    server.load_adapter("a", &broadcasts.adapter("a", &TinyAdapter::on_every_module(1, 4)));
    let reply = server.post(COMPLETIONS, &json!({"model": "a", "prompt": "abc"}));
    assert_eq!(Dump::read(&dumps, &reply, 0).description["system_fingerprint"], reply["system_fingerprint"]);
}
