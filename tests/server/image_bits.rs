//! A prompt with images gives the same bits however it is run, and its images are cached by their pixels.

use std::fs;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::audit::{audit, record};
use crate::support::*;

const HITS: &str = "vllm:prefix_cache_hits_total";

fn request(messages: Value, seed: u64) -> Value {
    json!({"messages": messages, "max_tokens": 24, "logprobs": true, "ignore_eos": true, "seed": seed})
}

/// The first two prompts have the same token ids, and the third has the first one's image after other text.
fn requests() -> Vec<Value> {
    let wide = image_part(&image_url("photo-wide.jpg"));
    let both =
        json!([{"role": "user", "content": [text_part("Compare:"), wide, image_part(&image_url("drawing.png"))]}]);
    vec![
        request(about_image("rgb.png", "What is it? What is it?"), 1),
        request(about_image("grey.png", "What is it? What is it?"), 1),
        merged(&request(both, 2), json!({"n": 3})),
    ]
}

#[test]
fn nothing_about_the_run_changes_a_bit() {
    let requests = requests();
    for (name, precision) in VISION_CASES.map(|name| (name, "")).into_iter().chain([("gemma3", "--precision fast")]) {
        let start =
            |flags: &str| Server::start(vision_fixture(name), &format!("{precision} --max-model-len 1024 {flags}"));
        let alone = start("--speculation off --no-prefix-cache --threads 1");
        let replies = Vec::from_iter(requests.iter().map(|request| alone.post(CHAT, request)));
        let wanted = Vec::from_iter(replies.iter().map(bits));
        assert_eq!(replies[0]["usage"]["prompt_tokens"], replies[1]["usage"]["prompt_tokens"], "{name}");
        assert_ne!(wanted[0], wanted[1], "{name}");
        let drafting = "--draft-model self --draft-quantization q8_0 --draft-tokens 3 --plan-ahead true";
        for flags in ["--threads 3 --max-batch-tokens 13", drafting] {
            let server = start(flags);
            for _ in 0..2 {
                let replies = server.post_together(CHAT, &requests);
                assert_eq!(Vec::from_iter(replies.iter().map(bits)), wanted, "{name} {flags}");
                // A drafter that saw other coordinates than the target would seldom be right.
                let (kept, refused) = drafts(&replies[2]);
                assert!(flags != drafting || kept > refused, "{name}: {kept} drafts kept and {refused} refused");
            }
            assert!(server.metric(HITS, &[]) > 0.0, "{name} {flags}");
        }
    }
}

#[test]
fn preemption_changes_no_bit_and_loses_no_encoding() {
    for name in ["qwen3_5", "gemma3"] {
        let flags = "--max-model-len 256 --speculation off";
        let too_small = refusal(command(vision_fixture(name), &format!("{flags} --kv-cache-tokens 16")));
        let smallest = too_small.split("which takes ").nth(1).unwrap().split_whitespace().next().unwrap();
        let small = Server::start(vision_fixture(name), &format!("{flags} --kv-cache-tokens {smallest}"));
        let crowd = merged(&request(about_image("rgb.png", "Go on."), 4), json!({"n": 5, "max_tokens": 200}));
        let wanted = bits(&Server::start(vision_fixture(name), flags).post(CHAT, &crowd));
        assert_eq!(bits(&small.post(CHAT, &crowd)), wanted, "{name}");
        assert!(small.metric("vllm:num_preemptions_total", &[]) > 0.0, "{name}");
        assert_eq!(small.metric(ENCODED_TILES, &[]), 1.0, "{name}");
    }
}

