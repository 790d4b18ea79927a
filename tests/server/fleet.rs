//! `--follow-updates`: replicas that share a folder have one set of weights, adapters and pauses.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::RwLock;
use serde_json::{Value, json};

use crate::support::*;

const RUNNING: &str = "vllm:num_requests_running";
const WAITING: &str = "vllm:num_requests_waiting";

fn replica(model: &Path, broadcasts: &Broadcasts, flags: &str) -> Server {
    Server::start(model, &format!("{} --follow-updates {flags}", broadcasts.flag()))
}

fn request(model: Option<&str>) -> Value {
    let params = json!({"max_tokens": 6, "seed": 1, "logprobs": 0, "ignore_eos": true});
    json!({"model": model, "token_ids": [97, 98, 99], "sampling_params": params})
}

/// Returns what a reply's weights decide: its bits, its labels and its fingerprint.
fn served(server: &Server, model: Option<&str>) -> String {
    bits(&server.post(GENERATE, &request(model)))
}

fn error_code(reply: &Value) -> &str {
    reply["error"]["code"].as_str().unwrap_or_default()
}

#[test]
fn no_request_sees_older_weights_than_an_update_that_has_returned() {
    const UPDATES: u64 = 20;
    let base = TinyModel::at_step(0).save();
    let broadcasts = Broadcasts::new();
    let replicas = [(); 3].map(|()| RwLock::new(Some(replica(base.path(), &broadcasts, ""))));
    let returned = AtomicU64::new(0);
    let is_over = AtomicBool::new(false);
    let load = |slot: &RwLock<Option<Server>>| {
        let mut replies = Vec::new();
        while !is_over.load(Ordering::SeqCst) {
            let least = returned.load(Ordering::SeqCst);
            let slot = slot.read();
            let Some(server) = &*slot else {
                drop(slot);
                std::thread::sleep(std::time::Duration::from_millis(5));
                continue;
            };
            match server.try_post(GENERATE, &request(None)) {
                (200, reply) => replies.push((least, reply)),
                // A machine that is busy enough may delay a heartbeat.
                (_, reply) => assert_eq!(error_code(&reply), "replica_behind", "{reply}"),
            }
        }
        replies
    };
    let train = || {
        for step in 1..=UPDATES {
            // Like prime-rl, the trainer deletes each folder at once. Like a router, it spreads its calls.
            let folder = broadcasts.weights(&step.to_string(), &TinyModel::at_step(step));
            replicas[step as usize % 2].read().as_ref().unwrap().update(&folder);
            returned.store(step, Ordering::SeqCst);
            std::fs::remove_dir_all(folder).unwrap();
            match step {
                6 => *replicas[2].write() = None,
                12 => *replicas[2].write() = Some(replica(base.path(), &broadcasts, "")),
                _ => {}
            }
        }
    };
    let replies = std::thread::scope(|scope| {
        let clients = replicas.each_ref().map(|slot| scope.spawn(|| load(slot)));
        let training = scope.spawn(train).join();
        is_over.store(true, Ordering::SeqCst);
        training.unwrap();
        clients.map(|client| client.join().unwrap())
    });

    let alone = Server::start(base.path(), &broadcasts.flag());
    let mut wanted = vec![alone.post(GENERATE, &request(None))];
    for step in 1..=UPDATES {
        alone.update(&broadcasts.weights(&step.to_string(), &TinyModel::at_step(step)));
        wanted.push(alone.post(GENERATE, &request(None)));
    }
    for (least, reply) in replies.iter().flatten() {
        let spans = list(&reply["choices"][0]["weight_versions"]);
        let step = spans[0]["version"].as_str().unwrap().parse().unwrap_or(0);
        assert!(step >= *least, "step {step} was served after {least} had returned");
        assert!(spans.len() > 1 || bits(reply) == bits(&wanted[step as usize]), "{reply}");
    }
    assert!(replies[2].iter().any(|(least, _)| *least >= 12), "the restarted replica served too");
    println!("{} replies", replies.iter().flatten().count());
    let copies = broadcasts.folder(".verirow/copies").read_dir().unwrap().count();
    assert_eq!(copies, 1, "only the latest weights are kept");
}

