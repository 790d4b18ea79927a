//! What `--device cuda` refuses, and the faults that it must notice or survive.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use crate::cuda::{CUDA, with_head_rows};
use crate::support::*;

#[test]
fn what_is_not_built_is_refused_by_name() {
    let mut model = TinyModel::random();
    let folder = model.save();
    model.tensors.get_mut("model.embed_tokens.weight").unwrap()[0][0] = 0.1;
    let wide = model.save_as(Precision::F32, 1);
    let cases = [
        (command("acme/never-downloaded", "--device cuda --quantization q4_k"), "no kernels for --quantization q4_k"),
        (command("acme/never-downloaded", "--device cuda --kv-cache-dtype i16"), "no kernels for --kv-cache-dtype i16"),
        (command(wide.path(), CUDA), "no kernels for f32"),
        (command(folder.path(), "--device cuda --kv-cache-tokens 4000000000"), "lower --kv-cache-tokens"),
    ];
    for (command, cause) in cases {
        let message = refusal(command);
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_missing_library_an_old_gpu_and_no_memory_each_say_so() {
    if !is_shim() {
        return println!("only the shim can be made to fail");
    }
    let folder = TinyModel::random().save();
    let with = |name: &str, value: &str, flags: &str| {
        let mut command = command(folder.path(), &format!("--device cuda {flags}"));
        command.env(name, value);
        command
    };
    assert!(refusal(with("SHIM_CAPABILITY", "75", "")).contains("is sm_75, and the kernels need sm_80"));
    assert!(refusal(with("SHIM_CAPABILITY", "86", "--cuda-kernels hopper")).contains("hopper needs sm_90"));
    let full = refusal(with("SHIM_LARGEST_ALLOCATION", "2000000", "--kv-cache-tokens 100000"));
    assert!(full.contains("the KV cache (lower --kv-cache-tokens): the GPU has no"), "{full}");

    // A step that runs out fails its own requests, and the next is served.
    let wide_head = with_head_rows(2000).save();
    let mut scarce = command(wide_head.path(), "--device cuda --kv-cache-tokens 512");
    scarce.env("SHIM_LARGEST_ALLOCATION", "1100000");
    let server = Server::spawn(scarce);
    let (status, reply) =
        server.try_post(COMPLETIONS, &json!({"prompt": "a".repeat(250), "echo": true, "logprobs": 0}));
    assert!(
        status == 500 && reply["error"]["message"].as_str().unwrap().contains("lower --max-batch-tokens"),
        "{reply}"
    );
    server.post(COMPLETIONS, &json!({"prompt": "abc", "max_tokens": 2}));

    for (present, missing, name) in
        [("libcuda.so", "libnvrtc", "NVRTC (lib"), ("libnvrtc.so", "libcuda.", "the NVIDIA driver (lib")]
    {
        let installed = output_of(std::process::Command::new("sh").args(["-c", "/sbin/ldconfig -p"])).stdout;
        if !String::from_utf8_lossy(&installed).contains(missing) {
            let half = tempfile::tempdir().unwrap();
            std::fs::copy(SHIM_FOLDER.join(present), half.path().join(present)).unwrap();
            let mut start = command("acme/never-downloaded", "--device cuda");
            // This driver is too old for any NVRTC that a search of the machine could find.
            start.env("SHIM_DRIVER_VERSION", "11080");
            let message = output_of(start.env("LD_LIBRARY_PATH", half.path()));
            let code = message.status.code();
            let message = String::from_utf8(message.stderr).unwrap();
            assert!(
                code == Some(1) && message.lines().count() == 1 && message.contains(&format!("could not find {name}")),
                "{message}"
            );
        }
    }
}

#[test]
fn the_start_up_check_catches_each_planted_fault_and_names_its_place() {
    if !is_shim() {
        return println!("only the shim can be made to fail");
    }
    let faults = [
        ("SHIM_WRONG_FRAGMENTS", "1", ["matmul_1x8 on F16 weights", "at row 0, column 0, where f64 gives"]),
        ("SHIM_LOST_PART", "1", ["matmul_2x256 on F16 weights", "where f64 gives"]),
        ("SHIM_REVERSED_SUMS", "1", ["matmul_2x256 on F16 weights", "gives other bits"]),
        ("SHIM_SKIPPED_KERNEL", "quantized_matmul_1x32", ["matmul_1x32 on Q8_0 weights", "NaN at row 0, column 0"]),
        ("SHIM_SKIPPED_KERNEL", "store_heads", ["attention (store_heads, attend_f16", "NaN at row 0"]),
        ("SHIM_SKIPPED_KERNEL", "join_chunks", ["join_chunks", "one batch of all rows gives other bits"]),
        ("SHIM_WRONG_OVERLAP", "1", ["kernels overlap", "one kernel at a time gives other bits"]),
    ];
    for (variable, value, signs) in faults {
        let mut start = command("acme/never-downloaded", "--device cuda");
        start.env(variable, value);
        let message = refusal(start);
        assert!(message.contains("the start-up check failed"), "{variable}={value}: {message}");
        assert!(signs.iter().all(|sign| message.contains(sign)), "{variable}={value}: {message}");
    }
}

/// The handlers free the old weights and adapters on their own threads, just when the new weights make the executor
/// capture new graphs. The memory from start-up belongs to the stream that is being captured.
#[test]
fn freeing_weights_and_adapters_under_load_fails_no_request() {
    let broadcasts = Broadcasts::new();
    let base = TinyModel::at_step(0).save();
    let update = broadcasts.weights("step_1", &TinyModel::at_step(1));
    let adapter = broadcasts.adapter("policy", &TinyAdapter::on_every_module(1, 4));
    let names = ["first", "second", "third"];
    let modules = names.map(|name| format!("{name}={}", adapter.display())).join(" ");
    let flags = format!("{CUDA} --speculation off {} --lora-modules {modules}", broadcasts.flag());
    let mut start = command(base.path(), &flags);
    start.env("SHIM_CAPTURE_MILLISECONDS", "100");
    let server = Server::spawn(start);
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        // Each new length of prompt and each new size of batch leads to a capture.
        let load = |seed: usize| {
            for length in (1..40).cycle().skip(seed).step_by(7).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                let request =
                    json!({"prompt": "abc".repeat(length), "max_tokens": 6, "n": 1 + length % 3, "ignore_eos": true});
                server.post(COMPLETIONS, &request);
            }
        };
        for seed in 0..3 {
            scope.spawn(move || load(seed));
        }
        let orders = scope.spawn(|| {
            for name in names {
                server.wait_for_tokens();
                let unloaded = server.post_text("/v1/unload_lora_adapter", &json!({"lora_name": name}).to_string());
                assert_eq!(unloaded.0, 200, "{}", unloaded.1);
            }
            for _ in 0..2 {
                server.update(&update);
                server.wait_for_tokens();
            }
        });
        let orders = orders.join();
        is_over.store(true, Ordering::Relaxed);
        orders.unwrap();
    });
    assert!(server.metric("verirow_device_graph_replays_total", &[]) > 0.0);
}
