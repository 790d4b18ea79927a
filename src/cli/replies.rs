//! The flags that say how requests are read and run. An audit takes the same ones as the server.

use std::collections::HashSet;

use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};

use super::count;
use crate::api::Limits;
use crate::engine::{CapacityRequest, LoadOptions};
use crate::rollout::routes::RouteForm;
use crate::sampling::LogprobMode;

#[derive(Args)]
pub struct ReplyArguments {
    /// The most tokens in a prompt and its reply [default: the model's, as far as the KV cache holds it]
    #[arg(long, env = "VERIROW_MAX_MODEL_LEN", value_name = "N", value_parser = count(2, 1 << 32))]
    max_model_len: Option<usize>,

    /// The KV cache's size; memory is touched only when used [default: from the memory limit]
    #[arg(long, env = "VERIROW_KV_CACHE_TOKENS", value_name = "N", value_parser = count(16, 1 << 32))]
    kv_cache_tokens: Option<usize>,

    /// A step's token budget, drafts included; 2048 on a GPU
    #[arg(long, env = "VERIROW_MAX_BATCH_TOKENS", value_name = "N", default_value_t = 256, default_value_if("device", "cuda", "2048"), value_parser = count(1, 65_536))]
    pub max_batch_tokens: usize,

    /// LoRA adapters that requests can name as their model, each a folder or a Hub id
    #[arg(long, env = "VERIROW_LORA_MODULES", value_name = "NAME=PATH", num_args = 1.., value_delimiter = ',', value_parser = named_adapter)]
    pub lora_modules: Vec<(String, String)>,

    /// Let control tokens typed into a message become those tokens, as transformers does
    #[arg(long, env = "VERIROW_ALLOW_CONTROL_TOKENS", value_parser = BoolishValueParser::new())]
    allow_control_tokens: bool,

    /// The most top logprobs that a request may ask for at each position
    #[arg(long, env = "VERIROW_MAX_LOGPROBS", value_name = "N", default_value_t = 1024, value_parser = count(1, 1 << 24))]
    max_logprobs: usize,

    /// Refuse a request whose reply could have more logprobs than this [default: as many as memory holds]
    #[arg(long, env = "VERIROW_MAX_LOGPROB_CELLS", value_name = "N", value_parser = count(1, 1 << 40))]
    max_logprob_cells: Option<usize>,

    /// The logprobs mode for requests that don't set one [default: raw, and processed on /inference/v1/generate]
    #[arg(long, env = "VERIROW_LOGPROBS_MODE", value_name = "MODE")]
    logprobs_mode: Option<Mode>,

    /// Return the sampling support of every sampled request to /inference/v1/generate
    #[arg(long, env = "VERIROW_RETURN_SAMPLING_MASK", value_parser = BoolishValueParser::new())]
    return_sampling_mask: bool,

    /// Write every token as token_id:N, unless a request says otherwise
    #[arg(long, env = "VERIROW_RETURN_TOKENS_AS_TOKEN_IDS", value_parser = BoolishValueParser::new())]
    return_tokens_as_token_ids: bool,

    /// Put the usage on every chunk of a stream and after the last, whatever its stream_options say
    #[arg(long, env = "VERIROW_ENABLE_FORCE_INCLUDE_USAGE", value_parser = BoolishValueParser::new())]
    enable_force_include_usage: bool,

    /// Return the routed experts of each position with every reply
    #[arg(long, env = "VERIROW_ENABLE_RETURN_ROUTED_EXPERTS", value_name = "FORM", num_args = 0..=1, default_missing_value = "vllm")]
    enable_return_routed_experts: Option<RouteForm>,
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

impl ReplyArguments {
    pub fn check(&self, model_name: &str) -> Result<(), String> {
        let mut names = HashSet::from([model_name]);
        match self.lora_modules.iter().find(|(name, _)| !names.insert(name)) {
            Some((name, _)) => {
                Err(format!("--lora-modules: the name `{name}` is taken, by another adapter or by the model"))
            }
            None => Ok(()),
        }
    }

    pub fn add_to(&self, options: LoadOptions) -> LoadOptions {
        LoadOptions {
            capacity: CapacityRequest { max_model_len: self.max_model_len, kv_cache_tokens: self.kv_cache_tokens },
            adapters: self.lora_modules.clone(),
            caches_routed_experts: self.enable_return_routed_experts.is_some(),
            ..options
        }
    }

    pub fn limits(&self) -> Limits {
        Limits {
            max_logprobs: self.max_logprobs,
            max_logprob_cells: self.max_logprob_cells.unwrap_or(usize::MAX),
            return_sampling_mask: self.return_sampling_mask,
            logprobs_mode: self.logprobs_mode.map(|mode| match mode {
                Mode::Raw => LogprobMode::Raw,
                Mode::Processed => LogprobMode::Processed,
            }),
            return_tokens_as_token_ids: self.return_tokens_as_token_ids,
            force_include_usage: self.enable_force_include_usage,
            routed_experts_form: self.enable_return_routed_experts,
            allow_control_tokens: self.allow_control_tokens,
        }
    }
}
