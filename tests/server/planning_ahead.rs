//! `--plan-ahead`: a step that was planned before the last one's tokens were known computes what any other would.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::families::{changed_fixture, fixture};
use crate::family_bits::check_family;
use crate::support::*;

pub const AHEAD: &str = "--plan-ahead on";
pub const PLANNED_AHEAD: &str = "verirow_steps_planned_ahead_total";
const STEPS: &str = "vllm:iteration_tokens_total_count";

#[test]
fn it_is_on_for_a_gpu_and_off_for_a_cpu() {
    let folder = TinyModel::random().save();
    for (flags, wanted) in [("", 0.0), (AHEAD, 9.0), ("--device cuda", 9.0), ("--device cuda --plan-ahead off", 0.0)] {
        let server = Server::start(folder.path(), &format!("{flags} --speculation off"));
        server.post(COMPLETIONS, &json!({"prompt": "abc", "max_tokens": 10, "ignore_eos": true}));
        assert_eq!([server.metric(STEPS, &[]), server.metric(PLANNED_AHEAD, &[])], [10.0, wanted], "{flags}");
    }
}

#[test]
fn a_gpus_wait_for_a_request_is_not_a_wait_for_the_host() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--device cuda");
    let mut in_requests = Duration::ZERO;
    for _ in 0..2 {
        std::thread::sleep(Duration::from_millis(200) + in_requests);
        let start = Instant::now();
        server.post(COMPLETIONS, &json!({"prompt": "abc", "max_tokens": 4, "ignore_eos": true}));
        in_requests += start.elapsed();
    }
    let idle = server.metric("verirow_device_idle_seconds_sum", &[]);
    assert!(idle > 0.0 && idle < in_requests.as_secs_f64(), "{idle}");
}

/// No plan can foresee these endings. The last step that was planned has no sequence left.
#[test]
fn a_reply_that_stops_gets_no_further_row() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), &format!("{AHEAD} --speculation off"));
    let request =
        json!({"prompt": "abc", "max_tokens": 200, "n": 6, "seed": 1, "temperature": 2, "stop": ["b"], "logprobs": 0});
    let reply = server.post(COMPLETIONS, &request);
    assert!(list(&reply["choices"]).iter().all(|choice| choice["finish_reason"] == "stop"));
    let lengths =
        Vec::from_iter(list(&reply["choices"]).iter().map(|choice| ids(&choice["logprobs"]["token_ids"]).len()));
    let shortest = *lengths.iter().min().unwrap();
    let longest = *lengths.iter().max().unwrap();
    assert!(shortest < longest);
    let rows: usize = lengths.iter().map(|length| 3 + length - 1).sum();
    let counted = ["vllm:iteration_tokens_total_sum", STEPS, PLANNED_AHEAD].map(|name| server.metric(name, &[]));
    assert_eq!(counted, [rows, longest, longest].map(|count| count as f64));
    server.wait_for_metric("vllm:kv_cache_usage_perc", &[], 0.0);
}

/// The snapshot's page is reserved before it is known whether the drafts will reach it.
#[test]
fn a_snapshot_among_drafts_serves_the_next_turn() {
    let folder = changed_fixture("qwen3_5", json!({"max_position_embeddings": 512}));
    let flags = format!("{AHEAD} --draft-model self --draft-tokens 7");
    let [server, cold] =
        [&flags, "--no-prefix-cache --speculation off"].map(|flags| Server::start(folder.path(), flags));
    for seed in 0..8 {
        let prompt = vec![10 + seed; 220];
        let request = json!({"prompt": prompt, "max_tokens": 60, "seed": seed, "logprobs": 0, "ignore_eos": true});
        let reply = server.post(COMPLETIONS, &request);
        assert!(drafts(&reply).0 > 10);
        let next_turn = [prompt, ids(&reply["choices"][0]["logprobs"]["token_ids"])].concat();
        let request = merged(&request, json!({"prompt": next_turn, "max_tokens": 4}));
        let reply = server.post(COMPLETIONS, &request);
        assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], 256);
        assert_eq!(bits(&reply), bits(&cold.post(COMPLETIONS, &request)));
    }
}

#[test]
fn windows_and_states_keep_the_bits_of_one_step_at_a_time() {
    for name in ["qwen3_5", "gemma4"] {
        let drafter = format!("--draft-model {} --draft-quantization q4_0 --draft-tokens 4", fixture(name).display());
        let setups = ["--max-batch-tokens 7", "--draft-model self --draft-tokens 4", &drafter];
        check_family(name, "", &setups.map(|flags| format!("{AHEAD} {flags}")));
    }
}
