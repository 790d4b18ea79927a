//! Tests the tenants' keys, limits and privacy.

use std::collections::BTreeSet;
use std::fs::{self, File};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const TENANTS: &str = r#"
[[tenant]]
name = "one"
keys = ["sk-SECRET-one"]

[[tenant]]
name = "two"
key_sha256 = ["ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"]
"#;
const ONE: Option<&str> = Some("sk-SECRET-one");
const TWO: Option<&str> = Some("abc");

/// Starts a server with two tenants, and adds the settings in `more` to the second. The returned folder has
/// `tenants.toml` and `log`.
fn start(more: &str, flags: &str) -> (Server, TempDir) {
    let folder = TinyModel::endless().save();
    fs::write(folder.path().join("tenants.toml"), format!("{TENANTS}{more}")).unwrap();
    let mut command =
        command(folder.path(), &format!("--tenants tenants.toml --metrics-port 0 --log-format json {flags}"));
    command.current_dir(&folder).env("VERIROW_LOG", "trace").stderr(File::create(folder.path().join("log")).unwrap());
    (Server::spawn(command), folder)
}

/// Returns the log once it holds `text`. A line may be written after the reply or the metric that it tells of.
fn log_with(folder: &TempDir, text: &str) -> String {
    wait_for(&format!("the log to hold {text}"), || {
        let log = fs::read_to_string(folder.path().join("log")).unwrap();
        Some(log).filter(|log| log.contains(text) && log.ends_with('\n'))
    })
}

fn short() -> Value {
    json!({"prompt": "abc", "max_tokens": 2})
}

fn endless() -> Value {
    json!({"prompt": "abc", "max_tokens": 199_000, "ignore_eos": true})
}

#[test]
fn every_route_of_the_model_needs_a_key_before_its_body_is_read() {
    let (mut server, _folder) = start("", "");
    for key in [None, Some("sk-SECRET-on"), Some("ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad")] {
        server.key = key;
        for path in [CHAT, COMPLETIONS, GENERATE, "/tokenize", "/detokenize", "/%74okenize"] {
            let (status, text) = server.post_text(path, "not JSON");
            assert!(status == 401 && text.contains("invalid_api_key"), "{path}: {text}");
        }
        assert_eq!(["/tokenizer_info", "/v1/models", "/v1/%6dodels"].map(|path| server.get(path).0), [401; 3]);
        assert_eq!([server.get("/health").0, server.get_beside_metrics("/metrics").0], [200; 2]);
    }
    let unsent = read_to_end(server.send_raw("POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n"));
    assert!(unsent.starts_with("HTTP/1.1 401") && unsent.contains("www-authenticate: Bearer"), "{unsent}");
    assert_eq!(server.metric("verirow_unauthorized_total", &[]), 28.0);
    for key in [ONE, TWO] {
        server.key = key;
        server.post(COMPLETIONS, &short());
    }
}

#[test]
fn one_key_and_a_port_for_metrics() {
    let folder = TinyModel::random().save();
    let mut server = Server::start(folder.path(), "--api-key sk-1 --metrics-port 0");
    assert_eq!(server.get("/v1/models").0, 401);
    server.key = Some("sk-1");
    assert_eq!(server.get("/metrics").0, 404);
    server.post(COMPLETIONS, &short());
    server.wait_for_metric("verirow_tenant_requests_total", &["\"default\"", "\"ok\""], 1.0);
    assert_eq!(["/v1/models", "/health"].map(|path| server.get_beside_metrics(path).0), [404, 200]);
    assert!(refusal(command(folder.path(), "--api-key=")).contains("not empty"));
}

