//! Tests clients that leave or stall, requests that fail, and signals.

use serde_json::json;

use crate::support::*;

#[test]
fn a_client_that_leaves_is_cancelled_streamed_or_not() {
    let folder = TinyModel::endless().save();
    let server = Server::start(folder.path(), "--kv-cache-tokens 200000");
    for (round, stream) in [false, true].into_iter().enumerate() {
        // The request asks for far more tokens than the test waits for.
        let body = json!({"prompt": "abc", "max_tokens": 199_000, "n": 2, "ignore_eos": true, "stream": stream});
        let client = server.send_without_reading(COMPLETIONS, &body);
        server.wait_for_metric("vllm:num_requests_running", &[], 2.0);
        // The first client reads nothing, and holds nobody up.
        server.post(COMPLETIONS, &json!({"prompt": "abc"}));
        drop(client);
        server.wait_for_metric("vllm:request_success_total", &["abort"], 2.0 * (round + 1) as f64);
        server.wait_for_metric("vllm:kv_cache_usage_perc", &[], 0.0);
    }
}

#[test]
fn a_row_with_nan_fails_its_own_request_only() {
    let mut model = TinyModel::random();
    model.tensors.get_mut("model.embed_tokens.weight").unwrap()[usize::from(b'!')][3] = f32::NAN;
    let folder = model.save();
    let server = Server::start(folder.path(), "--kv-cache-tokens 512 --no-prefix-cache");
    let healthy =
        json!({"prompt": "abcab", "max_tokens": 400, "logprobs": 2, "seed": 1, "allowed_token_ids": [97, 98, 99]});
    let poisoned = json!({"prompt": "abc!abcabcabcabcabc", "logprobs": 2});
    let alone = server.post(COMPLETIONS, &healthy);
    std::thread::scope(|scope| {
        let neighbour = scope.spawn(|| server.post(COMPLETIONS, &healthy));
        while !neighbour.is_finished() {
            let (status, reply) = server.try_post(COMPLETIONS, &poisoned);
            assert!(status == 500 && reply["error"]["message"].as_str().unwrap().contains("not finite"), "{reply}");
        }
        assert_eq!(bits(&neighbour.join().unwrap()), bits(&alone));
    });
    assert_eq!(server.stream(COMPLETIONS, &poisoned)[0]["error"]["type"], "server_error");
    // This request reuses the pages that held NaN.
    assert_eq!(bits(&server.post(COMPLETIONS, &healthy)), bits(&alone));
}

#[test]
fn a_client_that_trickles_or_stops_reading_times_out_and_delays_nobody() {
    let folder = TinyModel::endless().save();
    let server = Server::start(folder.path(), "--client-timeout 2");
    let silent = server.send_raw("");
    let mut second_head = server.send_raw("GET /health HTTP/1.1\r\n\r\n");
    second_head.peek(&mut [0]).expect("the first reply comes");
    std::io::Write::write_all(&mut second_head, b"GET /hea").unwrap();
    let half_body = server.send_raw("POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{");
    let params = json!({"max_tokens": 199_000, "ignore_eos": true, "logprobs": 265, "n": 4});
    let stalled =
        server.send_without_reading(GENERATE, &json!({"token_ids": [97], "sampling_params": params, "stream": true}));
    server.post(COMPLETIONS, &json!({"prompt": "abc"}));

    assert_eq!(read_to_end(silent), "");
    assert_eq!(read_to_end(second_head).matches("HTTP/1.1").count(), 1);
    let refusal = read_to_end(half_body);
    assert!(refusal.starts_with("HTTP/1.1 408") && refusal.contains("--client-timeout"), "{refusal}");
    server.wait_for_metric("vllm:request_success_total", &["abort"], 4.0);
    server.wait_for_metric("verirow_client_timeouts_total", &[], 4.0);
    assert!(!read_to_end(stalled).contains("[DONE]"));
}

#[test]
fn a_stop_signal_turns_readiness_off_and_finishes_what_was_accepted() {
    let folder = TinyModel::random().save();
    for name in ["TERM", "INT"] {
        let mut server = Server::start(folder.path(), "--shutdown-grace 1000");
        let body = json!({"prompt": "abc", "max_tokens": 400, "ignore_eos": true}).to_string();
        let head =
            format!("POST {COMPLETIONS} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
        // The request's body is held back, so that the request can't finish before the signal.
        let mut accepted = server.send_raw(&format!("GET /v1/models HTTP/1.1\r\n\r\n{head}"));
        accepted.peek(&mut [0]).expect("the first reply comes");
        server.signal(name);
        wait_until("/health to turn unready", || server.get("/health").0 != 200);
        let (status, reply) = server.try_post(COMPLETIONS, &json!({"prompt": "abc"}));
        assert_eq!((status, &reply["error"]["code"]), (503, &json!("shutting_down")));
        std::io::Write::write_all(&mut accepted, body.as_bytes()).unwrap();
        assert!(read_to_end(accepted).contains("\"completion_tokens\":400"));
        assert_eq!(server.exit_code(), Some(0));
    }
}

#[test]
fn requests_that_outlast_the_grace_period_are_told_so() {
    let folder = TinyModel::endless().save();
    let mut server = Server::start(folder.path(), "--shutdown-grace 1");
    let body = |stream| json!({"prompt": "abc", "max_tokens": 199_000, "ignore_eos": true, "stream": stream});
    let [whole, streamed] = [false, true].map(|stream| server.send_without_reading(COMPLETIONS, &body(stream)));
    server.wait_for_metric("vllm:num_requests_running", &[], 2.0);
    server.signal("TERM");
    let streamed = read_to_end(streamed);
    let whole = read_to_end(whole);
    assert!(whole.starts_with("HTTP/1.1 503") && whole.contains("shutting_down"), "{whole}");
    assert!(streamed.contains("shutting_down") && streamed.contains("[DONE]"));
    assert_eq!(server.exit_code(), Some(0));
}
