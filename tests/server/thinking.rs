//! A thinking model's reasoning is set apart, and keeps its entries.

use serde_json::{Value, json};

use crate::support::*;

const TEMPLATE: &str = "{{ messages[0].content }}<|end|><|start|>{{ opening | default('\n') }}";

#[test]
fn reasoning_and_answer_each_have_their_text_and_entries() {
    let [open, close] = THINKING_IDS;
    let script = [10, open, 104, 0xc3, 0xa9, 46, close, 9, 111, 107, 33];
    let folder = TinyModel::scripted(&script).save();
    std::fs::write(folder.path().join("chat_template.jinja"), TEMPLATE).unwrap();
    let servers = ["--draft-tokens 9", "--speculation off"].map(|flags| Server::start(folder.path(), flags));
    // The message holds the reply, for the drafter to find. Its markers are of another turn, and don't count.
    let messages = json!([{"role": "user", "content": "\n<think>hé.</think>\tok!<think>"}]);
    let base = json!({"messages": messages, "temperature": 0, "logprobs": true, "top_logprobs": 1});
    let opening = |text: &str| json!({"chat_template_kwargs": {"opening": text}});
    let cases: [(Value, Option<&str>, &str, &[&str]); 8] = [
        (json!({}), Some("hé."), "ok!", &["<think>", "</think>", "\t", "<|end|>"]),
        (opening("<think>"), Some("hé."), "ok!", &["</think>", "\t", "<|end|>"]),
        (opening("<think></think>"), None, "\tok!", &["<|end|>"]),
        (opening("h"), None, "é.</think>\tok!", &["<|end|>"]),
        (json!({"max_tokens": 3}), Some("h\u{fffd}"), "", &["<think>"]),
        (json!({"stop": [".", "\t", "!"]}), Some("hé."), "ok", &["<think>", "</think>", "\t", "!"]),
        (json!({"stop": ".o"}), Some("hé."), "ok!", &["<think>", "</think>", "\t", "<|end|>"]),
        (json!({"skip_special_tokens": false, "stop_token_ids": [close]}), Some("hé."), "", &["<think>", "</think>"]),
    ];
    for (options, reasoning, content, other) in cases {
        let reply = reply_in_every_form(&servers, &merged(&base, options.clone()));
        let choice = &reply["choices"][0];
        assert_eq!(choice["message"]["reasoning_content"].as_str(), reasoning, "{options}");
        assert_eq!(choice["message"]["content"], content, "{options}");
        assert_eq!(texts(&choice["logprobs"]["other"]), other, "{options}");
    }
    assert!(servers[0].metric("vllm:spec_decode_num_accepted_tokens_total", &[]) > 20.0);
    let completion = servers[0].post(COMPLETIONS, &json!({"prompt": "\n", "temperature": 0}));
    assert_eq!(completion["choices"][0]["text"], "<think>hé.</think>\tok!");
}

#[test]
fn gemmas_thought_channel_is_reasoning_without_its_title() {
    let [open, close] = THINKING_IDS;
    let folder = TinyModel::scripted(&[62, open, 116, 10, 104, 105, close, 111, 107]).save();
    let tokenizer = tokenizer_json().to_string().replace("</think>", "<channel|>").replace("<think>", "<|channel>");
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer).unwrap();
    std::fs::write(folder.path().join("chat_template.jinja"), "{{ messages[0].content }}<|start|>>").unwrap();
    let request = json!({"messages": [{"role": "user", "content": "a"}], "temperature": 0, "logprobs": true});
    let choice = &Server::start(folder.path(), "").post(CHAT, &request)["choices"][0];
    assert_eq!([&choice["message"]["reasoning_content"], &choice["message"]["content"]], ["hi", "ok"]);
    assert_eq!(texts(&choice["logprobs"]["other"]), ["<|channel>", "t", "\n", "<channel|>", "<|end|>"]);
}

