//! `verirow audit` on what a training run or a batch leaves: several versions, aborts, adapters and batch files.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::audit::record;
use crate::support::*;

const CONTEXT: &str = "--max-model-len 32768 --kv-cache-tokens 200000";
/// No reply here gets this long, because each is ended by an update or by an abort.
const MAX_TOKENS: usize = 30_000;
const FAILS: &str = "fails";
const UNKNOWN: &str = "can't be checked";

struct Audit {
    status: i32,
    findings: String,
    log: String,
}

impl Audit {
    fn of_command(command: &mut Command) -> Self {
        let output = output_of(command.env("VERIROW_LOG", "verirow=info"));
        Self {
            status: output.status.code().unwrap(),
            findings: String::from_utf8(output.stdout).unwrap(),
            log: String::from_utf8(output.stderr).unwrap(),
        }
    }

    fn of_file(file: &Path, model: &Path, flags: &str) -> Self {
        let mut command = Command::new(binary());
        choose_gpu(&mut command, flags);
        command.arg("audit").arg(file).arg("--model").arg(model);
        Self::of_command(command.args(CONTEXT.split_whitespace()).args(flags.split_whitespace()))
    }

    fn of_records(records: &[Value], model: &Path, flags: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self::of_file(&write_lines(folder.path(), "records.jsonl", records), model, flags)
    }

    #[track_caller]
    fn assert_all_hold(&self, count: usize) {
        let totals = format!("Replies that hold: {count} (");
        assert!(self.status == 0 && self.findings.starts_with(&totals), "{}{}", self.findings, self.log);
    }

    /// Asserts that the lines from `first_line` on have these verdicts and causes, and that no other has a finding.
    #[track_caller]
    fn assert_findings(&self, first_line: usize, wanted: &[(&str, &str)]) {
        assert_eq!(self.findings.lines().count(), wanted.len() + 1, "{}{}", self.findings, self.log);
        for ((finding, number), (verdict, cause)) in self.findings.lines().zip(first_line..).zip(wanted) {
            let start = format!("line {number} {verdict}: ");
            assert!(finding.starts_with(&start) && finding.contains(cause), "{start}{cause}\n{}", self.findings);
        }
    }

    fn logged(&self, text: &str) -> usize {
        self.log.lines().filter(|line| line.contains(text)).count()
    }
}

/// Writes the lines as an editor on Windows might, so that their offsets aren't the sums of their lengths.
fn write_lines(folder: &Path, name: &str, lines: &[Value]) -> PathBuf {
    let text = Vec::from_iter(lines.iter().map(Value::to_string)).join("\r\n");
    std::fs::write(folder.join(name), format!("\u{feff}{text}\r\n\r\n")).unwrap();
    folder.join(name)
}

fn edited(record: &Value, pointer: &str, edit: impl FnOnce(&mut Value)) -> Value {
    let mut record = record.clone();
    edit(record.pointer_mut(pointer).unwrap_or_else(|| panic!("no {pointer}")));
    record
}

fn add_one(number: &mut Value) {
    *number = (number.as_u64().unwrap() + 1).into();
}

fn next_float(logprob: &mut Value) {
    *logprob = f64::from((logprob.as_f64().unwrap() as f32).next_down()).into();
}

fn prepend_letter(text: &mut Value) {
    *text = format!("b{}", text.as_str().unwrap()).into();
}

/// Returns six requests with `options`, and then the same ones as streams. Only the first three get token ids.
fn on_every_route(options: Value) -> Vec<(&'static str, Value)> {
    let options = merged(&options, json!({"max_tokens": MAX_TOKENS}));
    let with = |fields: Value| merged(&options, fields);
    let messages = json!([{"role": "user", "content": "abcab"}]);
    let letters = json!([97, 98, 99, END_ID]);
    let params = with(json!({"logprobs": 1, "prompt_logprobs": 1}));
    let whole = [
        (GENERATE, json!({"token_ids": [99, 98, 97], "sampling_params": params})),
        (CHAT, with(json!({"messages": messages, "logprobs": true, "n": 2}))),
        (MESSAGES, with(json!({"messages": messages, "allowed_token_ids": letters, "return_token_ids": true}))),
        (CHAT, with(json!({"messages": messages, "structured_outputs": {"regex": "(a|bc)+b?"}}))),
        (COMPLETIONS, with(json!({"prompt": "bca", "echo": true, "logprobs": 1, "stop": ["abcabz"]}))),
        (RESPONSES, with(json!({"input": messages, "allowed_token_ids": letters}))),
    ];
    let streamed = whole.clone().map(|(path, request)| (path, merged(&request, json!({"stream": true}))));
    whole.into_iter().chain(streamed).collect()
}

