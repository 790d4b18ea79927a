//! A recurrent model gets prefix hits from snapshots of its state, and a draft model's state follows the reply.

use serde_json::{Value, json};

use crate::families::{changed_fixture, fixture};
use crate::support::*;

fn tokens(count: usize) -> Vec<u32> {
    (0..count as u32).map(|index| 4 + index * index % 251).collect()
}

fn cached(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

#[test]
fn snapshots_serve_rollouts_a_next_turn_and_the_endings_of_a_prefix() {
    let folder = changed_fixture("qwen3_5", json!({"max_position_embeddings": 2048}));
    let [server, cold] = ["", "--no-prefix-cache"].map(|flags| Server::start(folder.path(), flags));
    let post = |request: Value| {
        let reply = server.post(COMPLETIONS, &request);
        assert_eq!(bits(&reply), bits(&cold.post(COMPLETIONS, &request)));
        reply
    };

    let rollout =
        |seed| json!({"prompt": tokens(1000), "max_tokens": 30, "seed": seed, "logprobs": 0, "ignore_eos": true});
    let replies = server.post_together(COMPLETIONS, &Vec::from_iter((0..8).map(rollout)));
    let mut hits = Vec::from_iter(replies.iter().map(cached));
    hits.sort();
    assert_eq!(hits, [0, 992, 992, 992, 992, 992, 992, 992], "all but the last page's few tokens are computed once");
    assert_eq!(bits(&replies[7]), bits(&post(rollout(7))));

    // A template may write the end of the last turn's prompt otherwise once the turn is past.
    let next_turn = [&tokens(990)[..], &ids(&replies[0]["choices"][0]["logprobs"]["token_ids"]), &[5; 20]].concat();
    assert_eq!(cached(&post(json!({"prompt": next_turn, "temperature": 0, "logprobs": 0}))), 976);

    let score = |last: u32, length: usize| {
        let prompt = [vec![9], tokens(400), vec![last; length]].concat();
        cached(&post(json!({"prompt": prompt, "echo": true, "logprobs": 0, "max_tokens": 0})))
    };
    // The second long ending shows where the prompts part, and leaves a snapshot there.
    assert_eq!([score(5, 60), score(6, 60), score(7, 60), score(8, 3)], [0, 256, 400, 400]);
}

/// A wrong state would only cost accepted drafts, which no comparison of bits can see.
#[test]
fn a_draft_model_that_is_nearly_the_target_is_nearly_always_right() {
    for name in ["qwen3_5", "gemma4"] {
        for drafter in ["self", fixture(name).to_str().unwrap()] {
            let flags = format!("--draft-model {drafter} --draft-quantization q8_0 --draft-tokens 3");
            let request = json!({"prompt": tokens(50), "max_tokens": 150, "seed": 1, "n": 3, "ignore_eos": true});
            let (kept, refused) = drafts(&Server::start(fixture(name), &flags).post(COMPLETIONS, &request));
            assert!(
                kept > 250 && refused > 0 && kept > 5 * refused,
                "{name} {flags}: {kept} kept and {refused} refused"
            );
        }
    }
}
