//! Published quantized formats, on the tiny checkpoints that each format's own library wrote.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::families::{changed_checkpoint, check_logprobs, read_json};
use crate::support::*;

fn fixture(name: &str) -> PathBuf {
    fixtures().join("quantized").join(name)
}

#[test]
fn each_format_matches_its_librarys_weights() {
    check_logprobs(&fixture(""));
}

#[test]
fn batches_drafts_and_instruction_sets_change_no_bit() {
    let request = json!({"prompt": "a cat sat on the mat", "n": 11, "max_tokens": 20, "seed": 1, "logprobs": 1, "ignore_eos": true});
    for name in ["gptq-desc-act", "ct-nvfp4", "ct-moe"] {
        let served = |flags| bits(&Server::start(fixture(name), flags).post(COMPLETIONS, &request));
        let one_row_at_a_time = served("--max-batch-tokens 1 --cpu-kernels portable --speculation off");
        assert_eq!(served("--threads 3 --draft-model self --draft-tokens 2"), one_row_at_a_time, "{name}");
    }
}

#[test]
fn a_setting_that_we_dont_compute_is_refused_by_name() {
    let int8 = json!({"num_bits": 8, "type": "int", "strategy": "token", "dynamic": true});
    let cases = [
        ("awq", "", json!({"quant_method": "bitsandbytes"}), "`quant_method` \"bitsandbytes\" is not supported"),
        ("awq", "", json!({"version": "gemv"}), "`version` \"gemv\""),
        ("awq", "", json!({"group_size": 16}), "qzeros: its shape is"),
        ("gptq-v2", "", json!({"bits": 3}), "`bits` 3"),
        ("gptq-v2", "", json!({"rotation": "hadamard"}), "`rotation`"),
        ("gptq-v2", "", json!({"dynamic": {"+:.*up_proj": {"bits": 8}}}), "`dynamic`"),
        ("gptq-v1-zero", "", json!({"meta": null}), "AutoGPTQ and GPTQModel read differently"),
        ("ct-w4a16", "", json!({"kv_cache_scheme": int8}), "`kv_cache_scheme` quantizes more than the weights"),
        ("ct-w4a16", "", json!({"transform_config": {"config_groups": {}}}), "`transform_config`"),
        (
            "ct-w4a16",
            "/config_groups/group_0",
            json!({"input_activations": int8}),
            "`input_activations` quantizes more",
        ),
        ("ct-w4a16", "/config_groups/group_0/weights", json!({"actorder": "group"}), "`actorder` \"group\""),
        ("ct-w4a16", "/config_groups/group_0/weights", json!({"symmetric": false}), "fit none of the `config_groups`"),
    ];
    for (name, pointer, change, problem) in cases {
        let mut settings = read_json(fixture(name).join("config.json"))["quantization_config"].take();
        let changed: &mut Value = settings.pointer_mut(pointer).unwrap();
        *changed = merged(changed, change);
        let folder = changed_checkpoint(&fixture(name), json!({"quantization_config": settings}));
        let message = refusal(command(folder.path(), ""));
        assert!(message.contains(problem), "{message}");
    }
    assert!(refusal(command(fixture("awq"), "--quantization q8_0")).contains("is already quantized"));
    assert!(refusal(command(fixture("awq"), crate::cuda::EXACT)).contains("no kernels for AWQ"));
}

#[test]
fn compare_takes_them() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("texts.txt"), "a cat sat on the mat\n").unwrap();
    let mut compare = Command::new(binary());
    compare.current_dir(&folder).args(["compare", "texts.txt", "--output", "out", "--reference"]);
    let output = output_of(compare.arg(fixture("gptq-v1-zero")).arg("--candidate").arg(fixture("gptq-v2")));
    assert!(output.status.success(), "{output:?}");
    // The two have the same weights, under the two conventions for zero points.
    assert_eq!(read_json(folder.path().join("out/summary.json"))["kl"]["mean"], 0.0);
}