/// Queues the requests on a paused server, and records their replies. `control` must make them end.
fn record_under(server: &Server, requests: &[(&str, Value)], control: impl FnOnce()) -> Vec<Value> {
    let prompts = |request: &Value| request["prompt"].as_array().map_or(1, Vec::len) as f64;
    let sequences: f64 =
        requests.iter().map(|(_, request)| request["n"].as_f64().unwrap_or(1.0) * prompts(request)).sum();
    server.order("/pause?mode=keep");
    std::thread::scope(|scope| {
        let mut replies = Vec::new();
        for (path, request) in requests {
            replies.push(scope.spawn(move || record(server, path, request.clone())));
        }
        server.wait_for_metric("vllm:num_requests_waiting", &[], sequences);
        control();
        replies.into_iter().map(|reply| reply.join().unwrap()).collect()
    })
}

/// Resumes a paused server until every sequence has gained a few tokens, and pauses it again.
fn run_briefly(server: &Server) {
    let before = server.metric(GENERATED, &[]);
    server.order("/resume");
    server.wait_until(GENERATED, &[], |now| now > before + 80.0);
    server.order("/pause?mode=keep");
}

/// A step has room for the whole context of every sequence, so all of them gain tokens in each step.
fn start(model: &Path, broadcasts: &Broadcasts) -> Server {
    Server::start(model, &format!("{CONTEXT} --max-batch-tokens 65536 --speculation off {}", broadcasts.flag()))
}

#[test]
fn each_span_is_checked_against_its_own_weights() {
    let base = TinyModel::at_step(0).save();
    let broadcasts = Broadcasts::new();
    // Only the last weights overcome the bias against the end token, and they do so at once.
    let mut ending = TinyModel::at_step(2);
    ending.tensors.get_mut("lm_head.weight").unwrap()[END_ID as usize][0] = 1024.0;
    let steps = [("step_2", TinyModel::at_step(1)), ("step_3", TinyModel::at_step(0)), ("step_10", ending)];
    let folders = steps.map(|(name, model)| broadcasts.weights(&format!("run/broadcasts/{name}"), &model));
    std::fs::write(broadcasts.folder("run/broadcasts/step_1").join("model.safetensors"), "cut off").unwrap();
    broadcasts.folder("run/logs");

    let server = start(base.path(), &broadcasts);
    let options = json!({"seed": 5, "presence_penalty": 0.4, "logit_bias": {(END_ID.to_string()): -100}});
    let records = record_under(&server, &on_every_route(options), || {
        for folder in &folders {
            run_briefly(&server);
            server.update(folder);
        }
        server.order("/resume");
    });
    drop(server);
    let rollout = &records[0];
    let choice = &rollout["reply"]["choices"][0];
    let fingerprints = list(&choice["system_fingerprints"]);
    assert!(fingerprints.len() == 4 && fingerprints[0] == fingerprints[2] && choice["finish_reason"] == "stop");

    let boundary = choice["weight_versions"][0]["end"].as_u64().unwrap();
    let spans = "/reply/choices/0/weight_versions";
    let early_end = edited(rollout, &format!("{spans}/0/end"), |end| *end = (boundary - 1).into());
    let forged = [
        edited(&early_end, &format!("{spans}/1/start"), |start| *start = (boundary - 1).into()),
        early_end.clone(),
        edited(rollout, "/reply/choices/0/system_fingerprints/1", |second| *second = fingerprints[0].clone()),
        edited(rollout, &format!("/reply/choices/0/token_ids/{boundary}"), add_one),
        edited(rollout, &format!("/reply/choices/0/logprobs/content/{boundary}/logprob"), next_float),
        edited(rollout, "/reply/prompt_logprobs/1/98/logprob", next_float),
        edited(rollout, "/reply/system_fingerprint", |latest| *latest = fingerprints[1].clone()),
        edited(&records[3], "/reply/choices/0/message/content", prepend_letter),
        edited(&records[3], &format!("{spans}/3/end"), add_one),
        edited(&records[3], spans, |spans| *spans = Value::Null),
    ];
    let second = fingerprints[1].as_str().unwrap();
    let audit = Audit::of_records(&[&records[..], &forged[..]].concat(), base.path(), &broadcasts.flag());
    let findings = [
        (FAILS, ""),
        (FAILS, "don't cover its tokens"),
        (FAILS, ""),
        (FAILS, "choice 0"),
        (FAILS, "logprob` is"),
        (FAILS, "prompt_logprobs[1]"),
        (FAILS, "no choice ends with"),
        (FAILS, "choice 0"),
        (FAILS, ""),
        (UNKNOWN, second),
    ];
    audit.assert_findings(records.len() + 1, &findings);
    assert_eq!(["loaded weights", "step_2", "step_3", "step_10"].map(|text| audit.logged(text)), [3, 1, 1, 1]);
    assert_eq!(audit.logged("run/logs: it has neither"), 1);

    Audit::of_records(&records[..1], base.path(), "").assert_findings(1, &[(UNKNOWN, "pass --updates-from")]);

    // The second weights now come last. That costs a further load only if a reply has no token ids.
    let moved = folders[0].with_file_name("unlabelled");
    std::fs::rename(&folders[0], &moved).unwrap();
    let with_ids = Audit::of_records(&records[..3], base.path(), &broadcasts.flag());
    with_ids.assert_all_hold(3);
    assert_eq!([with_ids.logged("loaded weights"), with_ids.logged("step_1: ")], [3, 1], "{}", with_ids.log);
    Audit::of_records(&records[3..4], base.path(), &broadcasts.flag()).assert_all_hold(1);

    // Only `--model` now has the third span's weights, and a reply without token ids needs them after the second's.
    std::fs::remove_dir_all(&folders[1]).unwrap();
    Audit::of_records(&records[3..4], base.path(), &broadcasts.flag()).assert_all_hold(1);

    std::fs::remove_dir_all(moved).unwrap();
    let lacking = Audit::of_records(&records[2..4], base.path(), &broadcasts.flag());
    lacking.assert_findings(1, &[(UNKNOWN, second); 2]);
    assert_eq!(lacking.status, 2);
}

