//! Tests downloads from a mock of the Hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};

use serde_json::json;

use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Default)]
struct Hub {
    requests: AtomicUsize,
    cuts_weights: AtomicBool,
    is_down: AtomicBool,
    /// If this is set, a cut download stays open, and its connection is sent here to show that it has begun.
    stalls: Mutex<Option<mpsc::Sender<TcpStream>>>,
}

impl Hub {
    fn answer(&self, mut client: TcpStream, folder: &Path) -> std::io::Result<()> {
        self.requests.fetch_add(1, SeqCst);
        let head: Vec<String> =
            BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        if self.is_down.load(SeqCst) {
            return Ok(());
        }
        let name = head[0].split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
        let authorized = head.iter().any(|line| line.eq_ignore_ascii_case("authorization: Bearer secret"));
        let (status, body) = match std::fs::read(folder.join(name)) {
            _ if !authorized => (401, Vec::new()),
            Ok(body) => (200, body),
            Err(_) => (404, Vec::new()),
        };
        let headers = format!("ETag: \"{name}\"\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {}", body.len());
        write!(client, "HTTP/1.1 {status} X\r\n{headers}\r\nConnection: close\r\n\r\n")?;
        let cut = self.cuts_weights.load(SeqCst) && name.ends_with(".safetensors");
        client.write_all(&body[..if head[0].starts_with("HEAD") { 0 } else { body.len() >> usize::from(cut) }])?;
        if let Some(stalls) = self.stalls.lock().unwrap().as_ref().filter(|_| cut && head[0].starts_with("GET")) {
            stalls.send(client).unwrap();
        }
        Ok(())
    }
}

#[test]
fn the_endpoint_the_token_the_cache_and_offline_mode_work() {
    let (folder, home) = (TinyModel::random().save_as(Precision::Bf16, 2), tempfile::tempdir().unwrap());
    let (listener, hub) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Hub::default()));
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let (files, shared) = (folder.path().to_owned(), Arc::clone(&hub));
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = shared.answer(client, &files)));
    let start = |token: &str, offline: &str| {
        let mut command = command("acme/tiny", "");
        command.env_clear().envs([("HF_ENDPOINT", &*endpoint), ("HF_TOKEN", token), ("HF_HUB_OFFLINE", offline)]);
        command.env("HF_HOME", home.path()).stderr(std::process::Stdio::null());
        command
    };

    assert!(refusal(start("secret", "1")).contains("not in the Hugging Face cache, and HF_HUB_OFFLINE is set"));
    assert_eq!(hub.requests.load(SeqCst), 0);
    assert!(refusal(start("wrong", "0")).contains("set HF_TOKEN"));
    hub.cuts_weights.store(true, SeqCst);
    assert!(refusal(start("secret", "0")).contains("download failed"));
    let (sender, stalled) = mpsc::channel();
    *hub.stalls.lock().unwrap() = Some(sender);
    let mut interrupted = start("secret", "0").spawn().unwrap();
    let _download = with_timeout("the download to begin", move || stalled.recv().unwrap());
    signal(&interrupted, "TERM");
    assert_eq!(exit_status("the interrupted download", &mut interrupted).code(), Some(0));
    assert!(refusal(start("secret", "1")).contains("not in the Hugging Face cache"));
    hub.cuts_weights.store(false, SeqCst);

    let request = json!({"prompt": "abc", "seed": 1, "logprobs": 1});
    let wanted = bits(&Server::start(folder.path(), "").post(COMPLETIONS, &request));
    assert_eq!(bits(&Server::spawn(start("secret", "0")).post(COMPLETIONS, &request)), wanted);
    assert!(home.path().join(format!("hub/models--acme--tiny/snapshots/{COMMIT}/model-1.safetensors")).exists());
    std::fs::write(folder.path().join("old.gguf"), b"GGUF\x01\0\0\0").unwrap();
    let mut one_file = command("acme/tiny/old.gguf", "");
    one_file.env_clear().envs(start("secret", "0").get_envs().filter_map(|(name, value)| Some((name, value?))));
    assert!(refusal(one_file).contains("acme/tiny/old.gguf: GGUF version 1 is not supported"));
    let requests = hub.requests.load(SeqCst);
    assert_eq!(bits(&Server::spawn(start("", "1")).post(COMPLETIONS, &request)), wanted);
    assert_eq!(hub.requests.load(SeqCst), requests);
    hub.is_down.store(true, SeqCst);
    assert_eq!(bits(&Server::spawn(start("secret", "0")).post(COMPLETIONS, &request)), wanted);
}
