//! The flags of `verirow serve`.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args};

use super::training::TrainingArguments;
use crate::checkpoint::{Checkpoint, LoadError};
use crate::cli::checkpoint::CheckpointArguments;
use crate::cli::compute::{ComputeArguments, PrecisionArguments};
use crate::cli::replies::ReplyArguments;
use crate::cli::speculation::SpeculationArguments;
use crate::cli::{count, seconds};
use crate::engine::{EngineOptions, LoadOptions};
use crate::server::shared_state::StoreAddress;
use crate::server::{BrowserGuard, EventPublisher, HostName, KvEventsConfig, Origin, TenantSpec, TenantsError};

#[derive(Args)]
pub struct ServeArguments {
    /// A Hugging Face Hub id, a folder, or a GGUF file; a LoRA adapter is loaded with its base model
    #[arg(long, env = "VERIROW_MODEL", value_name = "ID|PATH", default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    pub model: String,

    /// The branch, tag or commit of a model on the Hub; the same as ID@REV [default: main]
    #[arg(long, env = "VERIROW_REVISION", value_name = "REV")]
    revision: Option<String>,

    /// The model's name in the API and the metrics [default: as given to --model]
    #[arg(long, env = "VERIROW_SERVED_MODEL_NAME", value_name = "NAME")]
    served_model_name: Option<String>,

    /// The address to listen on
    #[arg(long, env = "VERIROW_HOST", default_value = "127.0.0.1")]
    pub host: String,

    /// The port to listen on; 0 takes a free one
    #[arg(long, env = "VERIROW_PORT", default_value_t = 8000)]
    pub port: u16,

    /// Serve /metrics on this port of the same host, and not on --port
    #[arg(long, env = "VERIROW_METRICS_PORT", value_name = "PORT")]
    pub metrics_port: Option<u16>,

    /// Require this bearer token, for one tenant named "default"
    #[arg(
        long,
        env = "VERIROW_API_KEY",
        value_name = "KEY",
        hide_env_values = true,
        conflicts_with = "tenants",
        allow_hyphen_values = true
    )]
    pub api_key: Option<String>,

    /// A TOML file of tenants with their keys and limits; SIGHUP reloads it
    #[arg(long, env = "VERIROW_TENANTS", value_name = "FILE")]
    pub tenants: Option<PathBuf>,

    /// A Valkey or Redis that holds tenants' limits and stored responses for all replicas, as redis:// or rediss://
    #[arg(long, env = "VERIROW_SHARED_STATE", value_name = "URL", hide_env_values = true)]
    shared_state: Option<String>,

    /// Publish vLLM's KV cache events, which reveal the prompts' tokens to whoever connects
    #[arg(long, env = "VERIROW_KV_EVENTS_CONFIG", value_name = "JSON")]
    kv_events_config: Option<KvEventsConfig>,

    /// Listen beyond loopback without keys, so that anyone who can reach the server may use it
    #[arg(long, env = "VERIROW_NO_AUTH", value_parser = BoolishValueParser::new())]
    pub no_auth: bool,

    /// Another Host header value that a server without keys accepts; `*` allows any [default: localhost and IP
    /// addresses]
    #[arg(long, env = "VERIROW_ALLOW_HOST", value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<HostName>,

    /// The memory that one tenant's queue, sequences and unread replies may take [default: all that requests may take,
    /// or half of it with several tenants]
    #[arg(long, env = "VERIROW_TENANT_MEMORY_MIB", value_name = "N", value_parser = count(1, 1 << 24))]
    pub tenant_memory_mib: Option<usize>,

    /// Let pages from this origin, such as https://app.example.com, call the API; `*` allows any [default: none]
    #[arg(long, env = "VERIROW_ALLOW_ORIGIN", value_name = "ORIGIN", value_delimiter = ',')]
    pub allow_origin: Vec<Origin>,

    /// How long a client may take to send its headers or its body, or go without reading its reply
    #[arg(long, env = "VERIROW_CLIENT_TIMEOUT", value_name = "SECONDS", default_value = "60", value_parser = seconds(1))]
    pub client_timeout: Duration,

    /// How long accepted requests get to finish after SIGTERM or SIGINT
    #[arg(long, env = "VERIROW_SHUTDOWN_GRACE", value_name = "SECONDS", default_value = "30", value_parser = seconds(0))]
    pub shutdown_grace: Duration,

    /// A step that takes longer counts as hung, and the server exits
    #[arg(long, env = "VERIROW_STEP_TIMEOUT", value_name = "SECONDS", default_value = "600", value_parser = seconds(1))]
    pub step_timeout: Duration,

    #[command(flatten)]
    pub compute: ComputeArguments,

    #[command(flatten)]
    pub precision: PrecisionArguments,

    #[command(flatten)]
    pub replies: ReplyArguments,

    /// A step's token budget while several tenants have work and one of them is decoding; 256 on a GPU
    #[arg(long, env = "VERIROW_SHARED_BATCH_TOKENS", value_name = "N", default_value_t = 32, default_value_if("device", "cuda", "256"), value_parser = count(1, 65_536))]
    pub shared_batch_tokens: usize,

    /// Async scheduling: schedule each step while the previous one runs; on for a GPU
    #[arg(long, env = "VERIROW_PLAN_AHEAD", value_name = "on|off", default_value = "off", default_value_if("device", "cuda", "on"), action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    plan_ahead: bool,

    /// Don't reuse the KV pages of earlier prompts
    #[arg(long, env = "VERIROW_NO_PREFIX_CACHE", value_parser = BoolishValueParser::new())]
    pub no_prefix_cache: bool,

    #[command(flatten)]
    pub speculation: SpeculationArguments,

    #[command(flatten)]
    checkpoint: CheckpointArguments,

    /// Write each emitted token's full row of logits into this folder
    #[arg(long, env = "VERIROW_DUMP_LOGITS", value_name = "DIR")]
    pub dump_logits: Option<PathBuf>,

    #[command(flatten)]
    pub training: TrainingArguments,
}

