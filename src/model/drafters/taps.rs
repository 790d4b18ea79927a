//! Finds the target's auxiliary hidden states (taps) that a drafter was trained on. The meaning of the config's layer
//! numbers depends on the library that trained it.

use serde::Deserialize;
use serde_json::Value;

use crate::model::config::{ConfigError, Result};
use crate::model::network::Tap;

const DFLASH_KEY: &str = "target_layer_ids";
const SPECULATORS_KEY: &str = "aux_hidden_state_layer_ids";
const EAGLE_KEY: &str = "eagle_aux_hidden_state_layer_ids";

/// Returns the taps that a `config.json` names, if it names any. `layers` is the target's number of layers.
pub fn named(json: &Value, layers: usize) -> Result<Option<Vec<Tap>>> {
    for within in [&json["dflash_config"], json] {
        if let Some(outputs) = read_ids(within, DFLASH_KEY, 1)? {
            return as_hidden_states(outputs, layers).map(Some);
        }
    }
    // SpecForge and Model Optimizer name the layers whose outputs are read. A list that contains `layers` itself can
    // only mean inputs.
    let nested = &json["eagle_config"];
    let numbers_inputs = nested[EAGLE_KEY].as_array().is_some_and(|ids| ids.contains(&Value::from(layers)));
    let places = [(nested, EAGLE_KEY, i32::from(!numbers_inputs)), (json, SPECULATORS_KEY, 0), (json, EAGLE_KEY, 0)];
    for (within, key, shift) in places {
        if let Some(inputs) = read_ids(within, key, shift)? {
            return as_captured(inputs, layers).map(Some);
        }
    }
    Ok(None)
}

/// Returns EAGLE-3's default taps, which are the inputs of three layers. `speculators` before version 0.5 uses the
/// outputs of those layers instead.
pub fn eagle_default(json: &Value, layers: usize) -> Result<Vec<Tap>> {
    // The shift applies to drafters that `speculators` trained, and not to those that it only converted. Its converter
    // writes another class name, and only its trainers set `norm_before_residual`.
    let is_its_own = json["architectures"][0] == "Eagle3DraftModel" || json["norm_before_residual"] == true;
    let shift = usize::from(is_early_speculators(json) && is_its_own);
    as_captured([2, layers / 2, layers.saturating_sub(3)].map(|layer| layer + shift).into(), layers)
}

/// Returns DFlash's default taps: one evenly spaced layer output of the target for each of the drafter's `count`
/// layers.
pub fn block_default(count: usize, layers: usize) -> Result<Vec<Tap>> {
    let spaced = |index| (1.0 + index as f64 * (layers as f64 - 4.0) / (count as f64 - 1.0)).round_ties_even() as usize;
    let inputs = (0..count).map(|index| 1 + if count == 1 { layers / 2 } else { spaced(index) });
    as_hidden_states(inputs.collect(), layers)
}

/// Returns true if a version of `speculators` before 0.5 wrote the config.
pub fn is_early_speculators(json: &Value) -> bool {
    let version = json["speculators_version"].as_str().unwrap_or_default();
    ["0.1.", "0.2.", "0.3.", "0.4."].into_iter().any(|release| version.starts_with(release))
}

/// Reads the layer ids under `key`. Adding `shift` turns each into the index of the layer whose input is read.
fn read_ids(json: &Value, key: &'static str, shift: i32) -> Result<Option<Vec<usize>>> {
    if json[key].is_null() {
        return Ok(None);
    }
    let ids = Vec::<i16>::deserialize(&json[key]).ok().filter(|ids| !ids.is_empty());
    let inputs = ids.and_then(|ids| ids.into_iter().map(|id| usize::try_from(i32::from(id) + shift).ok()).collect());
    inputs.map(Some).ok_or_else(|| ConfigError::invalid(key, "a list of layers", json[key].clone()))
}

/// Treats the ids as indices into transformers' `hidden_states`, whose last entry comes after the final norm.
fn as_hidden_states(inputs: Vec<usize>, layers: usize) -> Result<Vec<Tap>> {
    check_range(&inputs, layers)?;
    Ok(inputs.into_iter().map(|input| if input == layers { Tap::Normed } else { Tap::Residual(input) }).collect())
}

/// Treats the ids as layers at which the residual stream is captured during the forward pass. The states are therefore
/// in layer order, whatever the order of the list.
fn as_captured(mut inputs: Vec<usize>, layers: usize) -> Result<Vec<Tap>> {
    check_range(&inputs, layers)?;
    inputs.sort_unstable();
    Ok(inputs.into_iter().map(Tap::Residual).collect())
}

fn check_range(inputs: &[usize], layers: usize) -> Result<()> {
    let Some(input) = inputs.iter().find(|&&input| input > layers) else { return Ok(()) };
    Err(ConfigError::OtherTarget(format!("it reads the input of layer {input}, and the model has {layers}")))
}
