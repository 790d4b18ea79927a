//! The flags that say how a checkpoint's files are read.

use std::path::PathBuf;

use chrono::NaiveDate;
use clap::Args;
use clap::builder::BoolishValueParser;

use crate::chat::TemplateOptions;
use crate::checkpoint::UnusedWeights;
use crate::engine::LoadOptions;

#[derive(Args)]
pub struct CheckpointArguments {
    /// A Jinja chat template to use in place of the model's
    #[arg(long, env = "VERIROW_CHAT_TEMPLATE", value_name = "FILE")]
    chat_template: Option<PathBuf>,

    /// The date that a chat template sees as today's [default: the date in UTC]
    #[arg(long, env = "VERIROW_TEMPLATE_DATE", value_name = "YYYY-MM-DD")]
    template_date: Option<NaiveDate>,

    /// Only warn of tensors, weight files and adapters that the model would leave unused
    #[arg(long, env = "VERIROW_ALLOW_UNUSED_WEIGHTS", value_parser = BoolishValueParser::new())]
    allow_unused_weights: bool,

    /// Leave a multimodal model's vision tower unloaded, and refuse images
    #[arg(long, env = "VERIROW_LANGUAGE_MODEL_ONLY", value_parser = BoolishValueParser::new())]
    language_model_only: bool,
}

impl CheckpointArguments {
    pub fn load_options(&self) -> LoadOptions {
        LoadOptions {
            template: TemplateOptions { file: self.chat_template.clone(), date: self.template_date },
            unused_weights: if self.allow_unused_weights { UnusedWeights::Warn } else { UnusedWeights::Refuse },
            language_model_only: self.language_model_only,
            ..LoadOptions::default()
        }
    }
}
