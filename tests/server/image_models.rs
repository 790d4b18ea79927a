//! Models with images against transformers, with its Pillow back end.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::families::read_json;
use crate::support::*;

/// Returns the prompt's ids, and the largest distance from the expected logprobs of its last positions and of the
/// likeliest next tokens.
fn compare(server: &Server, chat: &Value) -> (Vec<u32>, f64) {
    let top_ids = Vec::from_iter(list(&chat["top"]).iter().map(|entry| &entry[0]));
    let request = json!({
        "messages": with_image_data(&chat["messages"]), "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0,
        "logprobs": true, "logprob_token_ids": top_ids, "return_token_ids": true,
    });
    let reply = server.post(CHAT, &request);
    let tokens = ids(&reply["prompt_token_ids"]);
    assert_eq!(reply["usage"]["prompt_tokens"], tokens.len());
    let own = |(row, id): (&Value, &u32)| row[id.to_string()]["logprob"].as_f64().unwrap();
    let served = Vec::from_iter(list(&reply["prompt_logprobs"]).iter().zip(&tokens).skip(1).map(own));
    let wanted = floats(&chat["logprobs"]);
    let mut gap = largest_gap(&served[served.len().saturating_sub(wanted.len())..], &wanted);
    let alternatives = list(&entries(&reply["choices"][0])[0]["top_logprobs"]);
    for entry in list(&chat["top"]) {
        let served = alternatives.iter().find(|alternative| alternative["token_id"] == entry[0]).unwrap();
        gap = gap.max((served["logprob"].as_f64().unwrap() - entry[1].as_f64().unwrap()).abs());
    }
    (tokens, gap)
}

/// The script that writes the fixtures asserts that the images, their masks and their coordinates each move these
/// logprobs by over 1e-2.
#[test]
fn each_tiny_checkpoint_matches_transformers() {
    for name in VISION_CASES {
        let server = Server::start(vision_fixture(name), "");
        for (index, chat) in list(&read_json(vision_fixture(name).join("expected.json"))["chats"]).iter().enumerate() {
            // This folder has a template only for its processor, which Gemma's chats without images don't use.
            if !chat["messages"].to_string().contains("\"file\"") && name == "gemma3" {
                continue;
            }
            let (tokens, gap) = compare(&server, chat);
            println!("{name} {index}: {gap:.1e} nats");
            assert_eq!(tokens, ids(&chat["token_ids"]), "{name} {index}");
            assert!(gap < 2e-4, "{name} {index}: {gap}");
        }
    }
}

/// The first run downloads the model (510 MB), and each image takes about 20 s on two cores.
#[test]
#[ignore = "It takes minutes."]
fn smolvlm_matches_transformers() {
    let server = Server::start("HuggingFaceTB/SmolVLM-256M-Instruct", "");
    let expected = read_json(fixtures().join("smolvlm.json"));
    for chat in list(&expected["chats"]).iter().filter(|chat| chat["longest_edge"].is_null()) {
        let (tokens, gap) = compare(&server, chat);
        let hash = Sha256::digest(bytemuck::cast_slice::<u32, u8>(&tokens));
        println!("{} tokens: {gap:.1e} nats", tokens.len());
        assert_eq!(chat["token_count"], tokens.len());
        assert_eq!(chat["token_sha256"], String::from_iter(hash.iter().map(|byte| format!("{byte:02x}"))));
        assert!(gap < 2e-3, "{gap}");
    }
}