#[test]
fn the_cache_is_private_and_metrics_and_logs_name_the_tenant_but_no_secret() {
    let (mut server, folder) = start("", "--draft-tokens 3");
    let body = json!({"prompt": format!("SECRET{}", "abc".repeat(20)), "max_tokens": 50, "seed": 1, "logprobs": 1, "cache_salt": "SECRET"});
    let replies = [ONE, ONE, TWO].map(|key| {
        server.key = key;
        server.post(COMPLETIONS, &body)
    });
    assert_eq!(
        replies.each_ref().map(|reply| reply["usage"]["prompt_tokens_details"]["cached_tokens"].clone()),
        [0, 64, 0]
    );
    assert_eq!(bits(&replies[0]), bits(&replies[2]));
    assert_eq!(server.try_post(COMPLETIONS, &json!({"prompt": "a", "seed": "SECRET"})).0, 400);
    assert_eq!([server.get("/v1/models/SECRET").0, server.get("/SECRET?SECRET").0], [404; 2]);
    let named =
        "GET /v1/models HTTP/1.1\r\nAuthorization: bearer abc\r\nX-Request-Id: a \"b\"\r\nConnection: close\r\n\r\n";
    assert!(read_to_end(server.send_raw(named)).contains("x-request-id: a \"b\"\r\n"));

    let of_two = |name: &str, label: &str| server.metric(&format!("verirow_tenant_{name}"), &["tenant=\"two\"", label]);
    assert_eq!(["\"prompt", "\"cached", "\"generated"].map(|kind| of_two("tokens_total", kind)), [66.0, 0.0, 50.0]);
    assert_eq!(["\"ok", "invalid"].map(|outcome| of_two("requests_total", outcome)), [2.0, 3.0]);
    assert_eq!(of_two("draft_tokens_total", "accepted"), drafts(&replies[2]).0 as f64);
    assert_eq!(of_two("queue_time_seconds_count", ""), 1.0);
    for (name, phase) in [("verirow_tenant_logprob_seconds_sum", "logprobs"), ("verirow_tenant_step_seconds_sum", "")] {
        let whole = server.metric("verirow_step_phase_seconds_sum", &[phase]);
        assert!((server.metric(name, &[]) / whole - 1.0).abs() < 1e-3);
    }

    let log = log_with(&folder, r#"a \"b\""#);
    assert!(!log.contains("SECRET") && !server.get_beside_metrics("/metrics").1.contains("SECRET"), "{log}");
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().any(|line| line["request_id"] == "a \"b\"" && line["tenant"] == "two" && line["status"] == 200)
    );
    assert!(lines.iter().all(|line| line.get("log.target").is_none()), "a library logged: {log}");
    assert_eq!(lines.iter().filter(|line| line["tenant"] == "one" && line["generated_tokens"] == 50).count(), 2);
}

#[test]
fn sighup_reloads_the_file_and_a_bad_one_changes_nothing() {
    let (mut server, folder) = start("max_concurrent = 1", "");
    let file = folder.path().join("tenants.toml");
    server.key = TWO;
    let _running = [(); 2].map(|()| server.send_without_reading(COMPLETIONS, &endless()));
    server.wait_for_metric("verirow_tenant_sequences", &["two", "waiting"], 1.0);

    fs::write(&file, TENANTS.replace("keys", "kyes")).unwrap();
    server.signal("HUP");
    server.wait_for_metric("verirow_tenants_file_ok", &[], 0.0);
    log_with(&folder, "tenant `one`: the field `kyes`");
    server.key = ONE;
    server.post(COMPLETIONS, &short());

    fs::write(&file, TENANTS.replace("SECRET-one", "new")).unwrap();
    server.signal("HUP");
    server.wait_for_metric("verirow_tenants_file_ok", &[], 1.0);
    assert_eq!(server.try_post(COMPLETIONS, &short()).0, 401);
    // The lifted limit applies to the request that was already waiting.
    server.wait_for_metric("verirow_tenant_sequences", &["two", "running"], 2.0);
    server.key = Some("sk-new");
    server.post(COMPLETIONS, &short());
}

#[test]
fn a_full_queue_refuses_only_its_own_tenant() {
    let (mut server, _folder) = start("max_concurrent = 1\nmax_queued = 2", "");
    server.key = TWO;
    let running = server.send_without_reading(COMPLETIONS, &endless());
    server.wait_for_metric("vllm:num_requests_running", &[], 1.0);
    let late = server.send_without_reading(COMPLETIONS, &endless());
    server.wait_for_metric("vllm:num_requests_waiting", &[], 1.0);
    let urgent = server.send_without_reading(COMPLETIONS, &merged(&short(), json!({"priority": -1})));
    server.wait_for_metric("vllm:num_requests_waiting", &[], 2.0);

    let refusal = read_to_end(server.send_without_reading(COMPLETIONS, &short()));
    assert!(
        ["HTTP/1.1 429", "retry-after: ", "max_queued is 2"].iter().all(|part| refusal.contains(part)),
        "{refusal}"
    );
    assert_eq!(server.metric("verirow_tenant_refusals_total", &["two", "\"queue"]), 1.0);
    server.key = ONE;
    server.post(COMPLETIONS, &short());

    drop(running);
    assert!(read_to_end(urgent).starts_with("HTTP/1.1 200"));
    drop(late);
    server.wait_for_metric("verirow_tenant_requests_total", &["two", "abandoned"], 2.0);
    server.key = TWO;
    // All the tenant's places in the queue are free again.
    server.wait_for_metric("verirow_tenant_kv_pages", &[], 0.0);
    server.post_together(COMPLETIONS, &[short(), short(), short()]);
}

#[test]
fn generated_tokens_count_against_the_rate() {
    let (mut server, _folder) = start("tokens_per_minute = 10", "");
    server.key = TWO;
    server.post(COMPLETIONS, &json!({"prompt": "abc", "max_tokens": 207, "ignore_eos": true}));
    let refusal = read_to_end(server.send_without_reading(COMPLETIONS, &short()));
    let seconds: u32 = refusal.lines().find_map(|line| line.strip_prefix("retry-after: ")).unwrap().parse().unwrap();
    assert!(refusal.contains("tokens_per_minute is 10") && (900..=1201).contains(&seconds), "{refusal}");
}

