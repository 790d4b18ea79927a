//! Sets up logging to standard error.

use std::io::IsTerminal;

use clap::ValueEnum;
use tracing::Level;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::log_queue;

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn init(format: LogFormat) {
    let filter = EnvFilter::try_from_env("VERIROW_LOG").unwrap_or_else(|_| EnvFilter::new("error,verirow=info"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(log_queue::writer);
    // The library would write its own errors straight to standard error, which may be full or closed.
    let logs = logs.log_internal_errors(false);
    // Libraries are capped at warnings, because their lower levels log the data that they handle, prompts included.
    let ceiling = Targets::new().with_default(Level::WARN).with_target("verirow", Level::TRACE);
    match format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).finish().with(ceiling).init(),
        LogFormat::Json => logs.json().flatten_event(true).finish().with(ceiling).init(),
    }
    std::panic::set_hook(Box::new(|panic| {
        // Only a panic's literal message is logged, because a formatted one may quote a prompt.
        let cause = panic.payload().downcast_ref::<&str>();
        tracing::error!(location = panic.location().map(ToString::to_string), cause, "panic");
    }));
}
