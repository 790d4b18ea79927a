//! Tests that large requests are served in little memory, or refused at once by the limit that they pass.

use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use serde_json::{Map, Value, json};

use crate::support::*;

fn message(reply: &Value) -> &str {
    reply["error"]["message"].as_str().unwrap()
}

fn charged_peak(server: &Server) -> f64 {
    server.metric("verirow_tenant_memory_peak_bytes", &[])
}

#[test]
fn choices_share_an_echo_and_a_reply_is_never_whole_in_memory() {
    let folder = TinyModel::endless().save();
    let server = Server::start(folder.path(), "--speculation off");
    // The prompt ends inside a character, which each choice may finish in its own way.
    let prompt = [byte_ids(&"abc".repeat(300)), vec![0xe2, 0x82]].concat();
    let request = |n| json!({"prompt": prompt, "echo": true, "logprobs": 20, "max_tokens": 2, "seed": 1, "n": n});
    let alone = server.post(COMPLETIONS, &request(1));
    let before = server.memory("VmHWM");
    let (status, text) = server.post_text(COMPLETIONS, &request(100).to_string());
    let grown = server.memory("VmHWM") - before;
    assert!(status == 200 && text.len() > 40 << 20 && grown < text.len() as u64 / 2, "{grown} for {}", text.len());

    let reply: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(reply["choices"][0], alone["choices"][0]);
    let scores = |choice: &Value| list(&choice["logprobs"]["token_logprobs"])[..prompt.len()].to_vec();
    assert!(list(&reply["choices"]).iter().all(|choice| scores(choice) == scores(&alone["choices"][0])));
    server.wait_for_metric("verirow_tenant_memory_bytes", &[], 0.0);
}

#[test]
fn a_reply_that_could_never_fit_is_refused_before_any_work() {
    let folder = TinyModel::endless().save();
    let server = Server::start(folder.path(), "");
    let params = json!({"max_tokens": 199_000, "n": 4096, "logprobs": 265});
    let (status, reply) = server.try_post(GENERATE, &json!({"token_ids": [97], "sampling_params": params}));
    assert_eq!((status, &reply["error"]["code"]), (413, &json!("request_too_large")));
    assert!(message(&reply).contains("the server's memory limit leaves one request"), "{reply}");
    assert_eq!(server.metric("verirow_tenant_refusals_total", &["memory"]), 1.0);
    assert_eq!(server.metric("verirow_tenant_tokens_total", &[]), 0.0);
}

#[test]
fn json_inside_a_string_has_the_limits_of_the_body() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let as_schema = |text: &str| json!({"prompt": "a", "structured_outputs": {"json": text}});
    let as_arguments = |text: &str| {
        let call = json!({"function": {"name": "f", "arguments": text}});
        json!({"messages": [{"role": "assistant", "tool_calls": [call]}]})
    };
    let numbers = |count: usize| format!("{{\"enum\": [{}0]}}", "0,".repeat(count));
    let nested = format!("{}{}", "[".repeat(100), "]".repeat(100));
    for (path, body, status, wanted) in [
        (COMPLETIONS, as_schema(&numbers(4_000_000)), 413, "in the text of `structured_outputs.json`"),
        (CHAT, as_arguments(&numbers(4_000_000)), 413, "messages[0].tool_calls[0].function.arguments"),
        (CHAT, as_arguments(&nested), 400, "nested more than 64 deep"),
    ] {
        let (found, reply) = server.try_post(path, &body);
        assert!(found == status && message(&reply).contains(wanted), "{reply}");
    }
    // Built, four million values would take 288 MB.
    assert!(charged_peak(&server) < 100e6);
    assert!(message(&server.try_post(CHAT, &as_arguments(&numbers(260_000))).1).contains("at most 250000 JSON values"));
}

#[test]
fn patterns_that_would_take_long_to_compile_are_refused_however_they_are_spread() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let object = |numbers: std::ops::Range<usize>| {
        let patterns: Map<_, _> = numbers.map(|number| (format!("^p{number}_$"), json!({}))).collect();
        json!({"type": "object", "patternProperties": patterns})
    };
    let ask = |schema| server.try_post(COMPLETIONS, &json!({"prompt": "a", "structured_outputs": {"json": schema}}));
    let merged = json!({"allOf": (0..500).map(|number| object(number..number + 1)).collect::<Value>()});
    let branches = json!({"anyOf": (0..50).map(|branch| object(60 * branch..60 * (branch + 1))).collect::<Value>()});
    for schema in [object(0..5000), merged, branches] {
        let (status, reply) = ask(schema);
        assert!(status == 400 && message(&reply).contains("the limit on the work of compiling"), "{reply}");
    }
    assert_eq!(ask(object(0..60)).0, 200);
}

