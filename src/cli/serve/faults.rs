//! Tests of the whole server over a back end that panics, returns errors, goes wrong or hangs.

#[allow(dead_code)]
#[path = "../../../tests/server/support/tiny_model.rs"]
mod tiny_model;
#[allow(dead_code)]
#[path = "../../../tests/server/support/tiny_tokenizer.rs"]
mod tiny_tokenizer;

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::thread::JoinHandle;

use crate::backend::faulty::{CORRUPT, ERROR, Faulty, HANG, PANIC};
use clap::Parser;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::*;
use crate::deadline::{TIMEOUT, with_timeout};

/// Flags for async scheduling, under which the failing sequence's next step is scheduled before the failure.
const AHEAD: &str = "--plan-ahead on --shared-batch-tokens 64";

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    serve: ServeArguments,
}

struct Server {
    address: SocketAddr,
    signals: mpsc::UnboundedSender<Signal>,
    /// What `main` turns into the exit status.
    ending: JoinHandle<Result<(), String>>,
}

impl Server {
    fn start(flags: &'static str) -> Self {
        let listeners = Listeners::bind("127.0.0.1", 0, None).unwrap();
        let address = listeners.main.local_addr().unwrap();
        let (signals, receiver) = mpsc::unbounded_channel();
        let ending = std::thread::spawn(move || {
            let folder = tiny_model::TinyModel::random().save();
            let words =
                ["serve", "--model", folder.path().to_str().unwrap()].into_iter().chain(flags.split_whitespace());
            let arguments = Flags::parse_from(words).serve;
            let backend =
                AnyBackend::Faulty(Box::new(Faulty::new(arguments.compute.cpu_backend(Default::default()).unwrap())));
            let tenants = vec![TenantSpec::sole(None).unwrap()];
            let compute = (backend, arguments.load_options());
            let served = serve(&arguments, compute, tenants, listeners, FleetLinks::default(), Signals(receiver));
            actix::System::new().block_on(served).map_err(|error| error.to_string())
        });
        Self { address, signals, ending }
    }

    fn call(&self, path: &str, body: Option<Value>) -> (u16, String) {
        let agent = ureq::Agent::from(
            ureq::Agent::config_builder().http_status_as_error(false).timeout_global(Some(TIMEOUT)).proxy(None).build(),
        );
        let url = format!("http://{}{path}", self.address);
        let response = body.map_or_else(|| agent.get(&url).call(), |body| agent.post(&url).send(body.to_string()));
        let (head, mut body) = response.unwrap_or_else(|error| panic!("no reply from {path}: {error}")).into_parts();
        (head.status.as_u16(), body.read_to_string().unwrap())
    }

    /// The prompt has several full pages, and `cue` after them.
    fn complete(&self, cue: u8) -> (u16, Value) {
        let prompt = format!("{}{}", "abcab".repeat(10), char::from(cue));
        let body = json!({"prompt": prompt, "max_tokens": 30, "seed": 1, "logprobs": 2, "echo": true, "allowed_token_ids": [97, 98, 99]});
        let (status, text) = self.call("/v1/completions", Some(body));
        (status, serde_json::from_str(&text).unwrap())
    }
}

#[test]
fn a_failed_step_fails_its_requests_and_leaves_the_cache_sound() {
    let wanted = Server::start("").complete(b'a').1["choices"].take();
    for (cue, cause, flags) in [(PANIC, "panicked", ""), (ERROR, "could not allocate", ""), (PANIC, "panicked", AHEAD)]
    {
        let server = Server::start(flags);
        let (status, reply) = server.complete(cue);
        assert!(status == 500 && reply["error"]["message"].as_str().unwrap().contains(cause), "{reply}");
        for cached_tokens in [0, 48] {
            let reply = server.complete(b'a').1;
            assert_eq!(reply["choices"], wanted);
            assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], cached_tokens);
            assert_eq!(server.complete(cue).0, 500);
        }
        let metrics = server.call("/metrics", None).1;
        let value = |name| metrics.lines().find(|line| line.starts_with(name)).unwrap().rsplit(' ').next().unwrap();
        assert_eq!([value("verirow_failed_steps_total"), value("vllm:kv_cache_usage_perc")], ["3", "0"]);
        assert_eq!(server.call("/health", None).0, 200);
        server.signals.send(Signal::Stop).unwrap();
        assert_eq!(with_timeout("the server to end", || server.ending.join().unwrap()), Ok(()));
    }
}

#[test]
fn an_engine_that_cannot_go_on_answers_everyone_and_ends_the_server_with_an_error() {
    for (cue, flags) in [(CORRUPT, ""), (HANG, "--step-timeout 1"), (CORRUPT, AHEAD)] {
        let server = Server::start(flags);
        // An unfinished request keeps the server up for long enough to ask for its health.
        let mut lingerer = TcpStream::connect(server.address).unwrap();
        lingerer.write_all(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{").unwrap();
        assert_eq!(server.call("/health", None).0, 200);
        let (status, reply) = server.complete(cue);
        assert!(
            status == 500 && reply["error"]["message"].as_str().unwrap().contains("the engine has stopped"),
            "{reply}"
        );
        assert!([500, 503].contains(&server.complete(b'a').0));
        let (status, health) = server.call("/health", None);
        assert!(status == 503 && health.contains("engine_stopped"), "{health}");
        drop(lingerer);
        assert_eq!(
            with_timeout("the server to end", || server.ending.join().unwrap()),
            Err("the engine has stopped".to_owned())
        );
    }
}
