//! Every family gives the same bits however a request is run.

use serde_json::{Value, json};

use crate::families::{fixture, read_json};
use crate::same_bits::has_kernels;
use crate::support::*;

const HITS: &str = "vllm:prefix_cache_hits_total";
const PREEMPTIONS: &str = "vllm:num_preemptions_total";

/// The prompts share their starts, are longer than the windows, and repeat themselves so that the lookup drafts.
fn requests() -> Vec<Value> {
    let options =
        [json!({"temperature": 0}), json!({"seed": 1, "n": 3}), json!({"seed": 2, "top_k": 2}), json!({"seed": 3})];
    let request = |(index, options)| {
        let prompt = format!("{}{}", "a cat sat on the mat; ".repeat(3), "to me, ".repeat(3 * index));
        merged(&json!({"prompt": prompt, "max_tokens": 40, "logprobs": 2, "ignore_eos": true}), options)
    };
    options.into_iter().enumerate().map(request).collect()
}

/// Every server gets the flags of `device`. Each of `setups` is tried beside those that any device has.
pub fn check_family(name: &str, device: &str, setups: &[String]) {
    let start = |flags: &str| Server::start(fixture(name), &format!("{device} --max-model-len 192 {flags}"));
    let alone = start("--speculation off --no-prefix-cache --threads 1");
    let requests = requests();
    let replies: Vec<_> = requests.iter().map(|request| alone.post(COMPLETIONS, request)).collect();
    let wanted: Vec<_> = replies.iter().map(bits).collect();
    let check = |server: &Server, flags: &str| {
        let cold_and_warm = [(); 2].map(|()| server.post_together(COMPLETIONS, &requests));
        cold_and_warm
            .iter()
            .for_each(|replies| assert_eq!(Vec::from_iter(replies.iter().map(bits)), wanted, "{name} {flags}"));
        assert!(server.metric(HITS, &[]) > 0.0, "{name} {flags}");
        cold_and_warm
            .iter()
            .flatten()
            .map(drafts)
            .fold((0, 0), |sums, (kept, refused)| (sums.0 + kept, sums.1 + refused))
    };

    for flags in setups.iter().map(String::as_str).chain(["--threads 3 --max-batch-tokens 7"]) {
        check(&start(flags), flags);
    }
    // The model drafts for itself from its own pages, and as a second model. With 4 bits it is often wrong.
    for drafter in ["self", fixture(name).to_str().unwrap()] {
        let flags = format!("--draft-model {drafter} --draft-quantization q4_0 --draft-tokens 4");
        let (kept, refused) = check(&start(&flags), &flags);
        assert!(kept > 40 && refused > 10, "{name} {flags}: {kept} drafts kept and {refused} refused");
    }

    // The refusal names the smallest cache that holds one context.
    let too_small = refusal(command(fixture(name), &format!("{device} --max-model-len 192 --kv-cache-tokens 16")));
    let smallest = too_small.split("which takes ").nth(1).unwrap().split_whitespace().next().unwrap();
    let flags = format!("--kv-cache-tokens {smallest} --draft-tokens 3");
    let small = start(&flags);
    let crowd = json!({"prompt": "a", "n": 6, "max_tokens": 180, "ignore_eos": true, "seed": 4, "logprobs": 0});
    assert_eq!(bits(&small.post(COMPLETIONS, &crowd)), bits(&alone.post(COMPLETIONS, &crowd)), "{name} {flags}");
    assert!(small.metric(PREEMPTIONS, &[]) > 0.0, "{name} {flags}");
    // A crowd may evict every snapshot before it is used, by the order of arrival. A request that comes twice can't.
    (0..2).for_each(|_| assert_eq!(bits(&small.post(COMPLETIONS, &requests[0])), wanted[0], "{name} {flags}"));
    assert!(small.metric(HITS, &[]) > 0.0, "{name} {flags}");
    check(&small, &flags);

    let echoed = small.post(COMPLETIONS, &merged(&requests[3], json!({"echo": true})));
    let generated = &echoed["choices"][0]["logprobs"];
    let scoring = json!({"prompt": generated["token_ids"], "echo": true, "logprobs": 0, "max_tokens": 0});
    for server in [&alone, &small] {
        let scored = server.post(COMPLETIONS, &scoring);
        assert_eq!(scored["choices"][0]["logprobs"]["token_logprobs"], generated["token_logprobs"], "{name}");
    }
}

fn check_every_family(precision: &str) {
    let sets = ["portable", "avx2", "avx512", "neon"].into_iter().filter(|set| has_kernels(set));
    let setups = Vec::from_iter(sets.map(|set| format!("--cpu-kernels {set}")));
    for name in read_json(fixture("expected.json"))["cases"].as_object().unwrap().keys() {
        check_family(name, precision, &setups);
    }
}

#[test]
fn nothing_about_the_run_changes_a_bit_in_any_family() {
    check_every_family("");
}

#[test]
fn nor_does_it_under_fast_precision() {
    check_every_family("--precision fast");
}
