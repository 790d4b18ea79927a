//! Pauses, aborts, and resetting the cache.

use serde_json::{Value, json};

use crate::support::*;

const RUNNING: &str = "vllm:num_requests_running";
const WAITING: &str = "vllm:num_requests_waiting";

fn start() -> Server {
    let flags = format!("{} --kv-cache-tokens 200000", Broadcasts::new().flag());
    Server::start(TinyModel::endless().save().path(), &flags)
}

fn short() -> Value {
    json!({"prompt": "abcbbacab".repeat(4), "seed": 1, "logprobs": 1, "echo": true})
}

fn endless() -> Value {
    endless_rollout(&[97, 98], 1)
}

fn is_paused(server: &Server) -> bool {
    let is_paused = server.get("/is_paused").1 == r#"{"is_paused":true}"#;
    assert_eq!(server.metric("verirow_paused", &[]), f64::from(u8::from(is_paused)));
    is_paused
}

fn cached_tokens(server: &Server) -> Value {
    server.post(COMPLETIONS, &short())["usage"]["prompt_tokens_details"]["cached_tokens"].take()
}

#[test]
fn a_kept_pause_freezes_requests_and_queues_new_ones() {
    let server = start();
    let wanted = server.post(COMPLETIONS, &short());
    let pauses = [
        ("/pause?mode=keep&clear_cache=False", "", "/resume", 1.0),
        ("/pause?mode=keep", "", "/resume", 0.0),
        ("/pause_generation", r#"{"mode": "in_place"}"#, "/continue_generation", 1.0),
        ("/pause_generation", r#"{"mode": "retract"}"#, "/continue_generation", 0.0),
    ];
    std::thread::scope(|scope| {
        let rollout = scope.spawn(|| server.post(GENERATE, &endless()));
        for (pause, body, resume, running) in pauses {
            server.wait_for_tokens();
            (0..2).for_each(|_| assert_eq!(server.post_text(pause, body).0, 200));
            let generated = server.metric(GENERATED, &[]);
            let queued = scope.spawn(|| server.post(COMPLETIONS, &short()));
            server.wait_for_metric(WAITING, &[], 2.0 - running);
            assert!(is_paused(&server) && server.get("/health").0 == 200);
            assert_eq!(
                [server.metric(RUNNING, &[]), server.metric(GENERATED, &[])],
                [running, generated],
                "{pause} {body}"
            );
            (0..2).for_each(|_| drop(server.order(resume)));
            assert!(!is_paused(&server));
            assert_eq!(bits(&queued.join().unwrap()), bits(&wanted));
        }
        server.order("/abort_requests");
        let choice = rollout.join().unwrap()["choices"][0].take();
        let tokens = [vec![97, 98], ids(&choice["token_ids"])].concat();
        assert_eq!(server.scores(None, &tokens)[1..], sampled_logprobs(&choice));
    });
}

#[test]
fn the_other_pauses_abort_or_finish_requests_and_refuse_new_ones() {
    let server = start();
    let refuses = || {
        for stream in [false, true] {
            let (status, reply) = server.try_post(COMPLETIONS, &merged(&short(), json!({"stream": stream})));
            assert_eq!((status, &reply["error"]["code"]), (429, &json!("paused")));
        }
    };
    std::thread::scope(|scope| {
        let rollout = scope.spawn(|| server.post(GENERATE, &endless()));
        server.wait_for_tokens();
        assert_eq!(server.order("/pause"), json!({"status": "paused"}));
        assert_eq!(rollout.join().unwrap()["choices"][0]["finish_reason"], "abort");
        refuses();
        assert_eq!(server.order("/resume"), json!({"status": "resumed"}));

        let client = server.send_without_reading(GENERATE, &endless());
        server.wait_for_tokens();
        let waiting = scope.spawn(|| server.order("/pause?mode=wait"));
        wait_until("the pause", || server.metric("verirow_paused", &[]) == 1.0);
        refuses();
        server.wait_for_tokens();
        assert!(!waiting.is_finished());
        drop(client);
        assert_eq!(waiting.join().unwrap(), json!({"status": "paused"}));
    });
    let (status, reply) = server.try_post("/pause?mode=nap", &json!({}));
    assert_eq!((status, &reply["error"]["param"]), (400, &json!("mode")));
}

#[test]
fn an_abort_ends_only_the_requests_that_it_names_even_before_they_start() {
    let server = start();
    server.order("/pause?mode=keep");
    std::thread::scope(|scope| {
        let named = scope.spawn(|| server.post(GENERATE, &merged(&endless(), json!({"request_id": "first"}))));
        let scoring =
            scope.spawn(|| server.post(COMPLETIONS, &merged(&short(), json!({"n": 2, "prompt_logprobs": 1}))));
        let chat = scope.spawn(|| server.stream(CHAT, &json!({"messages": [{"role": "user", "content": "a"}]})));
        server.wait_for_metric(WAITING, &[], 4.0);
        assert_eq!(server.post("/abort_requests", &json!({"request_ids": ["first", "unknown"]}))["aborted"], 1);
        let choice = named.join().unwrap()["choices"][0].take();
        assert_eq!((&choice["token_ids"], &choice["finish_reason"]), (&json!([]), &json!("abort")));
        server.wait_for_metric(WAITING, &[], 3.0);
        assert_eq!(server.post("/abort_requests", &json!({"request_ids": []}))["aborted"], 2);
        let choice = scoring.join().unwrap()["choices"][1].take();
        assert!(choice["finish_reason"] == "abort" && choice["text"] == "" && choice["prompt_logprobs"].is_null());
        assert_eq!(chat.join().unwrap().last().unwrap()["choices"][0]["finish_reason"], "abort");
    });
}

#[test]
fn resetting_the_cache_always_succeeds() {
    let server = start();
    let _client = server.send_without_reading(GENERATE, &endless());
    server.wait_for_tokens();
    assert_eq!(cached_tokens(&server), 0);
    for path in ["/reset_prefix_cache", "/reset_prefix_cache?reset_running_requests=true", "/flush_cache"] {
        assert_eq!(cached_tokens(&server), 32);
        assert_eq!(server.order(path), json!({"success": true}));
        assert_eq!(cached_tokens(&server), 0);
    }
    assert_eq!(server.get("/flush_cache").0, 200);
    assert_eq!(cached_tokens(&server), 0);
}

#[test]
fn a_paused_server_finishes_its_requests_on_sigterm() {
    let mut server = start();
    let wanted = server.post(COMPLETIONS, &short());
    server.order("/pause?mode=keep");
    std::thread::scope(|scope| {
        let queued = scope.spawn(|| server.post(COMPLETIONS, &short()));
        server.wait_for_metric(WAITING, &[], 1.0);
        server.signal("TERM");
        assert_eq!(bits(&queued.join().unwrap()), bits(&wanted));
    });
    assert_eq!(server.exit_code(), Some(0));
}
