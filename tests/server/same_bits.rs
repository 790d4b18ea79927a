//! A greedy or seeded request gives the same bits however it is run.

use serde_json::{Value, json};

use crate::planning_ahead::{AHEAD, PLANNED_AHEAD};
use crate::support::*;

pub fn requests() -> Vec<Value> {
    let options = [
        json!({"temperature": 0}),
        json!({"seed": 1}),
        json!({"seed": 2, "temperature": 0.7, "top_p": 0.9, "n": 2}),
        json!({"seed": 3, "top_k": 3, "min_p": 0.05, "logprobs_mode": "processed"}),
        json!({"seed": 4, "frequency_penalty": 0.1, "presence_penalty": 0.4, "repetition_penalty": 1.1}),
        json!({"temperature": 0, "frequency_penalty": 0.05, "logit_bias": {"100": 7, "97": -0.5}}),
        json!({"seed": 5, "min_tokens": 20, "stop": ["abca"], "logit_bias": {END_ID.to_string(): 22}}),
    ];
    let request = |(index, options)| {
        let prompt = format!("{}{}", "abcbbacab".repeat(4), "cabba".repeat(index * 3));
        merged(&json!({"prompt": prompt, "max_tokens": 60, "logprobs": 5}), options)
    };
    options.into_iter().enumerate().map(request).collect()
}

/// Under load the controller may never try a drafter, going by the times that it measures. A new server has measured
/// none, so as its first request this one is sure to get a trial.
pub fn opening_request() -> Value {
    json!({"prompt": "a", "max_tokens": 12, "logprobs": 2, "seed": 6, "ignore_eos": true})
}

pub fn has_kernels(set: &str) -> bool {
    match set {
        #[cfg(target_arch = "x86_64")]
        "avx2" => is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"),
        #[cfg(target_arch = "x86_64")]
        "avx512" => is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512bw"),
        #[cfg(target_arch = "aarch64")]
        "neon" => std::arch::is_aarch64_feature_detected!("dotprod"),
        other => other == "portable",
    }
}

#[test]
fn nothing_about_the_run_changes_a_bit() {
    check_every_setup("");
}

#[test]
fn nor_does_it_with_quantized_weights_and_a_16_bit_cache() {
    check_every_setup("--quantization q8_0 --kv-cache-dtype f16");
    check_every_setup("--quantization q4_0");
    check_every_setup("--quantization q4_k");
}

#[test]
fn nor_does_it_under_fast_precision() {
    check_every_setup("--precision fast");
    check_every_setup("--precision fast --quantization q8_0");
}

fn check_every_setup(precision: &str) {
    let cached = "vllm:prefix_cache_hits_total";
    let mut setups = vec![
        ("--threads 2 --speculation off".to_owned(), cached),
        ("--threads 3 --max-batch-tokens 7".to_owned(), cached),
        ("--max-batch-tokens 33 --draft-tokens 5".to_owned(), "vllm:spec_decode_num_accepted_tokens_total"),
        ("--kv-cache-tokens 208 --draft-tokens 3".to_owned(), "vllm:num_preemptions_total"),
        ("--kv-cache-tokens 208 --no-prefix-cache".to_owned(), "vllm:num_preemptions_total"),
        (format!("{AHEAD} --max-batch-tokens 33 --draft-tokens 5"), PLANNED_AHEAD),
        (format!("{AHEAD} --kv-cache-tokens 208 --draft-tokens 3"), "vllm:num_preemptions_total"),
    ];
    let sets = ["portable", "avx2", "avx512", "neon"].into_iter().filter(|set| has_kernels(set));
    setups.extend(sets.map(|set| (format!("--cpu-kernels {set}"), cached)));
    check_setups(precision, &setups, |_, _| ());
}

/// Checks that every setup gives the same bits. A setup is its flags, and a metric that shows that they took effect.
pub fn check_setups(precision: &str, setups: &[(String, &str)], then: impl Fn(&Server, &str)) {
    let folder = TinyModel::random().save();
    let requests = requests();
    let alone = Server::start(folder.path(), &format!("{precision} --speculation off --no-prefix-cache --threads 1"));
    let wanted: Vec<String> = requests.iter().map(|request| bits(&alone.post(COMPLETIONS, request))).collect();
    assert_ne!(bits(&alone.post(COMPLETIONS, &merged(&requests[1], json!({"seed": 9})))), wanted[1]);
    let opening = bits(&alone.post(COMPLETIONS, &opening_request()));

    // This request's choices are certain to share steps, and to outgrow the small cache.
    let crowd = json!({"prompt": "abcab", "n": 6, "max_tokens": 150, "ignore_eos": true});
    for (flags, evidence) in setups {
        let flags = format!("{precision} {flags}");
        let server = Server::start(folder.path(), &flags);
        assert_eq!(bits(&server.post(COMPLETIONS, &opening_request())), opening, "{flags}");
        let bodies = [std::slice::from_ref(&crowd), &requests].concat();
        let cold = server.post_together(COMPLETIONS, &bodies).split_off(1);
        let warm: Vec<_> = requests.iter().map(|request| server.post(COMPLETIONS, request)).collect();
        for (index, reply) in cold.iter().enumerate().chain(warm.iter().enumerate()) {
            assert_eq!(bits(reply), wanted[index], "request {index} with {flags}");
        }
        assert!(server.metric(evidence, &[]) > 0.0, "{evidence} with {flags}");
        assert_eq!(server.metric("vllm:kv_cache_usage_perc", &[]), 0.0);
        then(&server, &flags);
    }
}

#[test]
fn each_prompt_of_a_list_gets_what_it_gets_alone_even_when_preempted() {
    let folder = TinyModel::random().save();
    let prompts = ["abcab", "ccba", "bacbacbb", "aabbcc"];
    let request = json!({"max_tokens": 90, "logprobs": 2, "seed": 11, "ignore_eos": true});
    let server = Server::start(folder.path(), "--kv-cache-tokens 128 --draft-tokens 4");
    let alone = prompts.map(|prompt| server.post(COMPLETIONS, &merged(&request, json!({"prompt": prompt}))));
    assert_eq!(server.metric("vllm:num_preemptions_total", &[]), 0.0);
    let together = server.post(COMPLETIONS, &merged(&request, json!({"prompt": prompts})));
    assert!(server.metric("vllm:num_preemptions_total", &[]) >= 3.0);
    for (choice, alone) in list(&together["choices"]).iter().zip(alone) {
        assert_eq!(choice["logprobs"], alone["choices"][0]["logprobs"]);
    }
}

#[test]
fn a_reply_continued_from_its_first_half_gives_its_second_half() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let prompt = byte_ids("abcab");
    let whole =
        server.post(COMPLETIONS, &json!({"prompt": prompt, "max_tokens": 40, "logprobs": 0, "ignore_eos": true}));
    let seed = whole["seed"].as_u64().unwrap();
    let whole = &whole["choices"][0]["logprobs"];
    assert!(seed < 1 << 53);
    let longer = [&prompt, &ids(&whole["token_ids"])[..20]].concat();
    let request = json!({"prompt": longer, "max_tokens": 20, "logprobs": 0, "ignore_eos": true, "seed": seed});
    let rest = &server.post(COMPLETIONS, &request)["choices"][0]["logprobs"];
    for name in ["token_ids", "token_logprobs"] {
        assert_eq!(list(&rest[name]), &list(&whole[name])[20..], "seed {seed}");
    }
}
