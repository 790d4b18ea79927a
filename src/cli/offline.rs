//! The flags of an engine that runs without a server.

use std::sync::Arc;

use clap::Args;
use clap::builder::BoolishValueParser;

use super::Error;
use super::checkpoint::CheckpointArguments;
use super::compute::{ComputeArguments, Device, PrecisionArguments};
use super::memory;
use super::replies::ReplyArguments;
use super::speculation::SpeculationArguments;
use crate::api::{ResponseStore, Service};
use crate::checkpoint::Checkpoint;
use crate::engine::{EngineBuilder, EngineOptions, LoadOptions, ModelInfo};
use crate::offline::Runner;

#[derive(Args)]
pub struct OfflineArguments {
    /// A Hugging Face Hub id, a folder, or a GGUF file; a LoRA adapter is loaded with its base model
    #[arg(long, env = "VERIROW_MODEL", value_name = "ID|PATH")]
    model: String,

    /// The branch, tag or commit of a model on the Hub; the same as ID@REV [default: main]
    #[arg(long, env = "VERIROW_REVISION", value_name = "REV")]
    revision: Option<String>,

    /// The name that requests give as their model [default: --model]
    #[arg(long, env = "VERIROW_SERVED_MODEL_NAME", value_name = "NAME")]
    served_model_name: Option<String>,

    /// Don't reuse the KV pages of earlier prompts
    #[arg(long, env = "VERIROW_NO_PREFIX_CACHE", value_parser = BoolishValueParser::new())]
    no_prefix_cache: bool,

    #[command(flatten)]
    compute: ComputeArguments,

    #[command(flatten)]
    precision: PrecisionArguments,

    #[command(flatten)]
    replies: ReplyArguments,

    #[command(flatten)]
    speculation: SpeculationArguments,

    #[command(flatten)]
    checkpoint: CheckpointArguments,
}

impl OfflineArguments {
    /// Loads the model. With `takes_updates`, the engine can load weights and adapters later.
    pub fn load<Tag>(&self, takes_updates: bool) -> Result<Runner<Tag>, Error> {
        self.load_with_store(takes_updates, ResponseStore::default())
    }

    /// Works like [`Self::load`], and gives the Responses API the store `responses`.
    pub fn load_with_store<Tag>(&self, takes_updates: bool, responses: ResponseStore) -> Result<Runner<Tag>, Error> {
        let device = self.compute.device;
        let model_name = self.served_model_name.as_ref().unwrap_or(&self.model);
        self.replies.check(model_name)?;
        let precision = self.precision.precision(device);
        let load_options = LoadOptions {
            precision,
            draft: self.speculation.draft_spec(device),
            takes_updates,
            ..self.replies.add_to(self.checkpoint.load_options())
        };
        let engine_options = EngineOptions {
            prefix_cache: !self.no_prefix_cache,
            draft_sizing: self.speculation.sizing(),
            looks_up: true,
            async_scheduling: device == Device::Cuda,
            ..EngineOptions::with_token_budget(self.replies.max_batch_tokens)
        };
        let source = Checkpoint::name_at_revision(&self.model, self.revision.as_deref())?;
        let backend = self.compute.backend(precision)?;
        let engine = EngineBuilder::load(&source, backend, load_options)?.build(&engine_options);
        let service = Service::new(Arc::clone(engine.info()), model_name.clone(), self.replies.limits());
        Ok(Runner::new(engine, Arc::new(Service { responses, ..service })))
    }

    /// Returns the memory that the loaded model leaves for requests. Call it before the first step.
    pub fn bytes_for_requests(&self, info: &ModelInfo) -> usize {
        memory::bytes_for_requests(info, self.compute.device, self.replies.max_batch_tokens)
    }
}
