//! A request that was admitted finishes: when memory is short, its sequences wait.

use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::*;

const MASKS: &str = "--logprobs-mode processed --return-sampling-mask";
const MEMORY: &str = "verirow_tenant_memory_bytes";
const PREEMPTIONS: &str = "vllm:num_preemptions_total";

/// Every row of its reply lists the whole vocabulary.
fn rollout(seed: u64, max_tokens: usize) -> Value {
    let params = json!({"seed": seed, "max_tokens": max_tokens, "ignore_eos": true, "logprobs": 1});
    json!({"token_ids": [97, 98], "sampling_params": params})
}

fn compact_rollout(seed: u64, max_tokens: usize, choices: usize) -> Value {
    let mut body = rollout(seed, max_tokens);
    body["sampling_params"]["n"] = choices.into();
    body["sampling_params"]["extra_args"] = json!({"prl_compact_logprobs": true, "prl_packed_logprobs": true});
    body
}

fn assert_whole_stream(client: TcpStream) {
    let text = read_to_end(client);
    assert!(text.contains("\"length\"") && text.contains("[DONE]") && !text.contains("\"error\""), "{text:.500}");
}

#[test]
fn rollouts_that_outgrow_the_memory_all_finish_with_the_bits_that_they_get_alone() {
    const LIMIT: f64 = (4 << 20) as f64;
    let folder = TinyModel::endless().save();
    let broadcasts = Broadcasts::new();
    // Together the replies take about 15 MB.
    let bodies: Vec<_> = (0..12).map(|seed| compact_rollout(seed, 300, 1 + seed as usize % 3)).collect();
    let roomy = Server::start(folder.path(), MASKS);
    let alone: Vec<_> = bodies.iter().map(|body| bits(&roomy.post(GENERATE, body))).collect();
    for flags in ["--plan-ahead off", "--plan-ahead on --kv-cache-tokens 1024 --draft-tokens 3"] {
        let flags = format!("{MASKS} --tenant-memory-mib 4 {flags} {}", broadcasts.flag());
        let server = Server::start(folder.path(), &flags);
        let replies = server.admit_together(24, || server.post_together(GENERATE, &bodies));
        assert!(replies.iter().map(bits).eq(alone.iter().cloned()));
        assert!(server.metric(PREEMPTIONS, &[]) > 0.0, "no sequence had to wait");
        // Beside the limit, each request has its connection's buffers, and the oldest has the headroom.
        let peak = server.metric("verirow_tenant_memory_peak_bytes", &[]);
        assert!(peak < LIMIT + 12.0 * 250e3 + 2.5e6, "{peak}");
        server.wait_for_metric(MEMORY, &[], 0.0);
    }
}

#[test]
fn a_tenant_that_reads_nothing_stalls_only_itself_and_goes_on_when_it_reads() {
    let folder = TinyModel::endless().save();
    let tenants = folder.path().join("tenants.toml");
    let file = "tenant = [{ name = 'slow', keys = ['slow'] }, { name = 'other', keys = ['other'] }]";
    std::fs::write(&tenants, file).unwrap();
    let flags = format!("{MASKS} --tenants {} --tenant-memory-mib 2 --client-timeout 600", tenants.display());
    let mut server = Server::start(folder.path(), &flags);
    server.key = Some("slow");
    let mut body = merged(&rollout(1, 500), json!({"stream": true}));
    body["sampling_params"]["n"] = 8.into();
    let unread = server.send_without_reading(GENERATE, &body);
    server.wait_until(PREEMPTIONS, &[], |count| count > 0.0);
    server.wait_for_metric("vllm:num_requests_running", &[], 0.0);
    assert!(server.metric("vllm:num_requests_waiting", &[]) > 0.0);
    assert_eq!(server.metric("vllm:kv_cache_usage_perc", &[]), 0.0);

    server.key = Some("other");
    server.post(GENERATE, &compact_rollout(2, 400, 2));
    assert_whole_stream(unread);
    assert_eq!(server.metric("vllm:generation_tokens_total", &[]), 8.0 * 500.0 + 800.0);
}

#[test]
fn a_reply_waits_past_the_client_timeout_while_its_tenant_gets_on_with_another() {
    let folder = TinyModel::endless().save();
    let server = Server::start(folder.path(), &format!("{MASKS} --client-timeout 2"));
    let long = json!({"prompt": "abc", "max_tokens": 199_000, "ignore_eos": true});
    let earlier = server.send_without_reading(COMPLETIONS, &long);
    server.wait_for_metric("vllm:num_requests_running", &[], 1.0);
    let later = server.send_without_reading(GENERATE, &merged(&rollout(1, 600), json!({"stream": true})));
    server.wait_for_metric("vllm:request_success_total", &["length"], 1.0);
    // This connection sends no head, so its end shows that the timeout has passed for the unread reply too.
    assert_eq!(read_to_end(server.send_raw("")), "");
    assert_whole_stream(later);
    drop(earlier);
}

#[test]
fn a_reply_that_might_not_fit_is_refused_before_its_first_token_but_may_be_streamed() {
    let folder = TinyModel::endless().save();
    let server = Server::start(folder.path(), MASKS);
    // Without `max_tokens`, these choices may take over a terabyte.
    let body = json!({"token_ids": [97], "sampling_params": {"n": 4096, "logprobs": 1, "stop_token_ids": Vec::from_iter(0..256)}});
    let (status, reply) = server.try_post(GENERATE, &body);
    assert_eq!((status, &reply["error"]["code"]), (413, &json!("request_too_large")));
    assert!(reply["error"]["message"].as_str().unwrap().contains("max_tokens"), "{reply}");
    assert_eq!(server.metric("vllm:generation_tokens_total", &[]), 0.0);
    let chunks = server.stream(GENERATE, &body);
    assert_eq!(chunks.iter().filter(|chunk| chunk["choices"][0]["finish_reason"] == "stop").count(), 4096);
}

#[test]
fn a_limit_on_logprobs_refuses_before_the_first_token_or_not_at_all() {
    let folder = TinyModel::endless().save();
    let server = Server::start(folder.path(), &format!("{MASKS} --max-logprob-cells 3000"));
    let mut open_ended = rollout(1, 0);
    open_ended["sampling_params"]["max_tokens"] = Value::Null;
    open_ended["sampling_params"]["top_k"] = 2.into();
    for body in [rollout(1, 12), open_ended] {
        let (status, reply) = server.try_post(GENERATE, &body);
        assert_eq!((status, &reply["error"]["code"]), (400, &json!("too_many_logprobs")));
    }
    assert_eq!(server.metric("vllm:generation_tokens_total", &[]), 0.0);
    assert_eq!(list(&server.post(GENERATE, &rollout(1, 11))["choices"][0]["sampling_mask"]).len(), 11);
}