#[test]
fn adapters_and_labels_reach_every_replica_and_one_that_starts_later() {
    let base = TinyModel::random().save();
    let broadcasts = Broadcasts::new();
    let adapter = |name: &str, seed| broadcasts.adapter(name, &TinyAdapter::on_every_module(seed, 4));
    let flags = format!("--lora-modules first={}", adapter("first", 0).display());
    let [one, other] = [(); 2].map(|()| replica(base.path(), &broadcasts, &flags));
    let unload = |server: &Server, name: &str| server.try_post("/unload_lora_adapter", &json!({"lora_name": name})).0;
    let has = |server: &Server, name| server.try_post(GENERATE, &request(Some(name))).0 == 200;

    one.load_adapter("policy", &adapter("policy", 1));
    let before = served(&one, Some("policy"));
    assert_eq!(served(&other, Some("policy")), before);
    // The trainer rewrites its folder in place, which must not reach the copy.
    other.load_adapter("policy", &adapter("policy", 2));
    adapter("policy", 3);
    other.load_adapter("gone", &adapter("gone", 4));
    one.post("/update_weight_version", &json!({"new_version": "renamed"}));
    assert!(has(&one, "gone") && has(&other, "first"));
    assert_eq!([unload(&one, "gone"), unload(&one, "first"), unload(&other, "gone")], [200, 200, 404]);

    let late = replica(base.path(), &broadcasts, &flags);
    let wanted = served(&one, Some("policy"));
    assert!(wanted != before && wanted.contains("renamed+policy@2."), "{wanted}");
    for server in [&one, &other, &late] {
        assert_eq!(served(server, Some("policy")), wanted);
        assert!(!has(server, "gone") && !has(server, "first"));
    }

    let (status, reply) = one.try_post("/update_weights", &json!({"weight_dir": broadcasts.folder("empty")}));
    assert!(status == 400 && reply.to_string().contains("nothing has changed"), "{reply}");
    assert_eq!(served(&other, Some("policy")), wanted);
}

#[test]
fn pauses_and_aborts_reach_every_replica() {
    let base = TinyModel::endless().save();
    let broadcasts = Broadcasts::new();
    let start = || replica(base.path(), &broadcasts, "--kv-cache-tokens 200000");
    let [one, other] = [(); 2].map(|()| start());
    std::thread::scope(|scope| {
        let rollouts = [&one, &other].map(|server| scope.spawn(|| server.post(GENERATE, &endless_rollout(&[97], 1))));
        one.wait_for_metric(RUNNING, &[], 1.0);
        other.wait_for_metric(RUNNING, &[], 1.0);
        let waiting = scope.spawn(|| one.order("/pause?mode=wait"));
        other.wait_for_metric("verirow_paused", &[], 1.0);
        let (status, reply) = other.try_post(GENERATE, &request(None));
        assert_eq!((status, error_code(&reply)), (429, "paused"));
        assert!(!waiting.is_finished());
        assert_eq!(other.order("/abort_requests")["aborted"], 2);
        assert_eq!(waiting.join().unwrap(), json!({"status": "paused"}));
        for rollout in rollouts {
            assert_eq!(rollout.join().unwrap()["choices"][0]["finish_reason"], "abort");
        }
    });

    other.order("/pause?mode=keep");
    let late = start();
    std::thread::scope(|scope| {
        let held = scope.spawn(|| late.post(GENERATE, &request(None)));
        late.wait_for_metric(WAITING, &[], 1.0);
        assert_eq!(late.get("/health").0, 200);
        one.update(&broadcasts.weights("step_1", &TinyModel::at_step(1)));
        other.order("/resume");
        assert_eq!(held.join().unwrap()["choices"][0]["weight_versions"][0]["version"], "step_1");
    });
}

#[test]
fn a_replica_that_cannot_follow_is_named_and_serves_nothing_until_it_can() {
    let base = TinyModel::random().save();
    let broadcasts = Broadcasts::new();
    let able = replica(base.path(), &broadcasts, "");
    let unable = replica(base.path(), &broadcasts, "--max-lora-rank 4");
    let wide =
        json!({"lora_name": "wide", "lora_path": broadcasts.adapter("wide", &TinyAdapter::on_every_module(1, 8))});
    let (status, reply) = able.try_post("/load_lora_adapter", &wide);
    let message = reply["error"]["message"].as_str().unwrap();
    let port = unable.address.rsplit_once(':').unwrap().1;
    assert_eq!((status, error_code(&reply)), (503, "replicas_behind"));
    assert!(message.contains(&format!(":{port} (")) && message.contains("--max-lora-rank"), "{message}");
    assert_eq!(unable.get("/health").0, 503);
    assert_eq!(error_code(&unable.try_post(GENERATE, &request(None)).1), "replica_behind");
    unable.wait_for_metric("verirow_replica_behind", &[], 1.0);
    let late = command(base.path(), &format!("{} --follow-updates --max-lora-rank 4", broadcasts.flag()));
    assert!(refusal(late).contains("--max-lora-rank"));

    able.update(&broadcasts.weights("step_1", &TinyModel::at_step(1)));
    able.post("/unload_lora_adapter", &json!({"lora_name": "wide"}));
    assert_eq!(unable.get("/health").0, 200);
    assert_eq!(served(&unable, None), served(&able, None));
}

