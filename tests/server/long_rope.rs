//! With LongRoPE, a token's logprob is that of its own prefix run alone. `families` holds the numbers to transformers.

use serde_json::{Value, json};

use crate::families::{fixture, read_json};
use crate::support::*;

const ORIGINAL_CONTEXT: usize = 48;

fn token_ids() -> Vec<u32> {
    ids(&read_json(fixture("expected.json"))["cases"]["phi3"]["token_ids"])
}

#[test]
fn a_short_text_needs_no_flag_and_what_follows_a_token_never_moves_it() {
    let tokens = token_ids();
    let original = Server::start(fixture("phi3"), &format!("--max-model-len {ORIGINAL_CONTEXT}"));
    let short = original.scores(None, &tokens[..ORIGINAL_CONTEXT]);
    let server = Server::start(fixture("phi3"), "");
    let whole = server.scores(None, &tokens);
    assert!(tokens.len() > ORIGINAL_CONTEXT + 4 && whole[..ORIGINAL_CONTEXT - 1] == short);
    // The cache now has the same tokens under both sets of factors.
    for length in [20, ORIGINAL_CONTEXT - 1, ORIGINAL_CONTEXT, ORIGINAL_CONTEXT + 1, ORIGINAL_CONTEXT + 2, tokens.len()]
    {
        assert_eq!(server.scores(None, &tokens[..length]), whole[..length - 1], "{length}");
    }
}

#[test]
fn a_reply_that_passes_the_original_context_has_the_logprobs_of_scoring_it() {
    let prompt = &token_ids()[..30];
    let request = json!({"prompt": prompt, "max_tokens": 40, "seed": 1, "logprobs": 0, "ignore_eos": true, "n": 3});
    let plain = Server::start(fixture("phi3"), "--speculation off --no-prefix-cache");
    let reply = plain.post(COMPLETIONS, &request);
    for logprobs in list(&reply["choices"]).iter().map(|choice| &choice["logprobs"]) {
        let scored = plain.scores(None, &[prompt, &ids(&logprobs["token_ids"])].concat());
        assert_eq!(floats(&logprobs["token_logprobs"]), scored[prompt.len() - 1..]);
    }
    for flags in ["--plan-ahead off", "--plan-ahead on --max-batch-tokens 9"] {
        let server = Server::start(
            fixture("phi3"),
            &format!("--draft-model self --draft-quantization none --draft-tokens 5 {flags}"),
        );
        let drafted = server.post(COMPLETIONS, &request);
        assert_eq!(bits(&drafted), bits(&reply), "{flags}");
        let refused = server.metric("verirow_draft_tokens_total", &["drafter=\"self", "rejected"]);
        assert!(drafts(&drafted).0 > 20 && refused == 0.0, "a copy with the other factors would be refused");
    }
}

#[test]
fn compare_gives_each_token_the_servers_logprob() {
    let expected = read_json(fixture("expected.json"));
    let text = expected["text"].as_str().unwrap().repeat(2);
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("texts.jsonl"), json!({"text": text}).to_string()).unwrap();
    let mut command = std::process::Command::new(binary());
    command.current_dir(&folder).args(["compare", "texts.jsonl", "--reference"]).arg(fixture("phi3"));
    assert!(output_of(command.arg("--candidate").arg(fixture("phi3"))).status.success());
    let lines = std::fs::read_to_string(folder.path().join("comparison/tokens.jsonl")).unwrap();
    let logprob = |line| serde_json::from_str::<Value>(line).unwrap()["reference_logprob"].as_f64().unwrap();
    let compared: Vec<_> = lines.lines().map(logprob).collect();
    let server = Server::start(fixture("phi3"), "");
    let served = server.scores(None, &ids(&server.post("/tokenize", &json!({"prompt": text}))["tokens"]));
    assert!(served.len() > ORIGINAL_CONTEXT && largest_gap(&compared, &served) < 1e-5);
}
