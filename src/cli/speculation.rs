//! The flags for speculative decoding.

use clap::{Args, ValueEnum};

use crate::cli::compute::Device;
use crate::cli::count;
use crate::engine::{DraftSizing, DraftSource, DraftSpec};
use crate::tensor::Quantization;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Speculation {
    /// Use every available drafter, as far as it speeds up decoding
    Auto,
    /// Use only drafters without a model: n-gram lookup, a request's prediction and its grammar
    Lookup,
    Off,
}

#[derive(Clone, Copy, ValueEnum)]
enum DraftQuantization {
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_0")]
    Q4_0,
    None,
}

#[derive(Args)]
pub struct SpeculationArguments {
    /// Where drafts come from; the output is the same with any
    #[arg(long, env = "VERIROW_SPECULATION", default_value = "auto")]
    speculation: Speculation,

    /// A DFlash, DSpark or EAGLE-3 drafter, a smaller model with the same tokenizer, or `self` for a 4-bit copy of the
    /// model [default: the model's MTP head, if it has one]
    #[arg(long, env = "VERIROW_DRAFT_MODEL", value_name = "ID|PATH|self")]
    draft_model: Option<String>,

    /// Quantize the draft model's weights as they load [default: q8_0, or none on a GPU; q4_0 for `self`]
    #[arg(long, env = "VERIROW_DRAFT_QUANTIZATION", value_name = "TYPE", requires = "draft_model")]
    draft_quantization: Option<DraftQuantization>,

    /// Fix the draft length [default: adaptive]
    #[arg(long, env = "VERIROW_DRAFT_TOKENS", value_name = "N", value_parser = count(1, 64))]
    draft_tokens: Option<usize>,
}

impl SpeculationArguments {
    pub fn sizing(&self) -> Option<DraftSizing> {
        let sizing = self.draft_tokens.map_or(DraftSizing::Adaptive, DraftSizing::Fixed);
        (self.speculation != Speculation::Off).then_some(sizing)
    }

    pub fn draft_spec(&self, device: Device) -> Option<DraftSpec> {
        if self.speculation == Speculation::Off && self.draft_tokens.is_some() {
            tracing::warn!("--draft-tokens does nothing with --speculation off");
        }
        if self.speculation != Speculation::Auto {
            if self.draft_model.is_some() {
                tracing::warn!("--draft-model is used only with --speculation auto, and stays unloaded");
            }
            return None;
        }
        let source = match self.draft_model.as_deref() {
            None => DraftSource::OwnHead,
            Some("self") => DraftSource::Copy,
            Some(name) => DraftSource::Named(name.to_owned()),
        };
        let default = match (&source, device) {
            (DraftSource::Copy, _) => DraftQuantization::Q4_0,
            (_, Device::Cpu) => DraftQuantization::Q8_0,
            (_, Device::Cuda) => DraftQuantization::None,
        };
        let quantization = match self.draft_quantization.unwrap_or(default) {
            DraftQuantization::Q8_0 => Some(Quantization::Q8_0),
            DraftQuantization::Q4_0 => Some(Quantization::Q4_0),
            DraftQuantization::None => None,
        };
        Some(DraftSpec { source, quantization })
    }
}
