//! Listeners and their HTTP workers.

use std::future::ready;
use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use actix_http::HttpService;
use actix_server::{Server, ServerBuilder};
use actix_service::{IntoServiceFactory, ServiceFactoryExt, fn_service, map_config};
use actix_web::dev::AppConfig;
use actix_web::{App, middleware, web};
use tokio::net::TcpStream;

use super::connection::Connection;
use super::routes::RouteSet;
use super::runtime::Runtime;
use super::{cors, exchange};
use crate::api::Service;

/// Few workers are needed, since handlers only move bytes. Tokenizing and large replies go to the blocking pool.
const HTTP_WORKERS: usize = 2;
/// A large reply occupies a blocking thread while its client reads it. The memory budget already bounds the number of
/// such replies, so this limit is set too high to be reached. One tenant's slow readers then can't leave another tenant
/// without a thread.
const MAX_BLOCKING_THREADS: usize = 1 << 20;
/// This is longer than clients keep an idle connection, so a client never sends on one that the server is closing.
const KEEP_ALIVE: Duration = Duration::from_secs(120);
/// A client that is still sending a refused body has this long to read why it was refused.
const LINGER: Duration = Duration::from_secs(2);
/// At shutdown, once no request is in flight, connections have this long to flush their last bytes.
const FLUSH_SECONDS: u64 = 2;
const BACKLOG: i32 = 4096;

pub struct Listeners {
    pub main: TcpListener,
    /// If this listener exists, it alone serves `/metrics`.
    pub metrics: Option<TcpListener>,
}

#[derive(Debug, thiserror::Error)]
#[error("could not listen on {host}:{port}: {source}")]
pub struct BindError {
    host: String,
    port: u16,
    source: io::Error,
}

impl Listeners {
    pub fn bind(host: &str, port: u16, metrics_port: Option<u16>) -> Result<Self, BindError> {
        let bind = |port| {
            let listener = TcpListener::bind((host, port));
            let listener =
                listener.and_then(|listener| socket2::SockRef::from(&listener).listen(BACKLOG).map(|()| listener));
            listener.map_err(|source| BindError { host: host.to_owned(), port, source })
        };
        Ok(Self { main: bind(port)?, metrics: metrics_port.map(bind).transpose()? })
    }
}

pub fn serve(listeners: Listeners, service: Arc<Service>, runtime: Arc<Runtime>) -> io::Result<Server> {
    let shared = (web::Data::from(service), web::Data::from(runtime));
    let builder = Server::build()
        .workers(HTTP_WORKERS)
        .worker_max_blocking_threads(MAX_BLOCKING_THREADS)
        .disable_signals()
        .shutdown_timeout(FLUSH_SECONDS);
    let routes = RouteSet { api: true, metrics: listeners.metrics.is_none() };
    let mut builder = listen(builder, listeners.main, routes, shared.clone())?;
    if let Some(listener) = listeners.metrics {
        builder = listen(builder, listener, RouteSet { api: false, metrics: true }, shared)?;
    }
    Ok(builder.run())
}

fn listen(
    builder: ServerBuilder,
    listener: TcpListener,
    routes: RouteSet,
    (service, runtime): (web::Data<Service>, web::Data<Runtime>),
) -> io::Result<ServerBuilder> {
    let stopping = builder.graceful_shutdown_signal();
    builder.listen("verirow", listener, move || {
        let app = App::new().app_data(service.clone()).app_data(runtime.clone()).configure(|app| routes.configure(app));
        let app = app.wrap(middleware::from_fn(exchange::authenticate)).wrap(cors::middleware(&runtime.origins));
        let app = app.wrap(middleware::from_fn(exchange::record)).into_factory();
        let runtime = runtime.clone();
        let stopping = stopping.clone();
        let http = HttpService::build()
            .graceful_shutdown_signal(move || {
                let stopping = stopping.clone();
                async move { stopping.notified().await }
            })
            .keep_alive(KEEP_ALIVE)
            .client_request_timeout(Duration::ZERO)
            .client_disconnect_timeout(LINGER)
            // If half-closed connections were allowed, a handler that isn't streaming would outlive its client.
            .h1_allow_half_closed(false)
            .on_connect_ext(|connection: &Connection, data| drop(data.insert(connection.state.clone())))
            .h1(map_config(app.map_err(|error| error.error_response()), |()| AppConfig::default()));
        let connect = move |stream: TcpStream| {
            let peer = stream.peer_addr().ok();
            ready(Ok((Connection::new(stream, runtime.client_timeout, Arc::clone(&runtime.metrics)), peer)))
        };
        fn_service(connect).and_then(http)
    })
}
