//! A server without keys obeys nobody but its own machine's user.

use serde_json::json;

use crate::support::*;

fn status(server: &Server, line: &str, headers: &str) -> u16 {
    let request = format!("{line} HTTP/1.1\r\nConnection: close\r\nContent-Length: 0\r\n{headers}\r\n\r\n");
    read_to_end(server.send_raw(&request))["HTTP/1.1 ".len()..][..3].parse().unwrap()
}

#[test]
fn another_sites_page_and_a_foreign_host_are_refused() {
    let folder = TinyModel::random().save();
    let broadcasts = Broadcasts::new();
    let flags = format!("{} --allow-origin https://app.example --allow-host LLM.example", broadcasts.flag());
    let server = Server::start(folder.path(), &flags);
    let refused = [
        "Origin: https://other.example\r\nContent-Type: text/plain",
        "Origin: null",
        "Host: localhost:8000\r\nOrigin: http://localhost:3000",
        "Host: other.example",
        "Host: other.example:8000\r\nOrigin: http://other.example:8000",
        "Host: localhost.other.example",
        "Host: 127.0.0.1.other.example",
        "Sec-Fetch-Site: cross-site",
    ];
    for headers in refused {
        for line in ["POST /pause", "GET /flush_cache", "POST /v1/messages"] {
            assert_eq!(status(&server, line, headers), 403, "{line}: {headers}");
        }
    }
    assert_eq!(server.get("/is_paused").1, json!({"is_paused": false}).to_string());
    assert_eq!(status(&server, "GET /metrics", "Host: other.example"), 403);

    let served = [
        "Host: localhost:8000",
        "Host: 10.1.2.3:8000",
        "Host: [::1]:8000",
        "Host: llm.example.",
        "Host: llm.example\r\nOrigin: https://llm.example",
        "Host: 127.0.0.1:8000\r\nOrigin: http://127.0.0.1:8000\r\nSec-Fetch-Site: same-origin",
        "Origin: https://app.example\r\nSec-Fetch-Site: cross-site",
    ];
    for headers in served {
        assert_eq!(status(&server, "POST /resume", headers), 200, "{headers}");
    }
    assert_eq!(status(&server, "GET /", "Sec-Fetch-Site: cross-site"), 200, "a link to the page works");
}

#[test]
fn a_key_is_enough_under_any_name() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--api-key k");
    let headers = "Host: llm.example\r\nOrigin: https://proxy.example\r\nAuthorization: Bearer k";
    assert_eq!(status(&server, "GET /v1/models", headers), 200);
}

#[test]
fn listening_beyond_loopback_takes_keys_or_a_flag() {
    // The folder has no model, so the server never begins to serve.
    let empty = tempfile::tempdir().unwrap();
    let message = refusal(command(empty.path(), "--host 0.0.0.0"));
    assert!(["--api-key", "--tenants", "--no-auth"].iter().all(|flag| message.contains(flag)), "{message}");
    for flags in ["--host 0.0.0.0 --api-key k", "--host 0.0.0.0 --no-auth", ""] {
        assert!(refusal(command(empty.path(), flags)).contains("config.json"), "{flags}");
    }
    assert!(refusal(command(empty.path(), "--allow-host llm.example:8000")).contains("without a scheme or a port"));
}
