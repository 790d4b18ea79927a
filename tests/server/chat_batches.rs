//! Several conversations in one request.

use serde_json::{Value, json};

use crate::audit::{audit, record};
use crate::support::*;

fn conversations() -> [Value; 3] {
    ["abc", "cabcab", "b"].map(|text| json!([{"role": "user", "content": text}]))
}

fn options() -> Value {
    json!({"seed": 5, "n": 2, "max_tokens": 20, "ignore_eos": true, "logprobs": true, "top_logprobs": 2, "prompt_logprobs": 1, "return_token_ids": true})
}

#[test]
fn each_conversation_gets_the_choices_of_its_own_chat() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let batch = server.post(CHAT_BATCH, &merged(&options(), json!({"messages": conversations()})));
    let choices = list(&batch["choices"]);
    let mut prompt_tokens = 0;
    assert!(choices.len() == 6 && choices[0]["token_ids"] != choices[2]["token_ids"], "{batch}");
    for (number, messages) in conversations().into_iter().enumerate() {
        let alone = server.post(CHAT, &merged(&options(), json!({"messages": messages})));
        prompt_tokens += list(&alone["prompt_token_ids"]).len();
        for (index, choice) in (2 * number..).zip(list(&alone["choices"])) {
            let own = json!({"index": index, "prompt_token_ids": alone["prompt_token_ids"], "prompt_logprobs": alone["prompt_logprobs"]});
            assert_eq!(choices[index], merged(choice, own));
        }
    }
    assert_eq!(batch["usage"]["prompt_tokens"], prompt_tokens);
}

#[test]
fn a_batch_can_be_audited_streamed_or_not() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let mut records = [false, true].map(|stream| {
        record(&server, CHAT_BATCH, merged(&options(), json!({"messages": conversations(), "stream": stream})))
    });
    assert_eq!(audit(folder.path(), "", &records).0, 0);
    records[1]["request"]["messages"][2][0]["content"] = "a".into();
    let (status, printed) = audit(folder.path(), "", &records);
    assert!(status == 1 && printed.contains("line 2"), "{printed}");
}

#[test]
fn a_bad_conversation_is_named() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--max-model-len 64");
    let [good, ..] = conversations();
    for (messages, param) in [
        (json!([]), "messages"),
        (good.clone(), "messages[0]"),
        (json!([good, []]), "messages[1]"),
        (json!([good, [{"role": 5, "content": "a"}]]), "messages[1][0].role"),
        (json!([good, [{"role": "user", "content": "abc".repeat(64)}]]), "messages[1]"),
    ] {
        let (status, reply) = server.try_post(CHAT_BATCH, &json!({"messages": messages}));
        assert!(status == 400 && reply["error"]["param"] == param, "{reply}");
    }
}
