//! The PUB socket that sends each batch of events, and the ROUTER socket that sends earlier ones again. Both run on a
//! thread of their own, so that no subscriber can delay a step.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{interval, timeout};
use zeromq::{PubSocket, RouterSocket, Socket, SocketEvent, SocketRecv, SocketSend, ZmqMessage};

use super::config::KvEventsConfig;
use super::wire::encode_batch;
use crate::engine::CacheEvent;

const RECONNECT_INTERVAL: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);
/// A reader that takes longer over one message of a replay loses the rest, so that it can't block other readers.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(2);
const END_OF_REPLAY: [u8; 8] = [0xff; 8];

/// The latest batches, oldest first, each with its sequence number.
type History = Mutex<VecDeque<(u64, Bytes)>>;

pub struct EventPublisher {
    batches: mpsc::Sender<Vec<CacheEvent>>,
    /// True if a batch was dropped, so that subscribers may know of pages that are gone.
    has_dropped: bool,
    /// The reply of `/kv_event_sources`.
    pub sources: Value,
}

impl EventPublisher {
    /// Returns once the sockets are open.
    pub fn start(config: KvEventsConfig) -> Result<Self, String> {
        let (batches, inbox) = mpsc::channel(config.max_queue_size.get());
        let (report, opened) = crossbeam_channel::bounded(1);
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(|error| error.to_string())?;
        let serve = async move {
            match Sockets::open(config).await {
                Ok(sockets) => {
                    report.send(Ok(sockets.sources())).ok();
                    sockets.run(inbox).await;
                }
                Err(cause) => drop(report.send(Err(cause))),
            }
        };
        let thread = std::thread::Builder::new().name("kv-events".to_owned());
        thread.spawn(move || runtime.block_on(serve)).map_err(|error| error.to_string())?;
        let sources = opened.recv().map_err(|_| "its thread has stopped")??;
        Ok(Self { batches, has_dropped: false, sources })
    }

    /// Never waits. If the queue is full, the batch is dropped, and the next one tells subscribers to forget all pages.
    pub fn publish(&mut self, mut events: Vec<CacheEvent>) {
        if events.is_empty() {
            return;
        }
        if self.has_dropped {
            events.insert(0, CacheEvent::Cleared);
        }
        self.has_dropped = self.batches.try_send(events).is_err();
    }
}

struct Sockets {
    /// Its endpoints have the ports that were bound.
    config: KvEventsConfig,
    publishing: PubSocket,
    replaying: Option<RouterSocket>,
}

/// Binds the socket, and replaces a port of 0 in `endpoint` with the one that it got.
async fn bind(socket: &mut impl Socket, endpoint: &mut String) -> Result<(), String> {
    if let Some(path) = endpoint.strip_prefix("ipc://") {
        remove_stale_socket(path);
    }
    let address = endpoint.replace("://*:", "://0.0.0.0:");
    let bound = socket.bind(&address).await.map_err(|error| format!("{endpoint}: {error}"))?;
    *endpoint = if address == *endpoint { bound.to_string() } else { bound.to_string().replace("0.0.0.0", "*") };
    Ok(())
}

/// A server that was killed leaves its socket's file behind, which would keep the next one from starting.
fn remove_stale_socket(path: &str) {
    let is_socket = std::fs::metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket());
    if is_socket && UnixStream::connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
        std::fs::remove_file(path).ok();
    }
}

fn message(frames: impl IntoIterator<Item = Bytes>) -> ZmqMessage {
    Vec::from_iter(frames).try_into().expect("a message has frames")
}

fn number_frame(sequence: u64) -> Bytes {
    Bytes::copy_from_slice(&sequence.to_be_bytes())
}

impl Sockets {
    async fn open(mut config: KvEventsConfig) -> Result<Self, String> {
        let mut publishing = PubSocket::new();
        if config.binds() {
            bind(&mut publishing, &mut config.endpoint).await?;
        } else {
            config.endpoint.parse::<zeromq::Endpoint>().map_err(|error| format!("{}: {error}", config.endpoint))?;
        }
        let mut replaying = None;
        if let Some(endpoint) = &mut config.replay_endpoint {
            bind(replaying.insert(RouterSocket::new()), endpoint).await?;
        }
        Ok(Self { config, publishing, replaying })
    }

    fn sources(&self) -> Value {
        let KvEventsConfig { endpoint, replay_endpoint, topic, .. } = &self.config;
        json!({"0": {
            "publisher": "zmq", "encoding": "msgpack", "schema_version": 1,
            "endpoint": endpoint, "replay_endpoint": replay_endpoint, "topic": topic,
        }})
    }

    async fn run(self, inbox: mpsc::Receiver<Vec<CacheEvent>>) {
        let Self { config, publishing, replaying } = self;
        let history = History::default();
        let replay = async {
            if let Some(socket) = replaying {
                answer_replays(socket, &config, &history).await;
            }
        };
        tokio::join!(publish_batches(publishing, &config, &history, inbox), replay);
    }
}

async fn publish_batches(
    mut socket: PubSocket,
    config: &KvEventsConfig,
    history: &History,
    mut inbox: mpsc::Receiver<Vec<CacheEvent>>,
) {
    let topic = Bytes::from(config.topic.clone());
    let kept_batches = if config.replay_endpoint.is_some() { config.buffer_steps } else { 0 };
    let mut connections = socket.monitor();
    let mut is_connected = false;
    let mut reconnects = interval(RECONNECT_INTERVAL);
    let mut sequence = 0;
    loop {
        tokio::select! {
            events = inbox.recv() => {
                let Some(events) = events else { return };
                let payload = encode_batch(events);
                remember(history, sequence, payload.clone(), kept_batches);
                socket.send(message([topic.clone(), number_frame(sequence), payload])).await.ok();
                sequence += 1;
            }
            // The library doesn't connect a PUB socket again by itself.
            _ = reconnects.tick(), if !config.binds() => {
                while let Some(Some(event)) = connections.next().now_or_never() {
                    is_connected &= !matches!(event, SocketEvent::Disconnected(_));
                }
                if !is_connected {
                    is_connected = matches!(timeout(CONNECT_TIMEOUT, socket.connect(&config.endpoint)).await, Ok(Ok(())));
                }
            }
        }
    }
}

fn remember(history: &History, sequence: u64, payload: Bytes, kept_batches: usize) {
    let mut history = history.lock();
    history.push_back((sequence, payload));
    if history.len() > kept_batches {
        history.pop_front();
    }
}

/// A request is an empty frame and the first sequence number that is wanted. Any other message is ignored.
async fn answer_replays(mut socket: RouterSocket, config: &KvEventsConfig, history: &History) {
    let topic = Bytes::from(config.topic.clone());
    loop {
        let Ok(request) = socket.recv().await else {
            tokio::time::sleep(RECONNECT_INTERVAL).await;
            continue;
        };
        let [reader, _, first] = &request.into_vec()[..] else { continue };
        let Ok(first) = first[..].try_into().map(u64::from_be_bytes) else { continue };
        let frames_of = |(sequence, payload): &(u64, Bytes)| [topic.clone(), number_frame(*sequence), payload.clone()];
        let mut replies =
            Vec::from_iter(history.lock().iter().filter(|(sequence, _)| *sequence >= first).map(frames_of));
        replies.push([Bytes::new(), Bytes::from_static(&END_OF_REPLAY), Bytes::new()]);
        for frames in replies {
            let sending = socket.send(message([reader.clone(), Bytes::new()].into_iter().chain(frames)));
            if !matches!(timeout(REPLAY_TIMEOUT, sending).await, Ok(Ok(()))) {
                break;
            }
        }
    }
}
