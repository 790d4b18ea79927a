//! Reads the classifier head that PEFT saves whole beside an adapter's low-rank updates.

use super::PEFT_PREFIX;
use super::config::AdapterConfig;
use crate::checkpoint::{Checkpoint, LoadError, Weights};
use crate::model::families::Architecture;
use crate::model::heads::Head;
use crate::text::Tokenizer;

/// Returns the adapter's own head, if its config says that it has one, and the names of that head's tensors.
pub fn read_head(
    checkpoint: &Checkpoint,
    config: &AdapterConfig,
    weights: &Weights,
    model: &Architecture,
    tokenizer: &Tokenizer,
) -> Result<(Option<Head>, Vec<String>), LoadError> {
    if !config.saves_score {
        return Ok((None, Vec::new()));
    }
    let prefix = if weights.has("score.weight") { "" } else { PEFT_PREFIX };
    let name = format!("{prefix}score.weight");
    let Some(&[labels, _]) = weights.shape(&name) else {
        return Err(checkpoint.error(&name, "the config is that of a classifier, but the adapter has no such matrix"));
    };
    let spec = model.adapter_head(labels, config.is_per_token).map_err(|cause| checkpoint.error(&name, cause))?;
    let head = spec.load(weights, prefix, &model.spec, tokenizer)?;
    Ok((Some(head), spec.tensor_names(prefix)))
}
