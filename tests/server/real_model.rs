//! Tests SmolLM2-135M-Instruct against transformers. The first run downloads the model (270 MB).

use serde_json::{Value, json};

use crate::families::read_json;
use crate::support::*;

#[test]
fn greedy_text_and_logprobs_match_transformers() {
    let fixture: Value = serde_json::from_str(include_str!("../fixtures/smollm2.json")).unwrap();
    let dumps = tempfile::tempdir().unwrap();
    let mut start = command(fixture["model"].as_str().unwrap(), "--draft-tokens 4 --dump-logits");
    start.arg(dumps.path());
    let server = Server::spawn(start);
    if cfg!(target_os = "linux") {
        const WEIGHT_BYTES: u64 = 269_030_016;
        let resident = server.memory("VmRSS");
        assert!((WEIGHT_BYTES..=WEIGHT_BYTES * 5 / 4).contains(&resident), "{resident} bytes are resident");
    }

    let cases: Vec<&Value> = fixture["cases"].as_object().unwrap().values().collect();
    assert!(cases.iter().any(|case| case["prompt_tokens"].as_u64() > Some(1000)));
    let base = json!({"temperature": 0, "max_tokens": fixture["new_tokens"], "logprobs": true, "top_logprobs": 20});
    let requests: Vec<Value> = cases.iter().map(|case| merged(&base, json!({"messages": case["messages"]}))).collect();
    let mut worst = 0.0_f64;
    let mut worst_relative = 0.0_f64;
    for (case, reply) in cases.iter().zip(server.post_together(CHAT, &requests)) {
        assert_eq!(reply["choices"][0]["message"]["content"], case["text"]);
        assert_eq!(reply["usage"]["prompt_tokens"], case["prompt_tokens"]);
        let entries = entries(&reply["choices"][0]);
        let dump = Dump::read(dumps.path(), &reply, 0);
        assert_eq!(entries.len(), list(&case["top_ids"]).len());
        for (position, entry) in entries.into_iter().enumerate() {
            assert_eq!(entry["token_id"], case["top_ids"][position][0]);
            let listed = list(&entry["top_logprobs"]).iter().chain([entry]);
            let served: Vec<_> = listed
                .map(|top| (top["token_id"].as_u64().unwrap() as u32, top["logprob"].as_f64().unwrap()))
                .collect();
            for (id, wanted) in ids(&case["top_ids"][position]).into_iter().zip(floats(&case["top_logprobs"][position]))
            {
                worst = worst.max((served.iter().find(|(listed, _)| *listed == id).unwrap().1 - wanted).abs());
            }
            let exact = log_softmax(&dump.rows[position]);
            for (id, value) in served {
                worst_relative = worst_relative.max((value - exact[id as usize]).abs() / value.abs().max(1.0));
            }
        }
    }
    println!("{worst:e} nats from transformers, {worst_relative:e} from an f64 softmax of the dumped rows");
    assert!(worst < 2e-4 && worst_relative < 1e-6);
    assert!(server.metric("vllm:spec_decode_num_accepted_tokens_total", &[]) > 0.0);
}

#[test]
fn fast_precision_is_within_a_millionth_of_a_nat_of_exact() {
    let fixture: Value = serde_json::from_str(include_str!("../fixtures/smollm2.json")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let model = fixture["model"].as_str().unwrap();
    // A server's start has the time for a download.
    drop(Server::start(model, ""));
    let licence = concat!(env!("CARGO_MANIFEST_DIR"), "/LICENSE");
    let text = json!({"text": std::fs::read_to_string(licence).unwrap()});
    std::fs::write(folder.path().join("texts.jsonl"), text.to_string()).unwrap();
    let mut compare = std::process::Command::new(env!("CARGO_BIN_EXE_verirow"));
    compare.current_dir(folder.path()).args(["compare", "texts.jsonl", "--reference", model, "--candidate", model]);
    assert!(output_of(compare.args(["--precision", "fast"])).status.success());
    let summary = read_json(folder.path().join("comparison/summary.json"));
    let divergence = summary["kl"]["mean"].as_f64().unwrap();
    assert!(summary["tokens"].as_u64() > Some(200) && (1e-8..1e-6).contains(&divergence), "{summary}");
}
