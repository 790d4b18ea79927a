//! Clients that leave, and requests that fail.

use serde_json::json;

use crate::support::*;

#[test]
fn a_client_that_leaves_is_cancelled_streamed_or_not() {
    let mut model = TinyModel::random();
    model.config["max_position_embeddings"] = 200_000.into();
    let folder = model.save();
    let server = Server::start(folder.path(), "--kv-cache-tokens 200000");
    for (round, stream) in [false, true].into_iter().enumerate() {
        // Far more than the test waits for.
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
    // These reuse the pages that held NaN.
    assert_eq!(bits(&server.post(COMPLETIONS, &healthy)), bits(&alone));
}
