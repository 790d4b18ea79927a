//! A server process on a free loopback port, which ends with the test.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError};
use serde_json::Value;

use super::gpu::choose_gpu;
use super::paths::binary;
use super::waiting::{TIMEOUT, exit_status, give_up, output_of, wait_until};

pub const CHAT: &str = "/v1/chat/completions";
pub const CHAT_BATCH: &str = "/v1/chat/completions/batch";
pub const COMPLETIONS: &str = "/v1/completions";
pub const GENERATE: &str = "/inference/v1/generate";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
/// A server gets this long to start, because that may include a download or compiling the CUDA kernels.
const START_TIMEOUT: Duration = Duration::from_secs(600);

pub fn command(model: impl AsRef<OsStr>, flags: &str) -> Command {
    let mut command = Command::new(binary());
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("VERIROW_")) {
        command.env_remove(name);
    }
    command.args(["serve", "--port", "0", "--model"]).arg(model).args(flags.split_whitespace());
    choose_gpu(&mut command, flags);
    command.env("VERIROW_LOG", "off").stdout(Stdio::piped());
    command
}

/// What a process prints on its standard output.
pub struct Printed(Receiver<String>);

impl Printed {
    fn of(child: &mut Child) -> Self {
        let (sender, lines) = crossbeam_channel::unbounded();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        std::thread::spawn(move || stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self(lines)
    }
}

impl Iterator for Printed {
    type Item = String;

    fn next(&mut self) -> Option<String> {
        match self.0.recv_timeout(START_TIMEOUT) {
            Err(RecvTimeoutError::Timeout) => give_up("the server to print a line or exit"),
            line => line.ok(),
        }
    }
}

/// Returns the one line with which a command refuses to start.
pub fn refusal(mut command: Command) -> String {
    let stderr = tempfile::NamedTempFile::new().unwrap();
    command.stderr(stderr.reopen().unwrap());
    let mut server = Server::launch(command);
    if let Some(greeting) = server.greeting.next() {
        panic!("it started: {greeting:?}");
    }
    let status = exit_status("a server that refused to start", &mut server.child);
    let message = std::fs::read_to_string(stderr).unwrap();
    assert!(!status.success() && message.lines().count() == 1 && message.starts_with("error: "), "{message}");
    message
}

/// Returns all that arrives until the connection is closed or reset.
pub fn read_to_end(mut client: TcpStream) -> String {
    let mut bytes = Vec::new();
    let ending = client.read_to_end(&mut bytes).map_err(|error| error.kind());
    assert!(
        matches!(ending, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)),
        "waiting for the connection to end: {ending:?}"
    );
    String::from_utf8_lossy(&bytes).into_owned()
}

pub struct Server {
    child: Child,
    agent: ureq::Agent,
    pub address: String,
    /// Metrics are read from here if it is set, and else from the API's port with the current key.
    metrics_address: Option<String>,
    /// The API key that is sent with every request that follows.
    pub key: Option<&'static str>,
    /// The remaining lines that the server prints at its start.
    pub greeting: Printed,
}

impl Server {
    pub fn start(model: impl AsRef<OsStr>, flags: &str) -> Self {
        Self::spawn(command(model, flags))
    }

    fn launch(mut command: Command) -> Self {
        let config =
            ureq::Agent::config_builder().http_status_as_error(false).timeout_global(Some(TIMEOUT)).proxy(None);
        let mut child = command.spawn().unwrap();
        let greeting = Printed::of(&mut child);
        Self { child, agent: config.build().into(), address: String::new(), metrics_address: None, key: None, greeting }
    }

    pub fn spawn(command: Command) -> Self {
        let has_metrics_port = command.get_args().any(|argument| argument == "--metrics-port");
        let mut server = Self::launch(command);
        server.address =
            server.greeting.next().expect("the server starts").rsplit_once("http://").unwrap().1.to_owned();
        if has_metrics_port {
            let url = server.greeting.find_map(|line| Some(line.strip_prefix("Metrics are at http://")?.to_owned()));
            server.metrics_address = Some(url.unwrap().replace("/metrics", ""));
        }
        server
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(output_of(Command::new("sh").args(["-c", &kill])).status.success());
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        exit_status("the server", &mut self.child).code()
    }

    /// Returns a memory field of the process's `/proc` status, such as `VmRSS`, in bytes.
    pub fn memory(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() * 1024
    }

    fn read(path: &str, response: Result<ureq::http::Response<ureq::Body>, ureq::Error>) -> (u16, String) {
        let (head, body) = response.unwrap_or_else(|error| panic!("no reply from {path}: {error}")).into_parts();
        let text = std::io::read_to_string(body.into_reader());
        (head.status.as_u16(), text.unwrap_or_else(|error| panic!("no whole reply from {path}: {error}")))
    }

