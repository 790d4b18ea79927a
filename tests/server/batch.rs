//! `verirow batch`: its replies against the server's, and what it does with the files that it finds.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// These fields differ between two runs of one request.
const VARYING: [&str; 12] = [
    "id",
    "request_id",
    "created",
    "created_at",
    "completed_at",
    "x_created",
    "seed",
    "kept_drafts",
    "cached_tokens",
    "cache_read_input_tokens",
    "completion_tokens_details",
    "provider_specific_fields",
];

/// A model, and a folder for the files of one batch.
struct Job {
    model: TempDir,
    folder: TempDir,
}

#[derive(Debug)]
struct Ending {
    status: i32,
    stdout: String,
    stderr: String,
}

/// A run in the background, which ends with the test.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

fn ending_of(command: &mut Command) -> Ending {
    let output = output_of(command);
    let stdout = String::from_utf8(output.stdout).unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    Ending { status: output.status.code().unwrap(), stdout, stderr }
}

impl Job {
    fn new(input: impl AsRef<[u8]>) -> Self {
        let job = Self { model: TinyModel::random().save(), folder: tempfile::tempdir().unwrap() };
        job.write("in.jsonl", input);
        job
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    /// Adds `batch` and its arguments to a command. The files are `in.jsonl` and `out.jsonl` unless `arguments` has an
    /// `--output`.
    fn with_arguments(&self, mut command: Command, arguments: &str) -> Command {
        command.current_dir(self.folder.path()).arg("batch").args(arguments.split_whitespace());
        if !arguments.contains("--output") {
            command.args(["in.jsonl", "--output", "out.jsonl"]);
        }
        command.args(["--served-model-name", "m", "--threads", "1", "--model"]).arg(self.model.path());
        command
    }

    fn command(&self, arguments: &str) -> Command {
        self.with_arguments(Command::new(binary()), arguments)
    }

    fn run(&self, arguments: &str, status: i32) -> Ending {
        let ending = ending_of(&mut self.command(arguments));
        assert_eq!(ending.status, status, "{ending:?}");
        ending
    }

    /// Starts a run, and waits for its first line.
    fn start(&self, arguments: &str) -> Running {
        let running = Running(self.command(arguments).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        wait_until("a line of output", || fs::read(self.path("out.jsonl")).is_ok_and(|bytes| bytes.contains(&b'\n')));
        running
    }

    /// Checks that a run is refused with these words, and that it leaves the files as they were.
    fn assert_refused(&self, arguments: &str, words: &str) {
        let files = || ["in.jsonl", "out.jsonl", "out.jsonl.state"].map(|name| fs::read(self.path(name)).ok());
        let before = files();
        let ending = self.run(arguments, 2);
        assert!(ending.stderr.contains(words) && ending.stdout.is_empty(), "{words}: {ending:?}");
        assert!(files() == before, "{words}: a file changed");
    }

    /// Returns an output's lines by the numbers of their input lines. No input line may have two.
    fn lines_of(&self, name: &str) -> BTreeMap<usize, Value> {
        let mut lines = BTreeMap::new();
        for text in String::from_utf8(self.read(name)).unwrap().lines() {
            let line: Value = serde_json::from_str(text).unwrap();
            let number: usize = line["id"].as_str().unwrap().split('_').nth(2).unwrap().parse().unwrap();
            assert!(lines.insert(number, line).is_none(), "line {number} is doubled");
        }
        lines
    }

    /// Returns the parts of an output that must never vary, in the input's order.
    fn results_of(&self, name: &str) -> Vec<Value> {
        self.lines_of(name).into_values().map(steady).collect()
    }
}

fn steady(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(steady).collect(),
        Value::Object(fields) => {
            let kept = fields.into_iter().filter(|(name, _)| !VARYING.contains(&name.as_str()));
            Value::Object(kept.map(|(name, field)| (name, steady(field))).collect())
        }
        other => other,
    }
}

fn line(custom_id: &str, url: &str, body: Value) -> String {
    format!("{}\n", json!({"custom_id": custom_id, "method": "POST", "url": url, "body": body}))
}

fn completions(count: usize, max_tokens: usize) -> String {
    let body = |seed: usize| json!({"prompt": "abc", "max_tokens": max_tokens, "logprobs": 1, "seed": seed});
    (0..count).map(|index| line(&format!("é{index}"), COMPLETIONS, body(index))).collect()
}

#[test]
fn every_route_gives_the_servers_reply_or_error() {
    let messages = json!([{"role": "user", "content": "abcab"}]);
    let chat = json!({"messages": messages, "max_tokens": 9, "logprobs": true, "top_logprobs": 2, "seed": 1});
    let text = json!({"prompt": ["ab", "cab"], "n": 2, "max_tokens": 9, "echo": true, "logprobs": 1, "seed": 2});
    let noul = json!({"type": "noul", "instructions": "Is it a cab?"});
    let served = [
        (CHAT, chat.clone()),
        (CHAT_BATCH, merged(&chat, json!({"messages": [messages, messages]}))),
        (COMPLETIONS, text.clone()),
        (COMPLETIONS, merged(&text, json!({"model": "tuned"}))),
        (COMPLETIONS, json!({"prompt": "a", "seed": 3, "structured_outputs": {"regex": "a(bc|é){3}"}})),
        (GENERATE, json!({"token_ids": [97, 98], "sampling_params": {"max_tokens": 9, "logprobs": 2, "seed": 4}})),
        (RESPONSES, json!({"input": "bca", "max_output_tokens": 16, "temperature": 0})),
        (
            MESSAGES,
            json!({"model": "m", "messages": [{"role": "user", "content": "cc"}], "max_tokens": 9, "temperature": 0}),
        ),
        ("/invocations", text.clone()),
        ("/v1/likelihoods", json!({"prompt": "abc", "candidates": ["a", "bc"]})),
        ("/v1/systemone", json!({"model": "m", "state": "abc", "questions": {"q": noul}})),
        ("/v1/decisions", json!({"input": "a", "questions": [{"type": "predicate", "instructions": "Q"}]})),
        ("/pooling", json!({"input": "abc", "task": "embed"})),
    ];
    let refused = [
        (COMPLETIONS, json!({"prompt": "a", "temperature": -1})),
        (COMPLETIONS, json!({"prompt": "a", "model": "other"})),
        (COMPLETIONS, json!([])),
        (MESSAGES, json!({"model": "m", "messages": 1, "max_tokens": 9})),
        ("/v1/systemone", json!({"model": "m", "state": "abc"})),
        ("/classify", json!({"input": "abc"})),
    ];
    let requests = [served.as_slice(), refused.as_slice()].concat();
    let numbered = requests.iter().enumerate();
    let job =
        Job::new(String::from_iter(numbered.map(|(index, (url, body))| line(&index.to_string(), url, body.clone()))));
    let adapters = Broadcasts::new();
    let adapter = adapters.adapter("tuned", &TinyAdapter::on_every_module(1, 2));
    let flags = format!("--lora-modules tuned={}", adapter.display());

    let ending = job.run(&format!("in.jsonl --output out.jsonl {flags}"), 1);
    assert_eq!(ending.stdout, "Lines: 19. Succeeded: 13. Failed: 6. The first to fail is line 14 of the input.\n");
    let lines = job.lines_of("out.jsonl");
    let server = Server::start(job.model.path(), &format!("--served-model-name m {flags}"));
    for (index, (url, body)) in requests.iter().enumerate() {
        let (status, reply) = server.try_post(url, body);
        let response = json!({"status_code": status, "body": reply});
        let wanted = json!({"custom_id": index.to_string(), "response": response, "error": null});
        let found = &lines[&(index + 1)];
        assert!(found["response"]["request_id"].is_string(), "{found}");
        assert_eq!(steady(found.clone()), steady(wanted), "{url} {body}");
    }
}

#[test]
fn a_line_that_is_no_request_gets_an_error_with_its_number() {
    let valid = json!({"custom_id": "a", "method": "POST", "url": COMPLETIONS, "body": {"prompt": "a"}});
    let changed = |changes: Value| merged(&valid, changes).to_string().into_bytes();
    let bad: [(Vec<u8>, Option<&str>, &str); 9] = [
        (b"{\"custom_id\": ".to_vec(), None, "is not one JSON value"),
        (b"[1]".to_vec(), None, "is not a JSON object"),
        (b"{\"custom_id\": \"\xe9\"}".to_vec(), None, "is not UTF-8"),
        (vec![b'x'; 129 << 20], None, "is longer than"),
        (b"{}".to_vec(), None, "has no `custom_id`"),
        (changed(json!({"custom_id": 7})), None, "must have a string as its `custom_id`"),
        (changed(json!({"custom_id": "b", "method": "GET"})), Some("b"), "has the `method` \"GET\""),
        (changed(json!({"custom_id": "c", "url": "/tokenize"})), Some("c"), "has the `url` \"/tokenize\""),
        (changed(json!({"custom_id": "d", "seed": 1})), Some("d"), "has the unknown member \"seed\""),
    ];
    let mut input = Vec::new();
    for (bytes, ..) in &bad {
        input.extend_from_slice(bytes);
        input.push(b'\n');
    }
    input.extend(line("e", COMPLETIONS, json!({"prompt": "a", "stream": true})).into_bytes());
    input.extend(changed(json!({"metadata": {"label": 1}})));
    let job = Job::new(input);

    job.run("", 1);
    let lines = job.lines_of("out.jsonl");
    for (number, (_, custom_id, words)) in (1_usize..).zip(&bad) {
        let line = &lines[&number];
        assert!(line["response"].is_null() && line["custom_id"] == json!(custom_id), "{line}");
        assert!(line["error"]["message"].as_str().unwrap().starts_with(&format!("Line {number} {words}")), "{line}");
    }
    assert_eq!(lines[&10]["response"]["body"]["error"]["param"], "stream");
    assert_eq!(lines[&11]["response"]["status_code"], 200);
}

#[test]
fn a_member_that_comes_twice_is_refused_by_name() {
    let names = ["custom_id", "method", "url", "body", "metadata"];
    let mut input = String::new();
    for name in names {
        let body = json!({"prompt": "a"});
        let valid = json!({"custom_id": name, "method": "POST", "url": COMPLETIONS, "body": body, "metadata": 1});
        let members = valid.to_string();
        input += &format!("{{\"{name}\":{},{}\n", valid[name], &members[1..]);
    }
    let job = Job::new(input);
    job.run("", 1);
    let lines = job.lines_of("out.jsonl");
    for (number, name) in (1_usize..).zip(names) {
        let message = format!("Line {number} has the member \"{name}\" more than once.");
        assert_eq!(lines[&number]["error"], json!({"code": "duplicate_parameter", "message": message}));
        assert_eq!(lines[&number]["custom_id"].as_str(), (name != "custom_id").then_some(name));
    }
}

#[test]
fn the_audit_reads_a_batchs_files_as_the_batch_does() {
    let spaced = format!("\u{feff}{}", completions(2, 1).replace(",\"url\"", ",\r\"url\""));
    let only_returns = ["a", "b"].map(|id| line(id, COMPLETIONS, json!({})).replace('\n', "\r")).concat();
    let job =
        Job::new([b"{\"custom_id\": \"\xe9\"}\n".as_slice(), spaced.as_bytes(), only_returns.as_bytes()].concat());
    assert!(job.run("", 1).stdout.starts_with("Lines: 4. Succeeded: 2."));
    // The last line is cut inside an `é`, as a kill may leave it.
    job.write("out.jsonl", [job.read("out.jsonl").as_slice(), b"{\"custom_id\":\"\xc3".as_slice()].concat());

    let mut audit = Command::new(binary());
    audit.current_dir(job.folder.path()).args(["audit", "in.jsonl", "--batch-output", "out.jsonl", "--model"]);
    let ending = ending_of(audit.arg(job.model.path()));
    let advice = "save the file with LF or CRLF";
    let wanted = [
        ("out.jsonl line ", "the request failed: Line 1 is not UTF-8"),
        ("out.jsonl line ", advice),
        ("out.jsonl line 5 can't be checked", "ends inside a character"),
        ("in.jsonl line 1 can't be checked", "is not UTF-8"),
        ("in.jsonl line 4 can't be checked", advice),
        ("Replies that hold: 2 (", "Failed: 0. Not checked: 5."),
    ];
    for (start, words) in wanted {
        assert!(ending.stdout.lines().any(|found| found.starts_with(start) && found.contains(words)), "{ending:?}");
    }
}

#[test]
fn a_run_goes_on_from_any_cut() {
    let job = Job::new(format!("{}no request\n\n{}", completions(6, 4), line("bad", CHAT, json!({}))));
    let summary = job.run("", 1).stdout;
    let whole = job.read("out.jsonl");
    let state = job.read("out.jsonl.state");
    let wanted = job.results_of("out.jsonl");
    assert_eq!(wanted.len(), 8);

    let first_end = whole.iter().position(|&byte| byte == b'\n').unwrap();
    let mut cuts = vec![0, 1, first_end, first_end + 1, whole.len() - 1, whole.len()];
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    cuts.extend((0..5).map(|_| random.random_range(0..whole.len())));
    for cut in cuts {
        job.write("out.jsonl", &whole[..cut]);
        job.write("out.jsonl.state", &state);
        assert_eq!(job.run("", 1).stdout, summary, "{cut}");
        assert_eq!(job.results_of("out.jsonl"), wanted, "{cut}");
        let kept = whole[..cut].iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        assert!(job.read("out.jsonl").starts_with(&whole[..kept]), "{cut}: a finished line ran again");
    }

    // This run was killed after it made its output and before it wrote its state.
    job.write("out.jsonl", "");
    fs::remove_file(job.path("out.jsonl.state")).unwrap();
    job.run("", 1);
    assert_eq!(job.results_of("out.jsonl"), wanted);
}

#[test]
fn a_run_goes_on_after_a_kill_or_a_full_disk() {
    // The input is longer than the first window.
    let job = Job::new(completions(300, 4));
    job.run("in.jsonl --output whole.jsonl", 0);
    let wanted = job.results_of("whole.jsonl");
    assert_eq!(wanted.len(), 300);

    drop(job.start("--max-batch-tokens 1"));
    job.run("", 0);
    assert_eq!(job.results_of("out.jsonl"), wanted);

    // A limit on the size of files makes a write fail, as a full disk does.
    let mut limited = Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 16; exec \"$@\"", "sh"]).arg(binary());
    let ending = ending_of(&mut job.with_arguments(limited, "in.jsonl --output full.jsonl"));
    assert!(ending.status == 2 && ending.stderr.contains("full.jsonl: it can't be written"), "{ending:?}");
    job.run("in.jsonl --output full.jsonl", 0);
    assert_eq!(job.results_of("full.jsonl"), wanted);
}