/// The audit checks the second span by resuming the reply after the first, with its penalties and its noise.
#[test]
fn on_cuda_a_resumed_reply_that_meets_an_update_holds() {
    let base = TinyModel::at_step(0).save();
    let broadcasts = Broadcasts::new();
    let update = broadcasts.weights("step_1", &TinyModel::at_step(1));
    let flags = format!("--device cuda {}", broadcasts.flag());
    let server = Server::start(base.path(), &format!("{CONTEXT} --speculation off {flags}"));
    let params =
        json!({"seed": 5, "presence_penalty": 0.4, "logprobs": 1, "max_tokens": MAX_TOKENS, "ignore_eos": true});
    let params = merged(&params, json!({"resume_token_ids": [97, 97, 98]}));
    let request = json!({"token_ids": [99, 98, 97], "sampling_params": params});
    let records = record_under(&server, &[(GENERATE, request)], || {
        run_briefly(&server);
        server.update(&update);
        run_briefly(&server);
        server.order("/abort_requests");
    });
    let spans = list(&records[0]["reply"]["choices"][0]["weight_versions"]);
    assert_eq!(spans.len(), 2);
    let forged =
        edited(&records[0], &format!("/reply/choices/0/logprobs/content/{}/logprob", spans[1]["start"]), next_float);
    let audit = Audit::of_records(&[records[0].clone(), forged], base.path(), &flags);
    audit.assert_findings(2, &[(FAILS, "logprob` is")]);
}

