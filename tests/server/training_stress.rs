//! Updates, adapter swaps, pauses, aborts, cancels and drafts all at once. Every logprob must be that of its version.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use verirow::rollout::weight_versions;

use crate::planning_ahead::{AHEAD, PLANNED_AHEAD};
use crate::support::*;

const VERSIONS: u64 = 3;
const ADAPTERS: u64 = 3;
const CLIENTS: u64 = 5;
const ORDERS: usize = 60;

fn adapter(number: u64) -> TinyAdapter {
    TinyAdapter::on_every_module(number, 4)
}

fn roll_out(server: &Server, random: &mut ChaCha8Rng) -> Option<(Vec<u32>, Value)> {
    let prompt = byte_ids(&"abcbbacab".repeat(12)[..random.random_range(2..100)]);
    let params = json!({
        "seed": random.random::<u32>(), "n": random.random_range(1..4), "max_tokens": random.random_range(0..250),
        "logprobs": 0, "logprobs_mode": "raw", "prompt_logprobs": 0, "ignore_eos": true,
    });
    let body =
        json!({"model": random.random_bool(0.5).then_some("policy"), "token_ids": prompt, "sampling_params": params});
    if random.random_bool(0.2) {
        let _leaving = server.send_without_reading(GENERATE, &body);
        server.get("/health");
        return None;
    }
    Some((prompt, server.post(GENERATE, &body)))
}

fn give_orders(server: &Server, broadcasts: &Broadcasts, random: &mut ChaCha8Rng) {
    for _ in 0..ORDERS {
        server.wait_for_tokens();
        match random.random_range(0..10) {
            0 => drop(server.order("/abort_requests")),
            1 => drop(server.order("/reset_prefix_cache")),
            2..5 => {
                server.load_adapter("policy", &broadcasts.adapter("policy", &adapter(random.random_range(0..ADAPTERS))))
            }
            kind => {
                server.order(if kind < 8 { "/pause?mode=keep&clear_cache=false" } else { "/resume" });
                server.update(&broadcasts.folder(&random.random_range(0..VERSIONS).to_string()));
                server.order("/resume");
            }
        }
    }
}

#[test]
fn every_logprob_is_that_of_its_named_version() {
    check_versions("");
}

#[test]
fn so_it_is_when_steps_are_planned_ahead() {
    assert!(check_versions(AHEAD).metric(PLANNED_AHEAD, &[]) > ORDERS as f64);
}

fn check_versions(planning: &str) -> Server {
    let broadcasts = Broadcasts::new();
    let folders = Vec::from_iter((0..VERSIONS).map(|step| TinyModel::at_step(step).save()));
    let flags = "--max-model-len 400 --kv-cache-tokens 1200 --max-batch-tokens 48 --draft-model self --draft-tokens 3";
    let server = Server::start(folders[0].path(), &format!("{} {flags} {planning}", broadcasts.flag()));
    (0..VERSIONS)
        .rev()
        .for_each(|step| server.update(&broadcasts.weights(&step.to_string(), &TinyModel::at_step(step))));
    server.load_adapter("policy", &broadcasts.adapter("policy", &adapter(0)));
    let is_over = AtomicBool::new(false);
    let replies: Vec<_> = std::thread::scope(|scope| {
        let client = |seed| {
            let server = &server;
            let is_over = &is_over;
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            let rollouts = std::iter::repeat_with(move || roll_out(server, &mut random));
            scope.spawn(|| Vec::from_iter(rollouts.take_while(|_| !is_over.load(Ordering::Relaxed)).flatten()))
        };
        let clients = Vec::from_iter((0..CLIENTS).map(client));
        let orders = scope.spawn(|| give_orders(&server, &broadcasts, &mut ChaCha8Rng::seed_from_u64(CLIENTS))).join();
        is_over.store(true, Ordering::Relaxed);
        orders.unwrap();
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    });

    // The judges are never updated. Each fingerprint names one of them, and one of its adapters or none.
    let names = Vec::from_iter((0..ADAPTERS).map(|number| format!("lora{number}")));
    let modules = (0..)
        .zip(&names)
        .map(|(number, name)| format!("{name}={}", broadcasts.adapter(name, &adapter(number)).display()));
    let flags = format!("--max-model-len 400 --no-prefix-cache --lora-modules {}", Vec::from_iter(modules).join(" "));
    let judges = Vec::from_iter(folders.iter().map(|folder| Server::start(folder.path(), &flags)));
    let mut named = HashMap::new();
    for (step, judge) in judges.iter().enumerate() {
        for model in names.iter().map(|name| Some(name.as_str())).chain([None]) {
            let reply = judge.post(COMPLETIONS, &json!({"model": model, "prompt": "a", "max_tokens": 0}));
            named.insert(reply["system_fingerprint"].clone(), (step, model));
        }
    }
    let mut mixed = 0;
    let mut seen = HashSet::new();
    for (prompt, reply) in &replies {
        for choice in list(&reply["choices"]) {
            let tokens = [prompt.clone(), ids(&choice["token_ids"])].concat();
            let logprobs = sampled_logprobs(choice);
            for (index, span) in weight_versions(choice).unwrap().into_iter().enumerate() {
                let (step, model) =
                    named[choice["system_fingerprints"].get(index).unwrap_or(&reply["system_fingerprint"])];
                let (of_weights, of_adapter) = span.version.split_once('+').unwrap_or((&span.version, ""));
                assert_eq!(of_weights, step.to_string());
                assert_eq!([model.is_some(), of_adapter.starts_with("policy@")], [reply["model"] == "policy"; 2]);
                let scores = judges[step].scores(model, &tokens[..prompt.len() + span.tokens.end]);
                assert_eq!(scores[prompt.len() - 1..][span.tokens.clone()], logprobs[span.tokens]);
                if index == 0 && choice["index"] == 0 && !reply["prompt_logprobs"].is_null() {
                    let rows = list(&reply["prompt_logprobs"]).iter().zip(prompt).skip(1);
                    let of_prompt = rows.map(|(row, id)| row[id.to_string()]["logprob"].as_f64().unwrap());
                    assert_eq!(Vec::from_iter(of_prompt), scores[..prompt.len() - 1]);
                }
                mixed += usize::from(index > 0);
                seen.insert((step, model));
            }
        }
    }
    println!("{} replies, {mixed} changes of version within one, {} sets of weights", replies.len(), seen.len());
    let of_drafts = ["accepted", "rejected"].map(|outcome| server.metric("verirow_draft_tokens_total", &[outcome]));
    assert!(mixed > 0 && seen.len() > 4 && of_drafts[0] > 0.0 && of_drafts[1] > 0.0);
    server.wait_for_metric("vllm:kv_cache_usage_perc", &[], 0.0);
    server
}
