//! The flags of `verirow serve` for trainers and adapters.

use std::collections::HashSet;
use std::path::PathBuf;

use clap::{Args, ValueEnum};

use crate::checkpoint::UpdateRoot;
use crate::cli::count;
use crate::engine::{AdapterLimits, LoadOptions};
use crate::rollout::routes::RouteForm;
use crate::sampling::LogprobMode;

#[derive(Args)]
pub struct TrainingArguments {
    /// Turn on the training routes, which may load weights and adapters only from within this folder
    #[arg(long, env = "VERIROW_UPDATES_FROM", value_name = "DIR")]
    updates_from: Option<PathBuf>,

    /// LoRA adapters that requests can name as their model, each a folder or a Hub id
    #[arg(long, env = "VERIROW_LORA_MODULES", value_name = "NAME=PATH", num_args = 1.., value_delimiter = ',', value_parser = named_adapter)]
    lora_modules: Vec<(String, String)>,

    /// The most adapters that are loaded at once
    #[arg(long, env = "VERIROW_MAX_LORAS", value_name = "N", default_value_t = 16, value_parser = count(1, 4096))]
    max_loras: usize,

    /// The highest rank of an adapter
    #[arg(long, env = "VERIROW_MAX_LORA_RANK", value_name = "N", default_value_t = 256, value_parser = count(1, 4096))]
    max_lora_rank: usize,

    /// The memory that all adapters may take together
    #[arg(long, env = "VERIROW_LORA_MEMORY_MIB", value_name = "N", default_value_t = 4096, value_parser = count(1, 1 << 24))]
    lora_memory_mib: usize,

    /// The logprobs of a request that names no mode [default: raw, and processed on /inference/v1/generate]
    #[arg(long, env = "VERIROW_LOGPROBS_MODE", value_name = "MODE")]
    logprobs_mode: Option<Mode>,

    /// Return each position's experts with every reply
    #[arg(long, env = "VERIROW_ENABLE_RETURN_ROUTED_EXPERTS", value_name = "FORM", num_args = 0..=1, default_missing_value = "vllm")]
    pub enable_return_routed_experts: Option<RouteForm>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    #[value(alias = "raw_logprobs")]
    Raw,
    #[value(alias = "processed_logprobs")]
    Processed,
}

fn named_adapter(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').filter(|(name, path)| !name.is_empty() && !path.is_empty());
    parts.map(|(name, path)| (name.to_owned(), path.to_owned())).ok_or("it must be NAME=PATH")
}

impl TrainingArguments {
    pub fn check(&self, model_name: &str) -> Result<(), String> {
        let mut names = HashSet::from([model_name]);
        if let Some((name, _)) = self.lora_modules.iter().find(|(name, _)| !names.insert(name)) {
            return Err(format!("--lora-modules: the name `{name}` is taken, by another adapter or by the model"));
        }
        if self.lora_modules.len() > self.max_loras {
            return Err(format!("--lora-modules has more adapters than --max-loras {}", self.max_loras));
        }
        self.update_root().map(drop)
    }

    pub fn update_root(&self) -> Result<Option<UpdateRoot>, String> {
        let open =
            |folder| UpdateRoot::new(folder).map_err(|error| format!("--updates-from {}: {error}", folder.display()));
        self.updates_from.as_deref().map(open).transpose()
    }

    pub fn logprobs_mode(&self) -> Option<LogprobMode> {
        self.logprobs_mode.map(|mode| match mode {
            Mode::Raw => LogprobMode::Raw,
            Mode::Processed => LogprobMode::Processed,
        })
    }

    /// Returns `None` if the server can have no adapters.
    pub fn adapter_limits(&self) -> Option<AdapterLimits> {
        let limits =
            AdapterLimits { count: self.max_loras, rank: self.max_lora_rank, bytes: self.lora_memory_mib << 20 };
        (self.updates_from.is_some() || !self.lora_modules.is_empty()).then_some(limits)
    }

    pub fn add_to(&self, options: LoadOptions) -> LoadOptions {
        LoadOptions {
            adapters: self.lora_modules.clone(),
            adapter_limits: self.adapter_limits().unwrap_or_default(),
            takes_updates: self.updates_from.is_some(),
            keeps_routes: self.enable_return_routed_experts.is_some(),
            ..options
        }
    }
}
