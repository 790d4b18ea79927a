//! Tests `--quantization`, `--kv-cache-dtype` and `--precision` against the f64 forward pass.

use serde_json::json;

use crate::support::*;

/// Returns the mean distance of a server's logprobs from the model's, and the server's fingerprint.
fn distance(server: &Server, model: &TinyModel) -> (f64, String) {
    let tokens = byte_ids(&"abcbbacab cab".repeat(6));
    let reply = server.post(COMPLETIONS, &json!({"prompt": tokens, "echo": true, "logprobs": 0, "max_tokens": 0}));
    let served = &list(&reply["choices"][0]["logprobs"]["token_logprobs"])[1..];
    let rows = model.logits(&tokens);
    let error = |at: usize| {
        (served[at].as_f64().unwrap() - log_softmax(&rows[at][..VOCABULARY])[tokens[at + 1] as usize]).abs()
    };
    ((0..served.len()).map(error).sum::<f64>() / served.len() as f64, reply["system_fingerprint"].to_string())
}

#[test]
fn each_choice_costs_what_its_bits_imply_and_is_named() {
    let model = TinyModel::random();
    let folder = model.save();
    let cases = [
        ("", "cpu-kvf32", "float32", 0.0..1e-5),
        ("--kv-cache-dtype f16", "cpu-kvf16", "float16", 1e-5..2e-3),
        ("--kv-cache-dtype i16", "cpu-kvi16", "int16", 1e-6..3e-4),
        ("--precision fast", "cpu-kvi16-fast", "int16", 1e-5..5e-4),
        ("--precision fast --kv-cache-dtype f32", "cpu-kvf32-fast", "float32", 1e-5..5e-4),
        ("--quantization q8_0", "q8_0-kvf32", "float32", 2e-3..3e-2),
        ("--quantization q8_0 --precision fast", "q8_0-kvi16-fast", "int16", 2e-3..5e-2),
        ("--quantization q4_0", "q4_0-kvf32", "float32", 3e-2..0.5),
    ];
    for (flags, label, cache_dtype, range) in cases {
        let server = Server::start(folder.path(), flags);
        let (distance, fingerprint) = distance(&server, &model);
        assert!(range.contains(&distance) && fingerprint.contains(label), "{flags}: {distance}, {fingerprint}");
        assert_eq!(server.metric("vllm:cache_config_info", &[cache_dtype]), 1.0);
    }
}
