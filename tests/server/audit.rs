//! `verirow audit`, on what a server really replied.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::families::fixture;
use crate::support::*;

pub fn record(server: &Server, path: &str, request: Value) -> Value {
    let reply =
        if request["stream"] == true { server.stream(path, &request).into() } else { server.post(path, &request) };
    json!({"path": path, "request": request, "reply": reply})
}

fn audit_text(model: &Path, flags: &str, text: &str) -> (i32, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), text).unwrap();
    let mut command = Command::new(binary());
    choose_gpu(&mut command, flags);
    let output =
        output_of(command.arg("audit").arg(file.path()).arg("--model").arg(model).args(flags.split_whitespace()));
    (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
}

/// Returns the exit status, and what was printed.
pub fn audit(model: &Path, flags: &str, records: &[Value]) -> (i32, String) {
    audit_text(model, flags, &String::from_iter(records.iter().map(|record| format!("{record}\n"))))
}

fn records(server: &Server) -> Vec<Value> {
    let chat = json!({"messages": [{"role": "user", "content": "abcab"}], "max_tokens": 90, "ignore_eos": true});
    let text = json!({"prompt": "abcab", "max_tokens": 90, "ignore_eos": true});
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "additionalProperties": false}}}]);
    let params =
        json!({"max_tokens": 70, "logprobs": 2, "top_k": 5, "prompt_logprobs": 1, "extra_args": {"prl_replay": true}});
    let requests = [
        (CHAT, merged(&chat, json!({"logprobs": true, "top_logprobs": 3, "seed": 1}))),
        (COMPLETIONS, merged(&text, json!({"logprobs": 2, "seed": 2}))),
        (GENERATE, json!({"token_ids": [97, 98, 99], "sampling_params": params})),
        (CHAT, merged(&chat, json!({"seed": 3}))),
        (
            CHAT,
            merged(
                &chat,
                json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false, "ignore_eos": false, "seed": 4}),
            ),
        ),
        (CHAT, merged(&chat, json!({"n": 3, "logprobs": true, "stop": ["cc"], "presence_penalty": 0.3, "seed": -1}))),
        (
            COMPLETIONS,
            merged(&text, json!({"prompt": ["ab", "cabc"], "n": 2, "echo": true, "logprobs": 1, "seed": -7})),
        ),
        (COMPLETIONS, merged(&text, json!({"echo": true, "logprobs": 0, "max_tokens": 0}))),
        (
            COMPLETIONS,
            merged(
                &text,
                json!({"temperature": 0, "structured_outputs": {"regex": "a(bc|é){9}"}, "ignore_eos": false}),
            ),
        ),
    ];
    let streamed = requests.clone().map(|(path, request)| (path, merged(&request, json!({"stream": true}))));
    requests.into_iter().chain(streamed).map(|(path, request)| record(server, path, request)).collect()
}

#[test]
fn true_replies_hold_on_every_route_however_the_file_was_saved() {
    let folder = TinyModel::random().save();
    let records = records(&Server::start(folder.path(), "--draft-tokens 3 --served-model-name other"));
    let lines = String::from_iter(records.iter().map(|record| format!("{record}\r\n\r\n")));
    let (status, printed) = audit_text(folder.path(), "", &format!("\u{feff}{}", lines.trim_end()));
    assert!(status == 0 && printed.starts_with("Replies that hold: 18 ("), "{printed}");
}

#[test]
fn hybrids_experts_adapters_and_dated_templates_can_be_audited() {
    let flags = "--max-model-len 192 --enable-return-routed-experts";
    let model = fixture("qwen3_5_moe-multimodal");
    let request = json!({"prompt": "a cat", "max_tokens": 500, "logprobs": 1, "ignore_eos": true});
    let routed = [record(&Server::start(&model, flags), COMPLETIONS, request.clone())];
    assert_eq!(audit(&model, flags, &routed).0, 0);
    let (status, printed) = audit(&model, "--max-model-len 192", &routed);
    assert!(status == 2 && printed.contains("no `choices[0].routed_experts`"), "{printed}");

    let folder = TinyModel::random().save();
    let files = Broadcasts::new();
    let flags =
        format!("--lora-modules tuned={}", files.adapter("tuned", &TinyAdapter::on_every_module(1, 4)).display());
    let adapted = [record(
        &Server::start(folder.path(), &flags),
        COMPLETIONS,
        merged(&request, json!({"model": "tuned", "max_tokens": 9})),
    )];
    assert_eq!([audit(folder.path(), &flags, &adapted).0, audit(folder.path(), "", &adapted).0], [0, 2]);

    std::fs::write(folder.path().join("chat_template.jinja"), "{{ strftime_now('%d %b') }}{{ messages[0].content }}")
        .unwrap();
    let chat = json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 9, "logprobs": true});
    let mut dated = [record(&Server::start(folder.path(), ""), CHAT, chat)];
    assert_eq!(audit(folder.path(), "", &dated).0, 0);
    dated[0]["reply"]["created"] = (dated[0]["reply"]["created"].as_i64().unwrap() - 86_400).into();
    assert_eq!(audit(folder.path(), "", &dated).0, 1, "the prompt has the reply's date");
}

type Edit = fn(&mut Value);