#[test]
fn a_cached_grammar_is_charged_once_and_for_as_long_as_it_is_kept() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let charged_after = |pattern: &str| {
        let ended = server.metric("verirow_tenant_requests_total", &[]);
        server.post(COMPLETIONS, &json!({"prompt": "a", "n": 3, "structured_outputs": {"regex": pattern}}));
        server.wait_for_metric("verirow_tenant_requests_total", &[], ended + 1.0);
        // A request is charged more than 192 KiB, and these grammars take less, even together.
        wait_for("the request's charges to end", || {
            Some(server.metric("verirow_tenant_memory_bytes", &[])).filter(|&bytes| bytes < 400e3)
        })
    };
    // A part of a request's charges may outlast its reply by a moment, so the lowest reading counts.
    let first = (0..3).map(|_| charged_after("[ab]+")).fold(f64::MAX, f64::min);
    assert!(first > 0.0);
    wait_until("a repeated grammar to add nothing", || charged_after("[ab]+") <= first);
    assert!(charged_after("[bc]+") > 1.5 * first);
}

#[test]
fn a_short_request_does_not_wait_for_another_tenants_that_fills_the_cache() {
    let folder = TinyModel::endless().save();
    let tenants = "tenant = [{ name = 'long', keys = ['long'] }, { name = 'short', keys = ['short'] }]";
    std::fs::write(folder.path().join("tenants.toml"), tenants).unwrap();
    let mut command =
        command(folder.path(), "--tenants tenants.toml --metrics-port 0 --kv-cache-tokens 16000 --max-batch-tokens 8");
    command.current_dir(&folder);
    let mut server = Server::spawn(command);
    server.key = Some("long");
    let long = json!({"prompt": vec![97; 15_990], "max_tokens": 4, "seed": 1, "logprobs": 1});
    let waiting = server.send_without_reading(COMPLETIONS, &long);
    server.wait_for_metric("verirow_tenant_kv_pages", &["long"], 1000.0);

    server.key = Some("short");
    server.post(COMPLETIONS, &json!({"prompt": "abc", "max_tokens": 4}));
    assert_eq!(server.metric("verirow_tenant_tokens_total", &["long", "generated"]), 0.0);
    assert_eq!(server.metric("vllm:num_preemptions_total", &[]), 1.0);
    let interrupted: Value = serde_json::from_str(read_to_end(waiting).split_once("\r\n\r\n").unwrap().1).unwrap();
    assert_eq!(bits(&interrupted), bits(&server.post(COMPLETIONS, &long)));
}

#[test]
fn a_log_that_nobody_reads_loses_lines_and_stops_nothing() {
    let folder = TinyModel::random().save();
    let mut command = command(folder.path(), "");
    command.env("VERIROW_LOG", "info").stderr(Stdio::piped());
    let mut server = Server::spawn(command);
    // These lines are more than the pipe and the queue hold together.
    assert!((0..6000).all(|_| server.get("/v1/models").0 == 200));
    server.post(COMPLETIONS, &json!({"prompt": "abc"}));
    assert!((1.0..2000.0).contains(&server.metric("verirow_log_lines_dropped_total", &[])));
    server.signal("TERM");
    assert_eq!(server.exit_code(), Some(0));
}

#[test]
fn a_fatal_error_waits_for_a_log_that_is_read_late() {
    let empty = tempfile::tempdir().unwrap();
    let (mut log, mut pipe) = std::io::pipe().unwrap();
    let stderr = pipe.try_clone().unwrap();
    // This is more than a pipe holds, so it stays full until it is read.
    std::thread::spawn(move || pipe.write_all(&[b' '; 1 << 21]));
    let mut server = command(empty.path(), "").stderr(stderr).spawn().unwrap();
    std::thread::sleep(Duration::from_secs(3));
    let reading = std::thread::spawn(move || std::io::read_to_string(&mut log).unwrap());
    assert_eq!(exit_status("a server without a model", &mut server).code(), Some(1));
    let message = reading.join().unwrap();
    assert!(message.trim().starts_with("error: ") && message.contains("config.json"), "{:?}", message.trim());
}
