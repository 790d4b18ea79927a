//! Other sites' pages may call the API only if the operator names them.

use crate::support::*;

fn head(server: &Server, line: &str, origin: &str) -> String {
    let asks = "Access-Control-Request-Method: POST\r\nAccess-Control-Request-Headers: authorization,x-sdk";
    let request = format!("{line} HTTP/1.1\r\nConnection: close\r\nOrigin: {origin}\r\n{asks}\r\n\r\n");
    read_to_end(server.send_raw(&request)).split("\r\n\r\n").next().unwrap().to_lowercase()
}

#[test]
fn only_a_named_origin_is_allowed_and_it_still_needs_a_key() {
    let folder = TinyModel::random().save();
    let app = "https://app.example";
    let preflight = "OPTIONS /v1/completions";
    let closed = Server::start(folder.path(), "");
    assert!([preflight, "GET /v1/models"].iter().all(|line| !head(&closed, line, app).contains("access-control")));

    let server =
        Server::start(folder.path(), "--api-key secret --allow-origin http://a.example:81,https://App.example/");
    let granted = head(&server, preflight, app);
    for wanted in
        ["http/1.1 200", "allow-origin: https://app.example", "allow-headers: authorization,x-sdk", "vary: origin"]
    {
        assert!(granted.contains(wanted), "{granted}");
    }
    let keyless = head(&server, "GET /v1/models", app);
    assert!(keyless.starts_with("http/1.1 401") && keyless.contains("allow-origin: https://app.example"));
    assert!(!head(&server, preflight, "https://app.example.org").contains("access-control-allow"));
    assert!(refusal(command(folder.path(), "--allow-origin app.example/path")).contains("a scheme, a host"));
}