#[test]
fn an_aborted_reply_holds_if_its_tokens_do() {
    // The model repeats `a` without end, and ends at once after `b`.
    let mut model = TinyModel::scripted(&byte_ids("\naa"));
    model.config["max_position_embeddings"] = 200_000.into();
    let base = model.save();
    let broadcasts = Broadcasts::new();
    let server = start(base.path(), &broadcasts);
    let mut requests = on_every_route(json!({"temperature": 0}));
    let one_ends = json!({"prompt": ["a", "b"], "temperature": 0, "max_tokens": MAX_TOKENS, "return_token_ids": true});
    requests.push((COMPLETIONS, one_ends));
    let empty = record_under(&server, &requests, || drop(server.order("/abort_requests")));
    let begun = record_under(&server, &requests, || {
        run_briefly(&server);
        server.order("/abort_requests");
    });
    drop(server);
    let partly_aborted = &begun[12];
    let reasons = [0, 1].map(|choice| partly_aborted["reply"]["choices"][choice]["finish_reason"].as_str().unwrap());
    assert_eq!(reasons, ["abort", "stop"]);
    assert_eq!(empty[0]["reply"]["choices"][0]["token_ids"], json!([]));

    let forged = [
        edited(&begun[0], "/reply/choices/0/token_ids/1", add_one),
        edited(&begun[0], "/reply/choices/0/token_ids", |ids| drop(ids.as_array_mut().unwrap().pop())),
        edited(&begun[0], "/reply/choices/0/logprobs/content/1/logprob", next_float),
        edited(&begun[0], "/reply/choices/0/finish_reason", |reason| *reason = "length".into()),
        edited(&begun[3], "/reply/choices/0/message/content", prepend_letter),
        edited(&begun[3], "/reply/choices/0/weight_versions/0/end", add_one),
        edited(&begun[3], "/reply/choices/0/weight_versions/0/start", add_one),
        edited(&empty[3], "/reply/choices/0/weight_versions/0/start", add_one),
        edited(&begun[0], "/reply/choices/0/weight_versions/0/start", |start| *start = Value::Null),
        edited(&begun[3], "/reply/usage/completion_tokens", add_one),
        edited(&begun[5], "/reply/output/0/content/0/text", prepend_letter),
        edited(&empty[3], "/reply/choices/0/message/content", prepend_letter),
        edited(partly_aborted, "/reply/choices/1/finish_reason", |reason| *reason = "abort".into()),
    ];
    let records = [&empty[..], &begun[..], &forged[..]].concat();
    for flags in [String::new(), broadcasts.flag()] {
        let audit = Audit::of_records(&records, base.path(), &flags);
        audit.assert_findings(27, &[(FAILS, ""); 13]);
        assert!(audit.findings.contains("of which 26 aborted"), "{}", audit.findings);
    }
}

#[test]
fn adapters_are_found_by_fingerprint_whatever_their_name() {
    let base = TinyModel::at_step(0).save();
    let broadcasts = Broadcasts::new();
    let server = start(base.path(), &broadcasts);
    let text = json!({"model": "policy", "prompt": "abc", "logprobs": 1, "ignore_eos": true});
    let scores = json!({"model": "policy", "prompt": "abc", "candidates": [[97], [98, 99]]});
    let mut records = Vec::new();
    for seed in [1, 2] {
        let folder = broadcasts.adapter(&format!(".adapters/v{seed}"), &TinyAdapter::on_every_module(seed, 4));
        server.post("/load_lora_adapter", &json!({"lora_name": "policy", "lora_path": folder, "load_inplace": true}));
        records.push(record(&server, COMPLETIONS, text.clone()));
        records.push(record(&server, "/v1/likelihoods", scores.clone()));
    }
    let endless = merged(&text, json!({"max_tokens": MAX_TOKENS}));
    records.extend(record_under(&server, &[(COMPLETIONS, endless)], || {
        run_briefly(&server);
        server.update(&broadcasts.weights("step_1", &TinyModel::at_step(1)));
        run_briefly(&server);
        server.order("/abort_requests");
        server.order("/resume");
    }));
    records.push(record(&server, "/v1/likelihoods", merged(&scores, json!({"model": null}))));
    drop(server);
    assert_eq!(list(&records[4]["reply"]["choices"][0]["system_fingerprints"]).len(), 2);

    let of_second = records[2]["reply"]["system_fingerprint"].clone();
    let of_none = format!("{}0", of_second.as_str().unwrap());
    records.push(edited(&records[1], "/reply/system_fingerprint", |fingerprint| *fingerprint = of_second));
    records.push(edited(&records[0], "/reply/system_fingerprint", |fingerprint| *fingerprint = json!(of_none)));
    let audit = Audit::of_records(&records, base.path(), &broadcasts.flag());
    audit.assert_findings(7, &[(FAILS, "`data[0]."), (UNKNOWN, of_none.as_str())]);
    assert_eq!([audit.logged("loaded an adapter"), audit.logged("loaded weights")], [2, 1], "{}", audit.log);
}

