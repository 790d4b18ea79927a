//! The flags of `verirow serve` for trainers and adapters.

use std::path::PathBuf;

use clap::Args;

use crate::checkpoint::UpdateRoot;
use crate::cli::count;
use crate::engine::AdapterLimits;

#[derive(Args)]
pub struct TrainingArguments {
    /// Turn on the training routes, which may load weights and adapters only from within this folder
    #[arg(long, env = "VERIROW_UPDATES_FROM", value_name = "DIR")]
    updates_from: Option<PathBuf>,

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
        self.update_root().map(drop)
    }

    pub fn update_root(&self) -> Result<Option<UpdateRoot>, String> {
        let open =
            |folder| UpdateRoot::new(folder).map_err(|error| format!("--updates-from {}: {error}", folder.display()));
        self.updates_from.as_deref().map(open).transpose()
    }

    pub fn takes_updates(&self) -> bool {
        self.updates_from.is_some()
    }

    pub fn adapter_limits(&self) -> AdapterLimits {
        AdapterLimits { count: self.max_loras, rank: self.max_lora_rank, bytes: self.lora_memory_mib << 20 }
    }
}
