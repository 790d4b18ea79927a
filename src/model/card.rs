//! Loads a checkpoint into a decoder, and everything else that serving it takes.

use chrono::NaiveDate;
use xxhash_rust::xxh3::xxh3_64;

use super::capacity::{Capacity, CapacityRequest};
use super::config::ModelConfig;
use super::decoder::Decoder;
use super::generation::GenerationDefaults;
use super::precision::Precision;
use crate::backend::Backend;
use crate::checkpoint::{Checkpoint, LoadError, Weights};
use crate::sampling::RowLayout;
use crate::text::{ChatTemplate, Tokenizer};

/// Raised by any change that alters a token or a bit of a logprob.
const NUMERICS_VERSION: u32 = 1;

#[derive(Clone, Copy, Default)]
pub struct LoadOptions {
    pub capacity: CapacityRequest,
    pub precision: Precision,
    pub template_date: Option<NaiveDate>,
}

/// What is known of a loaded model outside the thread that runs it.
pub struct ModelCard {
    /// The Hub id or path.
    pub source: String,
    pub tokenizer: Tokenizer,
    pub template: Option<ChatTemplate>,
    pub defaults: GenerationDefaults,
    pub capacity: Capacity,
    pub precision: Precision,
    /// The position at which a row costs twice as much as the first.
    pub doubling_position: usize,
    /// Names everything that the bits of a reply depend on.
    pub fingerprint: String,
}

pub fn load<B: Backend>(name: &str, backend: B, options: LoadOptions) -> Result<(ModelCard, Decoder<B>), LoadError> {
    let checkpoint = Checkpoint::open(name)?;
    let config = ModelConfig::load(&checkpoint)?;
    let tokenizer = Tokenizer::load(&checkpoint)?;
    let layout = RowLayout::new(name, tokenizer.bytes().vocabulary(), config.stride).map_err(LoadError::new)?;
    let template = ChatTemplate::load(&checkpoint, &tokenizer, options.template_date)?;
    let defaults = GenerationDefaults::load(&checkpoint, tokenizer.end_id(), layout.vocabulary())?;

    let weights = Weights::open(&checkpoint)?;
    let precision = options.precision;
    if precision.quantization.is_some() && weights.is_quantized() {
        return Err(LoadError::new(format!("{name} is already quantized; leave out --quantization")));
    }
    let spare_bytes = backend.memory_limit().saturating_sub(weights.loaded_bytes(precision.quantization));
    let affordable_tokens = spare_bytes / B::cache_bytes_per_token(config.cache_shape(precision.kv_dtype, 1));
    let capacity = options.capacity.resolve(config.max_positions, affordable_tokens).map_err(LoadError::new)?;
    let decoder = Decoder::load(backend, &weights, &config, layout, precision, capacity.pages)?;
    weights.check_all_read()?;

    let parts = [
        format!("{:x} {:x}", weights.digest(), tokenizer.digest()),
        config.identity(),
        defaults.identity(),
        template.as_ref().map_or("", ChatTemplate::identity).to_owned(),
    ];
    let digest = xxh3_64(parts.join("\n").as_bytes());
    let fingerprint = format!("verirow-n{NUMERICS_VERSION}-{}-{}-{digest:016x}", B::DEVICE, precision.label());
    Ok((
        ModelCard {
            source: name.to_owned(),
            tokenizer,
            template,
            defaults,
            capacity,
            precision,
            doubling_position: config.doubling_position(),
            fingerprint,
        },
        decoder,
    ))
}