fn check_edits(wanted_status: i32, verdict: &str, edits: &[(usize, &str, Edit, &str)]) {
    let folder = TinyModel::random().save();
    let records = records(&Server::start(folder.path(), ""));
    let edited = edits.iter().map(|&(index, pointer, edit, _)| {
        let mut record = records[index].clone();
        edit(record.pointer_mut(pointer).unwrap());
        record
    });
    let (status, printed) = audit(folder.path(), "", &Vec::from_iter([records[0].clone()].into_iter().chain(edited)));
    assert!(status == wanted_status && printed.lines().count() == edits.len() + 1, "{printed}");
    for ((line, number), (.., cause)) in printed.lines().zip(2..).zip(edits) {
        assert!(line.starts_with(&format!("line {number} {verdict}: ")) && line.contains(cause), "{cause}: {printed}");
    }
}

#[test]
fn an_edited_reseeded_or_shortened_reply_fails_at_its_token() {
    let next_float: Edit = |logprob| *logprob = f64::from((logprob.as_f64().unwrap() as f32).next_down()).into();
    let other_id: Edit = |id| *id = (id.as_u64().unwrap() ^ 1).into();
    let shorter: Edit = |list| drop(list.as_array_mut().unwrap().pop());
    let reseeded: Edit = |record| (record["request"]["seed"], record["reply"]["seed"]) = (9.into(), 9.into());
    check_edits(
        1,
        "fails",
        &[
            (1, "/reply/choices/0/logprobs/token_ids/70", other_id, "choice 0, token 70: the reply has"),
            (2, "/reply/choices/0/token_ids/0", other_id, "choice 0, token 0: the reply has"),
            (0, "/reply/choices/0/logprobs/content/7/logprob", next_float, "content[7].logprob` is"),
            (0, "/reply/choices/0/logprobs/content/8/top_logprobs/2/logprob", next_float, "content[8].top_logprobs[2]"),
            (7, "/reply/choices/0/logprobs/token_logprobs/2", next_float, "token_logprobs[2]` is"),
            (1, "/reply/choices/0/logprobs/top_logprobs/3", |top| top["zz"] = (-9.5).into(), "top_logprobs[3].zz"),
            (1, "/reply/choices/0/logprobs/top_logprobs/3", |top| top["id"] = (-9.5).into(), "top_logprobs[3].id"),
            (1, "/reply/choices/0/logprobs/token_ids", shorter, "token 89: the reply is cut short"),
            (
                1,
                "/reply/choices/0/logprobs/token_ids",
                |ids| ids.as_array_mut().unwrap().push(5.into()),
                "should have ended",
            ),
            (1, "/reply/choices/0/finish_reason", |reason| *reason = "stop".into(), "finish_reason` is"),
            (1, "/reply/choices/0/text", |text| *text = "other".into(), "text` is"),
            (1, "", reseeded, "but the seed picks"),
            (3, "", reseeded, "but the seed picks"),
            (1, "/request/seed", other_id, "the reply has the seed 2, and the request 3"),
            (1, "/request/prompt", |prompt| *prompt = "bbcab".into(), "choice 0, token"),
            (3, "/reply/choices/0/message/content", |text| *text = Value::Null, "is cut short"),
            (
                3,
                "/reply/choices/0/message/content",
                |text| *text = format!("{}!", text.as_str().unwrap()).into(),
                "content` is",
            ),
            (3, "/reply/choices/0/message", |message| message["tool_calls"] = json!([{"id": "x"}]), "tool_calls` is"),
            (3, "/reply/usage/completion_tokens", other_id, "usage.completion_tokens` is"),
            (4, "/reply/choices/0/message/tool_calls/0/function/name", |name| *name = "g".into(), "name` is"),
            (4, "/reply/choices/0/message/tool_calls", |calls| *calls = Value::Null, "tool_calls` is"),
            (5, "/reply/choices", shorter, "has 2 choices, and should have 3"),
            (10, "/reply", shorter, "is cut short"),
        ],
    );
}

#[test]
fn a_record_that_lacks_what_the_check_needs_is_neither_true_nor_false() {
    let removed: Edit = |value| *value = Value::Null;
    let without_seeds: Edit = |reply| {
        reply["seed"] = Value::Null;
        reply["choices"][0]["seed"] = Value::Null;
    };
    check_edits(
        2,
        "can't be checked",
        &[
            (0, "/reply/system_fingerprint", |text| *text = "other\nline 1 fails".into(), "its fingerprint is other"),
            (0, "/reply/system_fingerprint", removed, "no `system_fingerprint`"),
            (2, "/reply", without_seeds, "has the `seed`"),
            (0, "/reply/choices/0/logprobs", removed, "lacks `choices[0].logprobs`"),
            (0, "/reply/choices", removed, "lacks `choices`"),
            (0, "/reply", |reply| *reply = json!({"error": {}}), "is an error"),
            (0, "/path", |path| *path = "/tokenize".into(), "no route that generates or scores"),
            (0, "/request/max_tokens", |limit| *limit = "x".into(), "`max_tokens` must be"),
            (0, "/request", removed, "needs a `path`"),
            (0, "", |record| *record = json!([1]), "needs a `path`"),
        ],
    );
    let folder = TinyModel::random().save();
    let (status, printed) = audit_text(folder.path(), "", "{\"path\": ");
    assert!(status == 2 && printed.starts_with("line 1 can't be checked: it is not one JSON value"), "{printed}");
    assert_eq!([audit_text(folder.path(), "", "\n").0, audit_text(Path::new("/no/such/model"), "", "{}").0], [2, 2]);
}
