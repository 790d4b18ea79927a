//! `verirow serve`.

mod arguments;
#[cfg(test)]
mod faults;
mod lifecycle;
mod training;

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use arguments::FleetLinks;
pub use arguments::ServeArguments;
use lifecycle::{Signal, Signals};

use super::{Error, memory};
use crate::api::{ResponseStore, Service};
use crate::backend::AnyBackend;
use crate::budget::MemoryPool;
use crate::engine::{EngineBuilder, LoadOptions};
use crate::log_queue;
use crate::server::{
    self, EngineHandle, Listeners, Loader, Metrics, MetricsSetup, Runtime, TenantSpec, Tenants, Traffic, shared_state,
};

pub fn run(arguments: ServeArguments) -> Result<(), Error> {
    // The flags and the tenants file are checked first, so that a mistake is reported before any download.
    let options = arguments.load_options();
    let tenants = arguments.tenant_specs()?;
    arguments.replies.check(arguments.model_name())?;
    arguments.training.check(arguments.replies.lora_modules.len())?;
    let backend = arguments.compute.backend(options.precision)?;
    if let Some(folder) = &arguments.dump_logits {
        std::fs::create_dir_all(folder).map_err(|error| format!("--dump-logits {}: {error}", folder.display()))?;
    }
    let listeners = Listeners::bind(&arguments.host, arguments.port, arguments.metrics_port)?;
    let address = listeners.main.local_addr()?;
    if !arguments.has_keys() && !arguments.no_auth && !address.ip().to_canonical().is_loopback() {
        let cause = format!(
            "anyone who can reach {address} could use the server, since it has no keys; give --api-key or --tenants, \
             or --no-auth to allow that"
        );
        return Err(cause.into());
    }
    let links = arguments.fleet_links()?;
    // The usual soft limit of 1,024 open files is too low for even one tenant's full queue of connections.
    rlimit::increase_nofile_limit(1 << 20).ok();
    actix::System::new().block_on(async {
        serve(&arguments, (backend, options), tenants, listeners, links, Signals::of_process()?).await
    })
}