#[test]
fn a_run_holds_its_lock_until_a_signal_stops_it() {
    let endless = line("endless", COMPLETIONS, json!({"prompt": "b", "max_tokens": 190_000, "ignore_eos": true}));
    let job = Job { model: TinyModel::endless().save(), ..Job::new("") };
    job.write("in.jsonl", completions(1, 1) + &endless);
    let mut running = job.start("");
    job.assert_refused("", "another run is writing it");

    let kill = format!("kill -TERM {}", running.0.id());
    assert!(output_of(Command::new("sh").args(["-c", &kill])).status.success());
    assert_eq!(exit_status("the batch", &mut running.0).code(), Some(2));
    assert_eq!(Vec::from_iter(job.lines_of("out.jsonl").into_keys()), [1]);
}

#[test]
fn bad_files_are_refused_before_the_model_loads() {
    let job = Job::new(completions(3, 1));
    fs::remove_file(job.model.path().join("config.json")).unwrap();
    job.assert_refused("/dev/stdin --output out.jsonl", "not a pipe");
    job.assert_refused("in.jsonl --output /dev/null", "--output must be a file");
    job.assert_refused("--shard 2/2", "I from 0 to N - 1");
    fs::hard_link(job.path("in.jsonl"), job.path("link.jsonl")).unwrap();
    job.assert_refused("in.jsonl --output link.jsonl", "the same file as the input");

    job.write("out.jsonl", "notes");
    job.assert_refused("", "there is no out.jsonl.state");
    job.write("out.jsonl", "");
    job.write("out.jsonl.state", "notes");
    job.assert_refused("", "not the state of a batch");
    job.write("out.jsonl.state", r#"{"format": "verirow-batch", "version": 2}"#);
    job.assert_refused("", "it has version 2");

    job.write("in.jsonl", format!("{}\n{}", completions(3, 1), completions(1, 1)));
    job.assert_refused("--shard 0/2", "lines 1 and 5 have the same custom_id, \"é0\"");
    job.write("in.jsonl", "\r\n");
    job.assert_refused("", "it has no lines");
}

#[test]
fn a_run_goes_on_only_with_its_own_lines_and_set_up() {
    let job = Job::new(completions(3, 1));
    let adapters = Broadcasts::new();
    let adapter = adapters.adapter("tuned", &TinyAdapter::on_every_module(1, 2));
    let same = format!("in.jsonl --output out.jsonl --lora-modules tuned={}", adapter.display());
    job.run(&same, 0);
    let whole = String::from_utf8(job.read("out.jsonl")).unwrap();

    job.write("out.jsonl", whole.replacen("\"é1\"", "\"é9\"", 1));
    job.assert_refused(&same, "was edited");
    job.write("out.jsonl", whole.repeat(2));
    job.assert_refused(&same, "its line 4 repeats an earlier one");
    job.write("out.jsonl", format!("{whole}notes"));
    job.assert_refused(&same, "its line 4 was edited");

    // A refused run must not even drop the line that was cut short.
    job.write("out.jsonl", &whole[..whole.len() - 5]);
    job.assert_refused(&format!("{same} --shard 0/2"), "begun with --shard 0/1");
    job.assert_refused(&format!("{same} --kv-cache-dtype f16"), "begun with system_fingerprint");
    job.assert_refused(&format!("{same} --logprobs-mode processed"), "begun with --logprobs-mode unset");
    job.assert_refused(&format!("{same} --max-model-len 100"), "begun with --max-model-len 512");
    adapters.adapter("tuned", &TinyAdapter::on_every_module(2, 2));
    job.assert_refused(&same, "begun with --lora-modules");
    job.write("in.jsonl", completions(3, 2));
    job.assert_refused(&same, "in.jsonl has changed");
}

#[test]
fn neither_the_files_form_nor_its_shards_change_a_reply() {
    let clean = completions(5, 4);
    let job = Job::new(&clean);
    job.run("", 0);
    let wanted = job.results_of("out.jsonl");

    job.write("saved.jsonl", format!("\u{feff}{}", clean.trim_end().replace('\n', " \r\n\r\n")));
    let mut found = Vec::new();
    for (shard, lines) in [1, 2, 2].into_iter().enumerate() {
        let ending = job.run(&format!("saved.jsonl --output {shard}.jsonl --shard {shard}/3"), 0);
        assert_eq!(ending.stdout, format!("Lines: {lines}. Succeeded: {lines}. Failed: 0.\n"));
        found.extend(job.results_of(&format!("{shard}.jsonl")));
    }
    assert_eq!(found, wanted);
    assert!(job.run("in.jsonl --output none.jsonl --shard 0/9", 0).stdout.starts_with("Lines: 0."));
}

#[test]
fn lines_with_a_common_prefix_run_together() {
    // Four prefixes take turns in the file, and the cache holds only one of them.
    let mut input = String::new();
    for index in 0..24_u32 {
        let mut prompt = vec![97 + index % 4; 192];
        prompt.extend([index, index]);
        input += &line(&index.to_string(), COMPLETIONS, json!({"prompt": prompt, "max_tokens": 1}));
    }
    let job = Job::new(input);
    job.run("--kv-cache-tokens 256 --max-model-len 256", 0);
    let mut cached = 0;
    for line in job.lines_of("out.jsonl").values() {
        cached += line["response"]["body"]["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    }
    assert_eq!(cached, 20 * 192);
}

/// Users keep unfinished outputs across releases, so the files in `batch-v1` must never change.
#[test]
fn a_run_goes_on_from_the_files_of_version_1() {
    let stored = |name: &str| fs::read_to_string(fixtures().join("batch-v1").join(name)).unwrap();
    let job = Job::new(stored("in.jsonl"));
    job.run("in.jsonl --output new.jsonl", 1);
    // The stored state leaves the fingerprint open, so that this test is only about the formats.
    let new_state: Value = serde_json::from_slice(&job.read("new.jsonl.state")).unwrap();
    let fingerprint = new_state["setup"]["system_fingerprint"].as_str().unwrap();
    job.write("out.jsonl.state", stored("out.jsonl.state").replace("FINGERPRINT", fingerprint));
    job.write("out.jsonl", stored("out.jsonl"));

    assert!(job.run("", 1).stdout.starts_with("Lines: 3. Succeeded: 2. Failed: 1."));
    let results = job.results_of("out.jsonl");
    assert_eq!(results[0]["response"]["body"]["choices"][0]["text"], "stored");
    assert_eq!(results[1..], job.results_of("new.jsonl")[1..]);
}