#[test]
fn an_image_is_encoded_once_within_its_tenant_and_salt() {
    let folder = tempfile::tempdir().unwrap();
    let tenants = folder.path().join("tenants.toml");
    fs::write(&tenants, "[[tenant]]\nname = 'a'\nkeys = ['a']\n[[tenant]]\nname = 'b'\nkeys = ['b']").unwrap();
    let mut server = Server::start(vision_fixture("qwen3_5"), &format!("--tenants {}", tenants.display()));
    let mut send = |key, request: &Value| {
        server.key = Some(key);
        let cached = server.post(CHAT, request)["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
        (cached > 0, server.metric(ENCODED_TILES, &[]))
    };
    let first = request(about_image("photo-wide.jpg", "What is it?"), 1);
    let after_other_text =
        json!([{"role": "user", "content": [text_part("Look."), image_part(&image_url("photo-wide.jpg"))]}]);
    assert_eq!(send("a", &merged(&first, json!({"n": 8}))).1, 1.0);
    assert_eq!(send("a", &first), (true, 1.0));
    assert_eq!(send("a", &request(after_other_text, 1)), (false, 1.0));
    assert_eq!(send("a", &merged(&first, json!({"cache_salt": "x"}))), (false, 2.0));
    assert_eq!(send("b", &first), (false, 3.0));
}

#[test]
fn encoding_is_spread_over_steps_of_the_token_budget() {
    let steps = |budget: usize| {
        let server = Server::start(vision_fixture("qwen3_5"), &format!("--max-batch-tokens {budget}"));
        let reply = server.post(CHAT, &json!({"messages": about_image("photo-wide.jpg", "?"), "max_tokens": 1}));
        let rows = reply["usage"]["prompt_tokens"].as_f64().unwrap();
        server.wait_for_metric("vllm:iteration_tokens_total_sum", &[], rows);
        (server.metric("vllm:iteration_tokens_total_count", &[]), (rows / budget as f64).ceil())
    };
    let (with_encoding, for_rows_alone) = steps(32);
    assert!(with_encoding > 2.0 * for_rows_alone, "{with_encoding} steps, of which {for_rows_alone} are the prompt's");
}

/// Writes a checkpoint's weights with the sign of one value of `changed` flipped, and without the tensors that have
/// `left_out` in their names.
fn write_update(name: &str, changed: &str, left_out: &str, folder: &std::path::Path) {
    let mut bytes = fs::read(vision_fixture(name).join("model.safetensors")).unwrap();
    let (header, metadata) = SafeTensors::read_metadata(&bytes).unwrap();
    bytes[8 + header + metadata.info(changed).unwrap().data_offsets.0 + 1] ^= 0x80;
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    let kept = tensors.iter().filter(|(name, _)| !name.contains(left_out));
    fs::write(folder.join("model.safetensors"), safetensors::serialize(kept, None).unwrap()).unwrap();
}

#[test]
fn only_replies_with_images_depend_on_the_tower_and_an_audit_finds_it() {
    let model = vision_fixture("qwen3_5");
    let broadcasts = Broadcasts::new();
    let server = Server::start(&model, &broadcasts.flag());
    let text = request(json!([{"role": "user", "content": "Hello."}]), 1);
    let pictured = request(about_image("rgb.png", "Hello."), 1);
    let observe = |server: &Server, request: &Value| {
        let reply = server.post(CHAT, request);
        (reply["system_fingerprint"].as_str().unwrap().to_owned(), bits(&reply))
    };
    let first = [&text, &pictured].map(|request| observe(&server, request));
    assert_eq!(observe(&Server::start(&model, "--language-model-only"), &text), first[0]);
    assert!(first[1].0.starts_with(&format!("{}-vision-", first[0].0)));
    let mut records = vec![record(&server, CHAT, pictured.clone())];

    let new_tower = broadcasts.folder("new-tower");
    write_update("qwen3_5", "model.visual.merger.linear_fc2.bias", "?", &new_tower);
    server.update(&new_tower);
    assert_eq!(observe(&server, &text), first[0]);
    let second = observe(&server, &pictured);
    assert!(second.0 != first[1].0 && second.1 != first[1].1);
    assert_eq!(server.try_post(CHAT, &merged(&pictured, json!({"system_fingerprint": first[1].0}))).0, 409);
    records.push(record(&server, CHAT, pictured.clone()));

    // An update without a tower gets the one that the server started with, whatever came between.
    let no_tower = broadcasts.folder("no-tower");
    write_update("qwen3_5", "model.visual.merger.linear_fc2.bias", "visual", &no_tower);
    server.update(&no_tower);
    assert_eq!(observe(&server, &pictured), first[1]);

    assert_eq!(audit(&model, &broadcasts.flag(), &records).0, 0);
    assert_ne!(audit(&model, "", &records[1..]).0, 0);
    records[0]["request"]["messages"] = about_image("grey.png", "Hello.");
    assert_eq!(audit(&model, "", &records[..1]).0, 1);
}