async fn serve(
    arguments: &ServeArguments,
    (backend, options): (AnyBackend, LoadOptions),
    tenants: Vec<TenantSpec>,
    listeners: Listeners,
    links: FleetLinks,
    mut signals: Signals,
) -> Result<(), Error> {
    let mut loading = std::pin::pin!(load(arguments, backend, options));
    let mut reload = false;
    let builder = loop {
        tokio::select! {
            loaded = &mut loading => break loaded?,
            signal = signals.next() => match signal {
                Signal::Stop => return Ok(()),
                Signal::Reload => reload = true,
            },
        }
    };

    let options = arguments.engine_options();
    let mut engine = builder.build_parts(&options);
    let updater = engine.updater.take();
    let info = Arc::clone(&engine.info);
    let model_name = arguments.model_name().to_owned();
    let metrics = Arc::new(Metrics::new(&MetricsSetup {
        model_name: &model_name,
        pages: info.capacity.pages,
        cache_tokens: info.capacity.tokens,
        cache_dtype: info.precision.kv_dtype,
        token_budget: options.token_budget,
        prefix_cache: options.prefix_cache,
        drafters: &engine.executor.drafter_names(),
        max_draft_tokens: options.max_draft_tokens(),
    }));
    let request_bytes = memory::bytes_for_requests(&info, arguments.compute.device, options.token_budget);
    tracing::info!("requests may take {} MiB together", request_bytes >> 20);
    metrics.server.request_memory_limit.set(request_bytes as f64);
    let pool = MemoryPool::new(request_bytes, arguments.tenant_memory_mib.map(|mib| mib << 20));
    let (removals, removed_tenants) = tokio::sync::mpsc::unbounded_channel();
    let tenants = Arc::new(Tenants::new(tenants, Arc::clone(&metrics), pool, removals));
    let event_sources = links.publisher.as_ref().map(|publisher| publisher.sources.clone());
    let timeout = arguments.step_timeout;
    let engine =
        EngineHandle::start(engine, &options, timeout, links.publisher, Arc::clone(&tenants), Arc::clone(&metrics));
    let responses = match links.store {
        Some(store) => shared_state::start(store, &tenants, &metrics, engine.waker())?,
        None => ResponseStore::default(),
    };
    metrics.training.adapters.set(info.adapters.list().len() as f64);
    let updates = match (arguments.training.update_root()?, updater) {
        (Some(root), Some(updater)) => {
            let loader = Loader { root, updater, engine: engine.controls.clone(), metrics: Arc::clone(&metrics) };
            Some(arguments.training.updates(loader, listeners.main.local_addr()?.port()).await?)
        }
        _ => None,
    };
    let runtime = Arc::new(Runtime {
        engine,
        updates,
        event_sources,
        tenants,
        traffic: Traffic::default(),
        metrics,
        client_timeout: arguments.client_timeout,
        origins: arguments.allow_origin.clone(),
        browser_guard: arguments.browser_guard(),
    });
    if reload {
        lifecycle::reload_tenants(arguments, &runtime);
    }
    let mut greeting = greeting(listeners.main.local_addr()?, info.chat.template.is_some(), arguments.has_keys());
    if let Some(listener) = &listeners.metrics {
        greeting += &format!("\nMetrics are at http://{}/metrics", listener.local_addr()?);
    }
    let service = Arc::new(Service { responses, ..Service::new(info, model_name, arguments.replies.limits()) });
    actix::spawn(lifecycle::forget_removed_tenants(removed_tenants, Arc::clone(&runtime), Arc::clone(&service)));
    // Logging is synchronous up to this point, so every startup line has been written when the greeting appears.
    log_queue::start();
    let server = server::serve(listeners, service, Arc::clone(&runtime))?;
    // The server runs even if standard output is closed.
    writeln!(std::io::stdout(), "{greeting}").ok();
    lifecycle::supervise(server, &runtime, arguments, signals).await
}

/// Loads the model on a thread of its own, so that a signal can still be handled during a download.
async fn load(arguments: &ServeArguments, backend: AnyBackend, options: LoadOptions) -> Result<EngineBuilder, Error> {
    let start = Instant::now();
    let name = arguments.model_source()?;
    let (sender, loaded) = tokio::sync::oneshot::channel();
    std::thread::Builder::new()
        .name("loader".to_owned())
        .spawn(move || drop(sender.send(EngineBuilder::load(&name, backend, options))))?;
    let loaded = loaded.await.map_err(|_| "loading the model panicked")??;
    let info = &loaded.info;
    tracing::info!(
        kernels = arguments.compute.isa()?.set().name(),
        threads = arguments.compute.threads(),
        max_model_len = info.capacity.max_model_len,
        kv_cache_tokens = info.capacity.tokens,
        fingerprint = info.fingerprint(),
        "loaded {} in {:.1} s",
        info.source,
        start.elapsed().as_secs_f64(),
    );
    Ok(loaded)
}

fn greeting(address: SocketAddr, chats: bool, has_keys: bool) -> String {
    let reachable = if address.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, address.port()).into() } else { address };
    let (route, body) = if chats {
        (
            "chat/completions",
            r#"{"messages": [{"role": "user", "content": "Name a city."}], "max_tokens": 16, "logprobs": true}"#,
        )
    } else {
        ("completions", r#"{"prompt": "The sky is", "logprobs": 1}"#)
    };
    let key = if has_keys { " -H 'Authorization: Bearer KEY'" } else { "" };
    format!(
        "verirow is listening on http://{address}\nOpen http://{reachable}/ in a browser, or try:\n  \
         curl http://{reachable}/v1/{route}{key} -H 'Content-Type: application/json' -d '{body}'"
    )
}