#[test]
fn a_replica_that_was_frozen_past_an_update_never_answers_with_the_old_weights() {
    let base = TinyModel::random().save();
    let broadcasts = Broadcasts::new();
    let [awake, frozen] = [(); 2].map(|()| replica(base.path(), &broadcasts, ""));
    frozen.signal("STOP");
    awake.update(&broadcasts.weights("step_1", &TinyModel::at_step(1)));
    let wanted = served(&awake, None);
    // These requests wait in the socket, so the replica finds them as soon as it wakes.
    let early = [(); 4].map(|()| frozen.send_without_reading(GENERATE, &request(None)));
    frozen.signal("CONT");
    for client in early {
        let text = read_one_reply(client);
        assert!(text.contains("replica_behind") || text.contains("\"version\":\"step_1\""), "{text}");
    }
    wait_until("the replica to catch up", || frozen.get("/health").0 == 200);
    assert_eq!(served(&frozen, None), wanted);
}

/// Reads until the JSON of a reply has ended, since its connection may stay open.
fn read_one_reply(mut client: std::net::TcpStream) -> String {
    let mut text = String::new();
    let mut buffer = [0; 4096];
    while text.split_once("\r\n\r\n").is_none_or(|(_, body)| serde_json::from_str::<Value>(body).is_err()) {
        let count = std::io::Read::read(&mut client, &mut buffer).unwrap();
        assert!(count > 0, "{text}");
        text += std::str::from_utf8(&buffer[..count]).unwrap();
    }
    text
}

#[test]
fn a_record_that_is_lost_or_of_a_later_version_is_never_taken_for_the_base_weights() {
    let base = TinyModel::random().save();
    let broadcasts = Broadcasts::new();
    let server = replica(base.path(), &broadcasts, "");
    let update = broadcasts.weights("step_1", &TinyModel::at_step(1));
    server.update(&update);
    let record = broadcasts.folder(".verirow").join("record.json");
    std::fs::remove_file(&record).unwrap();
    wait_until("the replica to notice", || server.get("/health").0 == 503);
    server.update(&update);
    assert_eq!(server.get("/health").0, 200);

    std::fs::write(&record, "{\"version\": 2}").unwrap();
    let start = command(base.path(), &format!("{} --follow-updates", broadcasts.flag()));
    assert!(refusal(start).contains("it has version 2, and this server reads version 1"));
    assert!(refusal(command(base.path(), "--follow-updates")).contains("needs --updates-from"));
}

#[test]
fn a_request_that_names_its_fingerprint_gets_that_set_up_or_a_409() {
    let base = TinyModel::endless().save();
    let broadcasts = Broadcasts::new();
    let server = Server::start(base.path(), &format!("{} --kv-cache-tokens 200000", broadcasts.flag()));
    server.load_adapter("policy", &broadcasts.adapter("policy", &TinyAdapter::on_every_module(1, 4)));
    let [plain, adapted] =
        [None, Some("policy")].map(|model| server.post(GENERATE, &request(model))["system_fingerprint"].take());
    let messages = json!([{"role": "user", "content": "a"}]);
    let requests = [
        (GENERATE, request(None)),
        (COMPLETIONS, json!({"prompt": "a", "max_tokens": 1})),
        (CHAT, json!({"messages": messages, "max_tokens": 1})),
        (RESPONSES, json!({"input": "a", "max_output_tokens": 1})),
        (MESSAGES, json!({"messages": messages, "max_tokens": 1})),
        ("/v1/likelihoods", json!({"prompt": "a", "candidates": ["b"]})),
        ("/pooling", json!({"input": "a", "task": "embed"})),
    ];
    for (path, body) in requests {
        let status = |fields: Value| server.try_post(path, &merged(&body, fields)).0;
        assert_eq!(status(json!({"system_fingerprint": plain})), 200, "{path}");
        assert_eq!(status(json!({"system_fingerprint": adapted, "model": "policy"})), 200, "{path}");
        assert_eq!(status(json!({"system_fingerprint": adapted})), 409, "{path}");
    }
    let streamed = json!({"prompt": "a", "stream": true, "system_fingerprint": adapted});
    assert_eq!(server.try_post(COMPLETIONS, &streamed).0, 409);

    std::thread::scope(|scope| {
        let pinned = merged(&endless_rollout(&[97], 1), json!({"system_fingerprint": plain}));
        let server = &server;
        let reply = scope.spawn(move || server.try_post(GENERATE, &pinned));
        server.wait_for_tokens();
        server.update(&broadcasts.weights("step_1", &TinyModel::at_step(1)));
        let (status, reply) = reply.join().unwrap();
        assert_eq!((status, error_code(&reply)), (409, "fingerprint_mismatch"));
    });
}
