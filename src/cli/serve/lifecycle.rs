//! A running server's signals, and how it ends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix_server::Server;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{interval, sleep};

use super::ServeArguments;
use crate::api::Service;
use crate::cli::Error;
use crate::engine::{Command, TenantId};
use crate::server::Runtime;

const WATCH_INTERVAL: Duration = Duration::from_millis(250);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);
const DRAIN_INTERVAL: Duration = Duration::from_millis(20);
/// Requests that a shutdown fails get this long to send their errors to their clients.
const ERROR_DELIVERY_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub enum Signal {
    Stop,
    Reload,
}

pub struct Signals(pub mpsc::UnboundedReceiver<Signal>);

impl Signals {
    pub fn of_process() -> std::io::Result<Self> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let meanings = [
            (SignalKind::terminate(), Signal::Stop),
            (SignalKind::interrupt(), Signal::Stop),
            (SignalKind::hangup(), Signal::Reload),
        ];
        for (kind, meaning) in meanings {
            let mut signals = signal(kind)?;
            let sender = sender.clone();
            actix::spawn(async move { while signals.recv().await.is_some() && sender.send(meaning).is_ok() {} });
        }
        Ok(Self(receiver))
    }

    pub async fn next(&mut self) -> Signal {
        self.0.recv().await.unwrap_or(Signal::Stop)
    }
}

pub fn reload_tenants(arguments: &ServeArguments, runtime: &Runtime) {
    if arguments.tenants.is_none() {
        return tracing::info!("SIGHUP: there is no --tenants file to reload");
    }
    let specs = arguments.tenant_specs();
    let is_ok = specs.is_ok();
    match specs {
        Ok(specs) => {
            tracing::info!(tenants = specs.len(), "reloaded the tenants");
            runtime.tenants.replace(specs);
        }
        Err(cause) => tracing::error!("the old tenants stay, because the file is bad: {cause}"),
    }
    runtime.metrics.server.tenants_file_ok.set(u8::from(is_ok));
}

/// Frees everything that a tenant held, once a reload has removed the tenant and its last request has ended.
pub async fn forget_removed_tenants(
    mut removed: mpsc::UnboundedReceiver<TenantId>,
    runtime: Arc<Runtime>,
    service: Arc<Service>,
) {
    while let Some(tenant) = removed.recv().await {
        service.forget_tenant(tenant);
        runtime.metrics.forget_tenant(tenant);
        drop(runtime.engine.controls.send(Command::ForgetTenant(tenant)));
    }
}

/// Serves until a stop signal comes, which is a success, or until the engine or the HTTP server stops, which is an
/// error.
pub async fn supervise(
    server: Server,
    runtime: &Runtime,
    arguments: &ServeArguments,
    mut signals: Signals,
) -> Result<(), Error> {
    let handle = server.handle();
    let mut serving = actix::spawn(server);
    let mut watch = interval(WATCH_INTERVAL);
    let mut upkeep = interval(UPKEEP_INTERVAL);
    while runtime.engine.is_alive() {
        tokio::select! {
            ended = &mut serving => return Err(format!("the HTTP server stopped: {:?}", ended?).into()),
            signal = signals.next() => match signal {
                Signal::Stop => break,
                Signal::Reload => reload_tenants(arguments, runtime),
            },
            _ = upkeep.tick() => runtime.metrics.upkeep(),
            _ = watch.tick() => {}
        }
    }

    runtime.traffic.drain();
    if let Some(updates) = &runtime.updates {
        updates.leave();
    }
    // A draining server refuses new calls, so no trainer could resume a paused engine. This command ends the pause.
    drop(runtime.engine.controls.send(Command::Drain));
    let grace = if runtime.engine.is_alive() { arguments.shutdown_grace } else { Duration::ZERO };
    tracing::info!(in_flight = runtime.traffic.in_flight(), grace_seconds = grace.as_secs(), "draining");
    tokio::select! {
        () = wait_until_idle(runtime, grace) => {}
        () = async { while signals.next().await != Signal::Stop {} } => {}
    }
    runtime.engine.shut_down();
    wait_until_idle(runtime, ERROR_DELIVERY_TIMEOUT).await;
    handle.stop(true).await;
    if runtime.engine.is_alive() { Ok(()) } else { Err("the engine has stopped".into()) }
}

/// Waits until no request is in flight, for `patience` at most.
async fn wait_until_idle(runtime: &Runtime, patience: Duration) {
    let start = Instant::now();
    while runtime.traffic.in_flight() > 0 && start.elapsed() < patience {
        sleep(DRAIN_INTERVAL).await;
    }
}
