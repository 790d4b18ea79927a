//! Writes pooled values as JSON numbers or as base64.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::readout::Readout;
use crate::api::reading::{keywords, request_type};
use crate::engine::PromptReport;
use crate::streamed::{Base64Words, StreamedList};

request_type! {
    pub struct EncodingFields {
        /// With `base64`, the values are little-endian f32, and one token's values follow another's.
        encoding_format: Option<EncodingFormat>,
    }
    checks { embed_dtype: Option<EmbedDtype>, endianness: Option<Endianness> }
}

keywords! {
    pub enum EncodingFormat { Float = "float", Base64 = "base64" } else unsupported
}

keywords! {
    pub enum EmbedDtype { Float32 = "float32" } else unsupported
}

keywords! {
    pub enum Endianness { Native = "native", Little = "little" } else unsupported
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum PooledValues {
    Vector(Vec<f64>),
    PerToken(StreamedList<'static, Vec<f64>>),
    Base64(#[schemars(with = "String")] Base64Words),
}

impl EncodingFields {
    pub fn format(&self) -> EncodingFormat {
        self.encoding_format.unwrap_or(EncodingFormat::Float)
    }
}

impl EncodingFormat {
    /// Encodes one prompt's rows. A row is read out only as it is written, so a long prompt takes no further memory.
    pub fn encode(self, report: &Arc<PromptReport>, readout: Readout, is_per_token: bool) -> PooledValues {
        let report = Arc::clone(report);
        let count = report.scores.len();
        let row = move |index: usize| readout.apply(&report.scores[index].values);
        match self {
            Self::Base64 => PooledValues::Base64(Base64Words::new((0..count).flat_map(row).map(f32::to_bits))),
            Self::Float if is_per_token => PooledValues::PerToken(StreamedList::new((0..count).map(row).map(widened))),
            Self::Float => PooledValues::Vector(widened(row(0))),
        }
    }
}

/// The shortest text of an f32 parses to another number in a client that uses f64, so values are widened first.
pub fn widened(values: Vec<f32>) -> Vec<f64> {
    values.into_iter().map(f64::from).collect()
}
