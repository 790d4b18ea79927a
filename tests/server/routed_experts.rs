//! `routed_experts`, whatever the cache, the drafts and the form. `tests/training` holds the ids to transformers'.

use serde_json::{Value, json};
use verirow::rollout::{RoutedExperts, routed_experts};

use crate::cuda::EXACT;
use crate::families::fixture;
use crate::support::*;

const FLAG: &str = "--max-model-len 192 --enable-return-routed-experts";
const PROMPT_TOKENS: usize = 50;

fn request(changes: Value) -> Value {
    let params = merged(&json!({"max_tokens": 30, "seed": 1, "ignore_eos": true}), changes);
    json!({"token_ids": Vec::from_iter((0..PROMPT_TOKENS).map(|index| 10 + index % 7)), "sampling_params": params})
}

fn routes(server: &Server, changes: Value) -> RoutedExperts {
    routed_experts(&server.post(GENERATE, &request(changes))["choices"][0]).unwrap()
}

#[test]
fn cached_tokens_and_drafts_have_the_experts_of_a_plain_run() {
    for name in ["qwen3_5_moe-multimodal", "qwen3_moe-sparse", "gemma4-multimodal"] {
        let wanted =
            routes(&Server::start(fixture(name), &format!("{FLAG} --no-prefix-cache --speculation off")), json!({}));
        let width = wanted.shape[1] * wanted.shape[2];
        assert!(
            wanted.shape[0] == PROMPT_TOKENS + 29 && wanted.ids.chunks(width).any(|row| row != &wanted.ids[..width])
        );
        let flags = format!(
            "{FLAG} prime-rl --max-batch-tokens 9 --draft-model self --draft-quantization q4_0 --draft-tokens 4"
        );
        let server = Server::start(fixture(name), &flags);
        for start in [0, 0, 17, PROMPT_TOKENS] {
            let found = routes(&server, json!({"routed_experts_prompt_start": start, "n": 2}));
            assert_eq!((found.start, &found.ids[..]), (Some(start), &wanted.ids[start * width..]), "{name}");
        }
        assert!(server.metric("vllm:prefix_cache_hits_total", &[]) > 0.0);
        assert!(server.metric("verirow_draft_tokens_total", &["rejected"]) > 0.0, "{name}");
        let streamed = server.stream(GENERATE, &request(json!({})));
        assert_eq!(routed_experts(&streamed.last().unwrap()["choices"][0]).unwrap().ids, wanted.ids);
        let earlier = Vec::from_iter(streamed.iter().flat_map(|chunk| ids(&chunk["choices"][0]["token_ids"])).take(9));
        let rest = routes(&server, json!({"resume_token_ids": earlier}));
        let first = PROMPT_TOKENS + 8;
        assert_eq!((rest.start, &rest.ids[..]), (Some(first), &wanted.ids[first * width..]), "{name}");
        assert_eq!(routes(&server, json!({"max_tokens": 0})).ids, wanted.ids[..(PROMPT_TOKENS - 1) * width]);
        let (status, reply) =
            server.try_post(GENERATE, &request(json!({"routed_experts_prompt_start": PROMPT_TOKENS + 1})));
        assert_eq!((status, &reply["error"]["param"]), (400, &json!("sampling_params.routed_experts_prompt_start")));
    }
    assert!(refusal(command(fixture("llama3"), FLAG)).contains("has no experts"));
}

#[test]
fn cuda_reports_the_experts_of_the_cpu() {
    let [cpu, gpu] = ["", EXACT]
        .map(|device| routes(&Server::start(fixture("qwen3_moe-sparse"), &format!("{device} {FLAG}")), json!({})));
    assert_eq!(gpu, cpu);
}