#[test]
fn a_batch_is_paired_by_custom_id_across_its_shards() {
    let model = TinyModel::endless().save();
    let server = Server::start(model.path(), CONTEXT);
    let bodies = ["a", "b", "c"].map(|prompt| json!({"prompt": prompt, "logprobs": 0, "ignore_eos": true}));
    let replies = server.post_together(COMPLETIONS, &bodies);
    drop(server);
    let input = |id: &str, body: &Value| json!({"custom_id": id, "method": "POST", "url": COMPLETIONS, "body": body});
    let output = |id: &str, body: &Value| {
        let response = json!({"status_code": 200, "body": body});
        json!({"custom_id": id, "response": response, "error": null})
    };
    let folder = tempfile::tempdir().unwrap();
    let audit = |inputs: &[Value], shards: [&[Value]; 2], flags: &str| {
        let first = write_lines(folder.path(), "out-0", shards[0]);
        let second = write_lines(folder.path(), "out-1", shards[1]);
        let flags = format!("--batch-output {} {} {flags}", first.display(), second.display());
        Audit::of_file(&write_lines(folder.path(), "in", inputs), model.path(), &flags)
    };

    let mut inputs = vec![input("a", &bodies[0]), input("b", &bodies[1]), input("c", &bodies[2])];
    let first = [output("c", &replies[2]), output("a", &replies[0])];
    let broadcasts = Broadcasts::new();
    for flags in [String::new(), broadcasts.flag()] {
        audit(&inputs, [&first, &[output("b", &replies[1])]], &flags).assert_all_hold(3);
    }

    inputs.extend(["failed", "unanswered", "twice", "twice"].map(|id| input(id, &bodies[0])));
    let second = [
        output("b", &edited(&replies[1], "/choices/0/logprobs/token_logprobs/3", next_float)),
        output("a", &replies[0]),
        output("stray", &replies[0]),
        json!({"custom_id": "failed", "response": {"status_code": 400, "body": {"error": {"message": "Too long."}}}}),
        output("twice", &replies[0]),
    ];
    let audit = audit(&inputs, [&first, &second], "");
    let findings = audit.findings.replace(&format!("{}/", folder.path().display()), "");
    let wanted = [
        r#"out-1 line 1 ("b") fails: `choices[0].logprobs.token_logprobs[3]` is"#,
        r#"out-1 line 2 ("a") can't be checked: out-0 line 2 has the same"#,
        r#"out-1 line 3 ("stray") can't be checked: no input has"#,
        r#"out-1 line 4 ("failed") can't be checked: the request failed with status 400: Too long."#,
        r#"out-1 line 5 ("twice") can't be checked: lines 6 and 7 of the input"#,
        r#"in line 5 ("unanswered") can't be checked: no output has"#,
        r#"in line 7 ("twice") can't be checked: line 6 has the same"#,
        "Replies that hold: 2 (",
    ];
    assert!(audit.status == 1 && findings.lines().count() == wanted.len(), "{findings}{}", audit.log);
    assert!(findings.lines().zip(wanted).all(|(finding, start)| finding.starts_with(start)), "{findings}");
}

#[test]
fn a_pipe_is_read_unless_the_audit_must_read_it_again() {
    let model = TinyModel::random().save();
    let request = json!({"prompt": "a"});
    let records = [record(&Server::start(model.path(), ""), COMPLETIONS, request)];
    let folder = tempfile::tempdir().unwrap();
    let file = write_lines(folder.path(), "records.jsonl", &records);
    let piped = |flags: &str| {
        let script = format!(r#"cat "$1" | "$0" audit /dev/stdin --model "$2" {flags}"#);
        Audit::of_command(Command::new("sh").arg("-c").arg(script).arg(binary()).arg(&file).arg(model.path()))
    };
    piped("").assert_all_hold(1);
    let refused = piped(r#"--updates-from "$2""#);
    assert!(refused.status == 2 && refused.log.contains("must be a plain file"), "{}", refused.log);
}
