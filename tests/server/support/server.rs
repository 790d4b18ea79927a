//! A server process on a free loopback port, which ends with the test.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::gpu::{SHIM_FOLDER, is_shim};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const GENERATE: &str = "/inference/v1/generate";
/// Not a measurement: only an end to a test that would hang.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn command(model: impl AsRef<OsStr>, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_verirow"));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("VERIROW_")) {
        command.env_remove(name);
    }
    command.args(["serve", "--port", "0", "--model"]).arg(model).args(flags.split_whitespace());
    if flags.contains("--device cuda") && is_shim() {
        command.env("LD_LIBRARY_PATH", &*SHIM_FOLDER);
    }
    command.env("VERIROW_LOG", "off").stdout(Stdio::piped());
    command
}

/// The one line with which a command refuses to start.
pub fn refusal(mut command: Command) -> String {
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    if let Some(greeting) = BufReader::new(child.stdout.take().unwrap()).lines().next() {
        child.kill().unwrap();
        child.wait().unwrap();
        panic!("it started: {greeting:?}");
    }
    let output = child.wait_with_output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && message.lines().count() == 1 && message.starts_with("error: "), "{message}");
    message
}

pub fn signal(child: &Child, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]).status().unwrap().success());
}

/// All that arrives until the connection ends, however it ends.
pub fn read_to_end(mut client: TcpStream) -> String {
    let mut bytes = Vec::new();
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    let ending = client.read_to_end(&mut bytes).map_err(|error| error.kind());
    assert!(matches!(ending, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{ending:?}");
    String::from_utf8_lossy(&bytes).into_owned()
}

pub struct Server {
    child: Child,
    agent: ureq::Agent,
    pub address: String,
    /// Sent with every request that follows.
    pub key: Option<&'static str>,
    /// The rest of what it prints at the start.
    pub greeting: Lines<BufReader<ChildStdout>>,
}

impl Server {
    pub fn start(model: impl AsRef<OsStr>, flags: &str) -> Self {
        Self::spawn(command(model, flags))
    }

    pub fn spawn(mut command: Command) -> Self {
        let config =
            ureq::Agent::config_builder().http_status_as_error(false).timeout_global(Some(PATIENCE)).proxy(None);
        let mut child = command.spawn().unwrap();
        let greeting = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut server = Self { child, agent: config.build().into(), address: String::new(), key: None, greeting };
        server.address =
            server.greeting.next().expect("the server starts").unwrap().rsplit_once("http://").unwrap().1.to_owned();
        server
    }

    pub fn signal(&self, name: &str) {
        signal(&self.child, name);
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }

    /// In bytes, from Linux's account of the process.
    pub fn memory(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() * 1024
    }

    fn read(response: Result<ureq::http::Response<ureq::Body>, ureq::Error>) -> (u16, String) {
        let (head, body) = response.unwrap().into_parts();
        (head.status.as_u16(), std::io::read_to_string(body.into_reader()).unwrap())
    }

    fn bearer(&self) -> String {
        self.key.map(|key| format!("Bearer {key}")).unwrap_or_default()
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        Self::read(
            self.agent.get(format!("http://{}{path}", self.address)).header("Authorization", self.bearer()).call(),
        )
    }

    pub fn post_text(&self, path: &str, body: &str) -> (u16, String) {
        Self::read(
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

    /// Dropping the connection is a client that leaves.
    pub fn send_without_reading(&self, path: &str, body: &Value) -> TcpStream {
        let (body, bearer) = (body.to_string(), self.bearer());
        let headers = format!("Connection: close\r\nAuthorization: {bearer}\r\nContent-Length: {}", body.len());
        self.send_raw(&format!("POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}"))
    }

    pub fn send_raw(&self, text: &str) -> TcpStream {
        let mut client = TcpStream::connect(&self.address).unwrap();
        client.write_all(text.replace(" HTTP/1.1\r\n", " HTTP/1.1\r\nHost: x\r\n").as_bytes()).unwrap();
        client
    }

    /// All at once, with the replies in order.
    pub fn post_together(&self, path: &str, bodies: &[Value]) -> Vec<Value> {
        std::thread::scope(|scope| {
            let requests: Vec<_> = bodies.iter().map(|body| scope.spawn(move || self.post(path, body))).collect();
            requests.into_iter().map(|request| request.join().unwrap()).collect()
        })
    }

    /// The chunks of a streamed reply, whose framing must be exact.
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let mut body = body.clone();
        body["stream"] = true.into();
        let (status, text) = self.post_text(path, &body.to_string());
        assert_eq!(status, 200, "{text}");
        let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }

    /// The sum of the series of `name` that have all of `labels`.
    pub fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let page = self.get("/metrics").1;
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
        let start = Instant::now();
        while !holds(self.metric(name, labels)) {
            assert!(start.elapsed() < PATIENCE, "{name} stays at {}", self.metric(name, labels));
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
