//! A `prediction` is a draft that the client brings.

use serde_json::json;

use crate::support::*;

const STEPS: &str = "verirow_draft_choices_total";

#[test]
fn a_prediction_saves_steps_across_its_mistakes_and_changes_no_bit() {
    let folder = TinyModel::random().save();
    let letters = byte_ids("ABCDEFGHIJKLMNOPQRSTUVWXYZ");
    let request = json!({"messages": [{"role": "user", "content": "abc"}], "max_tokens": 120, "seed": 3, "logprobs": true,
        "allowed_token_ids": letters, "temperature": 2, "frequency_penalty": 0.5});
    let plain = Server::start(folder.path(), "--speculation off");
    let wanted = plain.post(CHAT, &request);
    let text = wanted["choices"][0]["message"]["content"].as_str().unwrap();
    let edited = [&text[..30], "0123", &text[30..60], "4", &text[61..90], &text[95..]].concat();
    let parts = json!([{"type": "text", "text": &text[..50]}, {"type": "text", "text": &text[50..]}]);
    for (content, least_accepted, most_steps) in
        [(json!(text), 120, 8.0), (parts, 120, 8.0), (json!(edited), 105, 24.0), (json!("0".repeat(90_000)), 0, 120.0)]
    {
        let server = Server::start(folder.path(), "--draft-tokens 16");
        let body = merged(&request, json!({"prediction": {"type": "content", "content": content}}));
        let reply = server.post(CHAT, &body);
        assert_eq!(bits(&reply), bits(&wanted));
        let accepted = drafts(&reply).0;
        let steps = server.metric(STEPS, &[]);
        assert!(
            (least_accepted..=least_accepted + 12).contains(&accepted) && steps <= most_steps,
            "{accepted} {steps}"
        );
        assert_eq!(drafts(&plain.post(CHAT, &body)), drafts(&reply), "the counts don't depend on what was drafted");
        if content == json!(edited) {
            assert_eq!(accepted + drafts(&reply).1, edited.len() as u64);
        }
    }
}

#[test]
fn a_malformed_prediction_is_refused_by_name() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    for (prediction, field) in [
        (json!("abc"), "prediction"),
        (json!({"type": "diff", "content": "a"}), "prediction.type"),
        (json!({"type": "content"}), "prediction.content"),
        (json!({"content": [{"type": "image_url"}]}), "prediction.content[0].type"),
    ] {
        let (status, reply) = server.try_post(COMPLETIONS, &json!({"prompt": "a", "prediction": prediction}));
        assert_eq!((status, &reply["error"]["param"]), (400, &json!(field)));
    }
    server.post(COMPLETIONS, &json!({"prompt": "a", "prediction": {"type": "content", "content": ""}}));
}