/// OLMo's tokenizer splits the closing marker in these ways, and its template ends as this one does.
#[test]
fn olmos_markers_are_plain_text_that_shares_tokens_with_its_neighbours() {
    let spelled: [&[u8]; 8] = [b"so", b"</", b"th", b".</", b"think", b">\n\n", b">The", b" end"];
    let id = |text: &str| 200 + spelled.iter().position(|bytes| *bytes == text.as_bytes()).unwrap() as u32;
    let start = |script: &[u32], template: &str| {
        let folder = TinyModel::scripted(script).save();
        let mut tokenizer = respelled_tokenizer(200, &spelled);
        tokenizer["added_tokens"].as_array_mut().unwrap().truncate(2);
        std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
        std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
        ["--draft-tokens 9", "--speculation off"].map(|flags| Server::start(folder.path(), flags))
    };
    let template = "{# <function_calls> #}{{ messages[0].content }}<|start|><think>{{ rest }}";
    let script = |last| [&[62][..], &["so", "</", "th", ".</", "think", last, " end"].map(id)].concat();
    let spaced = start(&script(">\n\n"), template);
    let joined = start(&script(">The"), template);
    let base = json!({"messages": [{"role": "user", "content": "</think>"}], "temperature": 0, "logprobs": true});
    let regex = json!({"structured_outputs": {"regex": " end"}, "logit_bias": {id(">\n\n").to_string(): 1}});
    let cases: [(_, Value, Option<&str>, &str, &[&str]); 7] = [
        (&spaced, json!({}), Some("so</th."), " end", &["think", ">\n\n", "<|end|>"]),
        (&joined, json!({}), Some("so</th."), "The end", &["think", "<|end|>"]),
        (&joined, json!({"max_tokens": 5}), Some("so</th.</think"), "", &[]),
        (&joined, json!({"stop": [">", "so", "he"]}), Some("so</th."), "T", &["think"]),
        (&joined, json!({"chat_template_kwargs": {"rest": "</think>"}}), None, "so</th.</think>The end", &["<|end|>"]),
        (&spaced, regex.clone(), Some("so</th."), " end", &["think", ">\n\n", "<|end|>"]),
        // The grammar can't check an answer that begins within the marker's token, so that token is ruled out.
        (&joined, regex, Some("so</th."), " end", &["think", ">\n\n", "<|end|>"]),
    ];
    for (servers, options, reasoning, content, other) in cases {
        let reply = reply_in_every_form(servers, &merged(&base, options.clone()));
        let choice = &reply["choices"][0];
        assert_eq!(choice["message"]["reasoning_content"].as_str(), reasoning, "{options}");
        assert_eq!(choice["message"]["content"], content, "{options}");
        assert_eq!(texts(&choice["logprobs"]["other"]), other, "{options}");
    }
    let [other_family, _] = start(&script(">The"), "{{ messages[0].content }}<|start|><think>");
    assert_eq!(other_family.post(CHAT, &base)["choices"][0]["message"]["content"], "so</th.</think>The end");
}

#[test]
fn markers_are_those_that_the_template_writes_and_a_budget_ends_the_reasoning() {
    let [open, close] = THINKING_IDS;
    let folder = TinyModel::scripted(&[62, open, 97, 98, 99, close, 111, 107]).save();
    for [opening, closing] in
        [["[THINK]", "[/THINK]"], ["<|START_THINKING|>", "<|END_THINKING|>"], ["<seed:think>", "</seed:think>"]]
    {
        let tokenizer = tokenizer_json().to_string().replace("</think>", closing).replace("<think>", opening);
        std::fs::write(folder.path().join("tokenizer.json"), tokenizer).unwrap();
        std::fs::write(
            folder.path().join("chat_template.jinja"),
            format!("{{# {closing} #}}{{{{ messages[0].content }}}}<|start|>>"),
        )
        .unwrap();
        let servers = ["--draft-tokens 9", "--speculation off"].map(|flags| Server::start(folder.path(), flags));
        for (budget, reasoning) in [(-1, Some("abc")), (2, Some("ab")), (0, None)] {
            let request = json!({"messages": [{"role": "user", "content": "a"}], "temperature": 0, "logprobs": true, "thinking_token_budget": budget});
            let message = &reply_in_every_form(&servers, &request)["choices"][0]["message"];
            assert_eq!((message["reasoning"].as_str(), &message["content"]), (reasoning, &json!("ok")), "{opening}");
        }
    }
}

#[test]
fn the_template_gets_the_effort_and_earlier_reasoning_under_each_name() {
    let folder = TinyModel::random().save();
    let template =
        "{{ reasoning_effort }} {{ enable_thinking }} {{ messages[0].reasoning }}{{ messages[0].reasoning_content }}";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let server = Server::start(folder.path(), "");
    for (effort, name, wanted) in [("low", "reasoning", "low True hh"), ("none", "reasoning_content", "none False hh")]
    {
        let request = json!({"messages": [{"role": "assistant", name: "h"}], "reasoning_effort": effort});
        assert_eq!(ids(&server.post("/tokenize", &request)["tokens"]), byte_ids(wanted));
    }
}

#[test]
fn a_stop_string_may_spell_a_special_token() {
    let start = END_ID - 1;
    let folder = TinyModel::scripted(&[10, 97, 98, start, 99, 100]).save();
    let servers = ["--draft-tokens 9", "--speculation off"].map(|flags| Server::start(folder.path(), flags));
    let cases = [
        ("<|start|>", Some("ab")),
        ("b<|start|>c", Some("a")),
        ("bc", Some("a")),
        ("start", None),
        ("<|start|>d", None),
    ];
    for (stop, content) in cases {
        let request =
            json!({"messages": [{"role": "user", "content": "a"}], "temperature": 0, "logprobs": true, "stop": stop});
        let choice = &reply_in_every_form(&servers, &request)["choices"][0];
        assert_eq!(choice["message"]["content"], content.unwrap_or("abcd"), "{stop}");
        assert_eq!(choice["stop_reason"].as_str(), content.map(|_| stop));
    }
}
