//! The flags of `verirow serve` for trainers and adapters.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::BoolishValueParser;

use crate::checkpoint::UpdateRoot;
use crate::cli::{count, seconds};
use crate::engine::AdapterLimits;
use crate::server::{Loader, Updates};

#[derive(Args)]
pub struct TrainingArguments {
    /// Turn on the training routes, which may load weights and adapters only from within this folder
    #[arg(long, env = "VERIROW_UPDATES_FROM", value_name = "DIR")]
    updates_from: Option<PathBuf>,

    /// Share updates, adapters, pauses and aborts with all replicas that have this flag and the same --updates-from
    #[arg(long, env = "VERIROW_FOLLOW_UPDATES", value_parser = BoolishValueParser::new())]
    follow_updates: bool,

    /// How long a trainer's call waits for the other replicas to apply it
    #[arg(long, env = "VERIROW_FOLLOW_TIMEOUT", value_name = "SECONDS", default_value = "600", value_parser = seconds(1))]
    follow_timeout: Duration,

    /// The most adapters that are loaded at once
    #[arg(long, env = "VERIROW_MAX_LORAS", value_name = "N", default_value_t = 16, value_parser = count(1, 4096))]
    max_loras: usize,

    /// The highest rank of an adapter
    #[arg(long, env = "VERIROW_MAX_LORA_RANK", value_name = "N", default_value_t = 256, value_parser = count(1, 4096))]
    max_lora_rank: usize,

    /// The memory that all adapters may take together
    #[arg(long, env = "VERIROW_LORA_MEMORY_MIB", value_name = "N", default_value_t = 4096, value_parser = count(1, 1 << 24))]
    lora_memory_mib: usize,
}

impl TrainingArguments {
    pub fn check(&self, adapters: usize) -> Result<(), String> {
        if adapters > self.max_loras {
            return Err(format!("--lora-modules has more adapters than --max-loras {}", self.max_loras));
        }
        if self.follow_updates && self.updates_from.is_none() {
            return Err("--follow-updates needs --updates-from, the folder that the replicas share".to_owned());
        }
        self.update_root().map(drop)
    }

    pub fn update_root(&self) -> Result<Option<UpdateRoot>, String> {
        let open =
            |folder| UpdateRoot::new(folder).map_err(|error| format!("--updates-from {}: {error}", folder.display()));
        self.updates_from.as_deref().map(open).transpose()
    }

    /// Returns once a replica that follows others has their state. `port` is the server's own.
    pub async fn updates(&self, loader: Loader, port: u16) -> Result<Updates, String> {
        if !self.follow_updates {
            return Ok(Updates::alone(loader));
        }
        Updates::following(loader, port, self.follow_timeout)
            .await
            .map_err(|error| format!("--follow-updates: {error}"))
    }

    pub fn takes_updates(&self) -> bool {
        self.updates_from.is_some()
    }

    pub fn adapter_limits(&self) -> AdapterLimits {
        AdapterLimits { count: self.max_loras, rank: self.max_lora_rank, bytes: self.lora_memory_mib << 20 }
    }
}