    fn bearer(&self) -> String {
        self.key.map(|key| format!("Bearer {key}")).unwrap_or_default()
    }

    fn get_from(&self, address: &str, path: &str) -> (u16, String) {
        Self::read(
            path,
            self.agent.get(format!("http://{address}{path}")).header("Authorization", self.bearer()).call(),
        )
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        self.get_from(&self.address, path)
    }

    /// Gets a path from the port that has the metrics.
    pub fn get_beside_metrics(&self, path: &str) -> (u16, String) {
        self.get_from(self.metrics_address.as_ref().unwrap_or(&self.address), path)
    }

    pub fn post_text(&self, path: &str, body: &str) -> (u16, String) {
        Self::read(
            path,
            self.agent.post(format!("http://{}{path}", self.address)).header("Authorization", self.bearer()).send(body),
        )
    }

    pub fn try_post(&self, path: &str, body: &Value) -> (u16, Value) {
        let (status, text) = self.post_text(path, &body.to_string());
        (status, serde_json::from_str(&text).unwrap())
    }

    pub fn post(&self, path: &str, body: &Value) -> Value {
        let (status, reply) = self.try_post(path, body);
        assert_eq!(status, 200, "{body}: {reply}");
        reply
    }

    /// Sends a request and returns its connection. Dropping the connection simulates a client that leaves.
    pub fn send_without_reading(&self, path: &str, body: &Value) -> TcpStream {
        let body = body.to_string();
        let bearer = self.bearer();
        let headers = format!("Connection: close\r\nAuthorization: {bearer}\r\nContent-Length: {}", body.len());
        self.send_raw(&format!("POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}"))
    }

    pub fn send_raw(&self, text: &str) -> TcpStream {
        let mut client = TcpStream::connect_timeout(&self.address.parse().unwrap(), TIMEOUT).unwrap();
        client.set_read_timeout(Some(TIMEOUT)).and_then(|()| client.set_write_timeout(Some(TIMEOUT))).unwrap();
        let host = if text.contains("\r\nHost: ") { "" } else { "Host: localhost\r\n" };
        let text = text.replace(" HTTP/1.1\r\n", &format!(" HTTP/1.1\r\n{host}"));
        client.write_all(text.as_bytes()).expect("the server takes the request");
        client
    }

    /// Sends all requests at once, and returns their replies in order.
    pub fn post_together(&self, path: &str, bodies: &[Value]) -> Vec<Value> {
        std::thread::scope(|scope| {
            let requests: Vec<_> = bodies.iter().map(|body| scope.spawn(move || self.post(path, body))).collect();
            requests.into_iter().map(|request| request.join().unwrap()).collect()
        })
    }

    /// Returns the chunks of a streamed reply, whose framing must be exact.
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let mut body = body.clone();
        body["stream"] = true.into();
        let (status, text) = self.post_text(path, &body.to_string());
        assert_eq!(status, 200, "{text}");
        let is_typed = [RESPONSES, MESSAGES].contains(&path);
        let events =
            if is_typed { &text } else { text.strip_suffix("data: [DONE]\n\n").unwrap() }.split_terminator("\n\n");
        let read = |event: &str| {
            let (head, data) = event.split_once("data: ").unwrap();
            let data: Value = serde_json::from_str(data).unwrap();
            assert_eq!(
                head,
                if is_typed { format!("event: {}\n", data["type"].as_str().unwrap()) } else { String::new() }
            );
            data
        };
        events.filter(|event| *event != ": keep-alive").map(read).collect()
    }

    /// Returns the sum of the series of `name` that have all of `labels`.
    pub fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let page = self.get_beside_metrics("/metrics").1;
        let named = page.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix('{')?.rsplit_once(' '));
        let values = named.filter(|(found, _)| labels.iter().all(|label| found.contains(label)));
        values
            .map(|(_, value)| value.parse::<f64>().unwrap())
            .reduce(|a, b| a + b)
            .unwrap_or_else(|| panic!("no {name}"))
    }

    pub fn wait_for_metric(&self, name: &str, labels: &[&str], value: f64) {
        self.wait_until(name, labels, |found| found == value);
    }

    pub fn wait_until(&self, name: &str, labels: &[&str], holds: impl Fn(f64) -> bool) {
        let what = format!("the metric {name} {labels:?}, which was {}", self.metric(name, labels));
        wait_until(&what, || holds(self.metric(name, labels)));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