/// How a server is linked to other replicas and to a router.
#[derive(Default)]
pub struct FleetLinks {
    pub store: Option<StoreAddress>,
    pub publisher: Option<EventPublisher>,
}

impl ServeArguments {
    /// Returns the name to load the model by.
    pub fn model_source(&self) -> Result<String, LoadError> {
        Checkpoint::name_at_revision(&self.model, self.revision.as_deref())
    }

    pub fn model_name(&self) -> &str {
        self.served_model_name.as_ref().unwrap_or(&self.model)
    }

    pub fn tenant_specs(&self) -> Result<Vec<TenantSpec>, TenantsError> {
        match &self.tenants {
            Some(path) => TenantSpec::read_file(path),
            None => Ok(vec![TenantSpec::sole(self.api_key.as_deref())?]),
        }
    }

    /// Checks the shared store, and opens the sockets for KV cache events, if the flags ask for them.
    pub fn fleet_links(&self) -> Result<FleetLinks, String> {
        let store = self.shared_state.as_deref().map(StoreAddress::check).transpose();
        let config = self.kv_events_config.clone().filter(KvEventsConfig::is_on);
        if config.is_some() && self.no_prefix_cache {
            return Err("--kv-events-config has no events to publish under --no-prefix-cache".to_owned());
        }
        let publisher = config.map(EventPublisher::start).transpose();
        Ok(FleetLinks {
            store: store.map_err(|cause| format!("--shared-state: {cause}"))?,
            publisher: publisher.map_err(|cause| format!("--kv-events-config: {cause}"))?,
        })
    }

    pub fn has_keys(&self) -> bool {
        self.api_key.is_some() || self.tenants.is_some()
    }

    pub fn browser_guard(&self) -> Option<BrowserGuard> {
        (!self.has_keys()).then(|| BrowserGuard { hosts: self.allow_host.clone(), origins: self.allow_origin.clone() })
    }

    pub fn load_options(&self) -> LoadOptions {
        LoadOptions {
            precision: self.precision.precision(self.compute.device),
            draft: self.speculation.draft_spec(self.compute.device),
            adapter_limits: self.training.adapter_limits(),
            takes_updates: self.training.takes_updates(),
            ..self.replies.add_to(self.checkpoint.load_options())
        }
    }

    pub fn engine_options(&self) -> EngineOptions {
        EngineOptions {
            token_budget: self.replies.max_batch_tokens,
            shared_token_budget: self.shared_batch_tokens,
            prefix_cache: !self.no_prefix_cache,
            draft_sizing: self.speculation.sizing(),
            looks_up: true,
            async_scheduling: self.plan_ahead,
            dump_folder: self.dump_logits.clone(),
        }
    }
}
