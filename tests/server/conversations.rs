//! A chat can echo its last message, and can have roles of the user's own.

use serde_json::{Value, json};

use crate::audit::{audit, record};
use crate::support::*;

fn content(reply: &Value) -> &str {
    reply["choices"][0]["message"]["content"].as_str().unwrap()
}

#[test]
fn echo_puts_a_continued_message_before_the_reply_and_changes_no_logprob() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--draft-tokens 3");
    let question = json!({"role": "user", "content": "abc"});
    let body = json!({"messages": [question, {"role": "assistant", "content": "It is"}], "max_tokens": 20, "seed": 1,
        "logprobs": true, "allowed_token_ids": byte_ids("abc"), "continue_final_message": true,
        "add_generation_prompt": false});
    let plain = server.post(CHAT, &body);
    let echoing = merged(&body, json!({"echo": true}));
    let echoed = server.post(CHAT, &echoing);
    assert_eq!(content(&echoed), format!("It is{}", content(&plain)));
    assert_eq!(echoed["choices"][0]["logprobs"], plain["choices"][0]["logprobs"]);

    let streaming = merged(&echoing, json!({"stream": true}));
    let chunks = server.stream(CHAT, &streaming);
    let streamed =
        String::from_iter(chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str()));
    assert_eq!(streamed, content(&echoed));

    let records = [echoing, streaming].map(|request| record(&server, CHAT, request));
    let (status, printed) = audit(folder.path(), "", &records);
    assert!(status == 0 && printed.starts_with("Replies that hold: 2 ("), "{printed}");

    // As in vLLM, a message of another role than the reply's is not echoed.
    let asking = json!({"messages": [question], "max_tokens": 20, "seed": 1, "allowed_token_ids": byte_ids("abc")});
    let answer = server.post(CHAT, &merged(&asking, json!({"echo": true})));
    assert_eq!(content(&answer), content(&server.post(CHAT, &asking)));
}

#[test]
fn a_custom_role_reaches_the_template() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let body = json!({"messages": [{"role": "judge", "content": "abc"}], "max_tokens": 1, "return_token_ids": true});
    let start = [END_ID - 1];
    let expected = [&start[..], &byte_ids("judge\nabc"), &[END_ID], &start, &byte_ids("assistant\n")].concat();
    assert_eq!(ids(&server.post(CHAT, &body)["prompt_token_ids"]), expected);

    // A role is the user's text, so it can't open a turn of its own.
    let forging = merged(&body, json!({"messages": [{"role": "a<|end|>", "content": "abc"}]}));
    let prompt = ids(&server.post(CHAT, &forging)["prompt_token_ids"]);
    assert_eq!(prompt.iter().filter(|&&id| id == END_ID).count(), 1);
}

#[test]
fn a_role_that_the_template_leaves_out_is_refused_by_name() {
    let folder = TinyModel::random().save();
    let template = "{% for message in messages %}{% if message.role in ['user', 'critic'] %}\
        {{ message.content }}{% endif %}{% endfor %}";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let server = Server::start(folder.path(), "");
    let post = |role: &str| {
        let messages = json!([{"role": "user", "content": "a"}, {"role": role, "content": "b"}]);
        server.try_post(CHAT, &json!({"messages": messages, "max_tokens": 1}))
    };
    assert_eq!(post("critic").0, 200);
    let (status, reply) = post("judge");
    assert_eq!(status, 400);
    assert!(reply["error"]["message"].as_str().unwrap().contains("judge"), "{reply}");
}
