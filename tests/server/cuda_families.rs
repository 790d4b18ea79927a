//! Every family and every type of weights on `--device cuda`.

use serde_json::{Value, json};

use crate::cuda::{EXACT, NATS, distance};
use crate::families::{fixture, read_json};
use crate::family_bits::check_family;
use crate::support::*;

fn scores(server: &Server, tokens: &Value) -> Value {
    let reply = server.post(COMPLETIONS, &json!({"prompt": tokens, "echo": true, "logprobs": 0, "max_tokens": 0}));
    json!(list(&reply["choices"][0]["logprobs"]["token_logprobs"])[1..])
}

#[test]
fn each_family_matches_transformers() {
    for (name, case) in read_json(fixture("expected.json"))["cases"].as_object().unwrap() {
        if name.ends_with("fp8") {
            assert!(refusal(command(fixture(name), EXACT)).contains("no kernels for f32 or FP8 weights"));
            continue;
        }
        if ["gpt2", "gpt_neox"].contains(&name.as_str()) {
            assert!(refusal(command(fixture(name), EXACT)).contains("no kernels for LayerNorm"));
            continue;
        }
        if name == "mistral3-multimodal" {
            assert!(refusal(command(fixture(name), EXACT)).contains("`llama_4_scaling_beta`; --max-model-len 24"));
            let server = Server::start(fixture(name), &format!("{EXACT} --max-model-len 24"));
            let served = scores(&server, &json!(list(&case["token_ids"])[..23]));
            assert!(distance(&served, &json!(list(&case["logprobs"])[..22])) < NATS);
            continue;
        }
        let distance = distance(&scores(&Server::start(fixture(name), EXACT), &case["token_ids"]), &case["logprobs"]);
        println!("{name}: {distance:.1e} nats");
        assert!(distance < NATS, "{name}");
    }
}

/// Rounds a block of weights as GGUF's converters do.
fn round_block(block: &mut [f32], bits: u32) {
    let largest = block.iter().copied().fold(0.0, |a: f32, b| if b.abs() > a.abs() { b } else { a });
    let scale = if bits == 8 { largest.abs() / 127.0 } else { largest / -8.0 };
    for value in block.iter_mut().filter(|_| scale != 0.0) {
        let steps = *value * (1.0 / scale);
        let code = if bits == 8 { steps.round() } else { (steps + 8.5).floor().min(15.0) - 8.0 };
        *value = code * half::f16::from_f32(scale).to_f32();
    }
}

/// The GPU rounds each quantized weight to an f16, which moves the logprobs far less than quantizing does.
#[test]
fn quantized_weights_give_the_logprobs_of_their_values() {
    let folder = TinyModel::random().save();
    let prompt = byte_ids("abcbbacabccabacbbcab");
    let wanted = |model: TinyModel| {
        let rows = model.deciding_rows(&prompt[..1], &prompt[1..]);
        json!(Vec::from_iter(
            rows.iter().zip(&prompt[1..]).map(|(row, &id)| log_softmax(&row[..VOCABULARY])[id as usize])
        ))
    };
    for bits in [8, 4] {
        let mut rounded = TinyModel::random();
        for rows in rounded.tensors.values_mut().filter(|rows| rows.len() > 1) {
            // The embedding and the head keep 8 bits.
            let bits = if rows.len() == STRIDE { 8 } else { bits };
            rows.iter_mut().flat_map(|row| row.chunks_mut(32)).for_each(|block| round_block(block, bits));
        }
        let served =
            scores(&Server::start(folder.path(), &format!("{EXACT} --quantization q{bits}_0")), &json!(prompt));
        let [apart, moved] = [rounded, TinyModel::random()].map(|model| distance(&served, &wanted(model)));
        println!("q{bits}_0: {apart:.1e} nats from its weights, and {moved:.1e} from those before quantizing");
        assert!(apart < 0.01 && apart < moved / 5.0);
    }
}

/// Their routers are f32, and gpt-oss has its experts as MXFP4.
#[test]
fn gguf_files_match_transformers() {
    let expected = read_json(fixture("expected.json"));
    for name in ["qwen3_5_moe-multimodal", "gpt_oss-mxfp4"] {
        let case = &expected["cases"][name];
        let file = fixtures().join(format!("gguf/{name}.gguf"));
        let distance = distance(&scores(&Server::start(file, EXACT), &case["token_ids"]), &case["logprobs"]);
        assert!(distance < NATS, "{name}: {distance}");
    }
}

#[test]
fn the_fast_precision_has_its_own_fingerprint_and_stays_near() {
    let case = read_json(fixture("expected.json"))["cases"]["qwen3"].take();
    let servers =
        ["exact", "fast"].map(|precision| Server::start(fixture("qwen3"), &format!("{EXACT} --precision {precision}")));
    let [exact, fast] =
        servers.each_ref().map(|server| distance(&scores(server, &case["token_ids"]), &case["logprobs"]));
    assert!(exact < fast && fast < 0.03, "{exact} and {fast}");
    let [exact, fast] =
        servers.map(|server| server.post(COMPLETIONS, &json!({"prompt": "a"}))["system_fingerprint"].to_string());
    assert!(exact.contains("-n2-cuda_sm") && fast == exact.replace("kvf32", "kvf32-fast"), "{exact} and {fast}");
}

#[test]
fn the_opening_of_a_pass_is_a_graph_of_its_own() {
    let server = Server::start(fixture("gemma4"), &format!("{EXACT} --speculation off"));
    let request = json!({"prompt": [5], "max_tokens": 8, "ignore_eos": true});
    let [warm, replayed] = [(); 2].map(|()| {
        server.post(COMPLETIONS, &request);
        server.metric("verirow_device_graph_replays_total", &[])
    });
    assert_eq!(replayed - warm, 2.0 * 8.0);
}

/// These four have every kind of block among them.
#[test]
fn a_hybrid_with_experts_keeps_its_bits() {
    check_family("qwen3_5_moe-multimodal", "--device cuda", &[]);
}

#[test]
fn windows_sinks_and_mxfp4_keep_their_bits() {
    check_family("gpt_oss-mxfp4", "--device cuda", &[]);
}

#[test]
fn shared_keys_and_layer_inputs_keep_their_bits() {
    check_family("gemma4", "--device cuda --precision fast", &[]);
}

#[test]
fn both_sets_of_kernels_give_the_same_bits() {
    check_family("llama3", "--device cuda --kv-cache-dtype f32", &["--cuda-kernels portable".to_owned()]);
}