#[test]
fn a_tenants_memory_is_bounded_and_comes_back() {
    let (mut server, _folder) = start("", "--tenant-memory-mib 1");
    server.key = TWO;
    let head = "POST /tokenize HTTP/1.1\r\nAuthorization: Bearer abc\r\nContent-Length: 9000000\r\n\r\n";
    let hoarder = server.send_raw(&format!("{head}{}", " ".repeat(2 << 20)));
    server.wait_until("verirow_tenant_memory_bytes", &["two"], |bytes| bytes >= f64::from(2 << 20));
    assert!(
        server.try_post(COMPLETIONS, &short()).1["error"]["message"].as_str().unwrap().contains("--tenant-memory-mib")
    );
    server.key = ONE;
    server.post(COMPLETIONS, &short());
    drop(hoarder);
    server.key = TWO;
    wait_until("the hoarded memory to come back", || server.try_post(COMPLETIONS, &short()).0 != 429);
    // A tenant's only request may exceed the memory limit.
    server.post(GENERATE, &json!({"token_ids": [97], "sampling_params": {"max_tokens": 400, "logprobs": 265}}));
}

#[test]
fn on_the_apis_port_a_scrape_sees_sums_and_a_tenants_own_series_take_its_key() {
    let folder = TinyModel::random().save();
    let file = folder.path().join("tenants.toml");
    fs::write(&file, TENANTS).unwrap();
    let mut server = Server::start(folder.path(), &format!("--tenants {}", file.display()));
    for (key, tokens) in [(ONE, 3), (TWO, 5)] {
        server.key = key;
        server.post(COMPLETIONS, &json!({"prompt": "abc", "max_tokens": tokens, "ignore_eos": true}));
    }
    for (key, tokens, names) in
        [(None, 8.0, &[][..]), (Some("wrong"), 8.0, &[]), (ONE, 3.0, &["one"]), (TWO, 5.0, &["two"])]
    {
        server.key = key;
        assert_eq!(server.metric("verirow_tenant_tokens_total", &["generated"]), tokens);
        let page = server.get("/metrics").1;
        let named: BTreeSet<_> = page.split("tenant=\"").skip(1).filter_map(|rest| rest.split('"').next()).collect();
        assert!(named.iter().eq(names), "{named:?}");
    }
    server.key = None;
    assert_eq!(server.metric("verirow_tenant_queue_time_seconds_bucket", &["+Inf"]), 2.0);
}

#[test]
fn a_removed_tenant_leaves_nothing_and_a_new_one_of_its_name_starts_empty() {
    let folder = TinyModel::endless().save();
    let file = folder.path().join("tenants.toml");
    fs::write(&file, TENANTS).unwrap();
    let mut server = Server::start(folder.path(), &format!("--tenants {}", file.display()));
    let reload = |server: &mut Server, text: &str, count: f64| {
        fs::write(&file, text).unwrap();
        server.signal("HUP");
        server.key = None;
        server.wait_for_metric("verirow_tenant_weight", &[], count);
    };
    let request = json!({"input": "abc".repeat(20), "max_output_tokens": 4, "structured_outputs": {"regex": "[ab]+"}});
    server.key = ONE;
    let stored = format!("{RESPONSES}/{}", server.post(RESPONSES, &request)["id"].as_str().unwrap());
    let cached_tokens =
        |server: &Server| server.post(RESPONSES, &request)["usage"]["input_tokens_details"]["cached_tokens"].clone();
    assert!(cached_tokens(&server) != 0 && server.get(&stored).0 == 200);

    // The tenant's last request outlasts the reload, and so does what the tenant holds.
    let running = server.send_without_reading(COMPLETIONS, &endless());
    server.wait_for_metric("vllm:num_requests_running", &[], 1.0);
    reload(&mut server, &TENANTS.replace("one", "other"), 3.0);
    drop(running);
    server.wait_for_metric("verirow_tenant_weight", &[], 2.0);
    assert_eq!(server.metric("verirow_tenant_memory_bytes", &[]), 0.0);
    assert_eq!(server.metric("verirow_tenant_requests_total", &["\"ok"]), 3.0, "a sum must never fall");

    reload(&mut server, &format!("{TENANTS}weight = 5"), 6.0);
    server.key = ONE;
    assert_eq!(server.metric("verirow_tenant_tokens_total", &["one"]), 0.0);
    assert!(server.get(&stored).0 == 404 && cached_tokens(&server) == 0);
    assert_eq!(server.metric("verirow_grammars_total", &["compiled"]), 2.0);
}
