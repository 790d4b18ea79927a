//! Which of the target's states a drafter was trained on. Its trainer decides what the config's layer numbers mean.

use serde::Deserialize;
use serde_json::Value;

use crate::model::config::{ConfigError, Result};
use crate::model::network::Tap;

const DFLASH_KEY: &str = "target_layer_ids";
const SPECULATORS_KEY: &str = "aux_hidden_state_layer_ids";
const EAGLE_KEY: &str = "eagle_aux_hidden_state_layer_ids";

/// Returns the taps that a `config.json` names, if it names any. The target has so many `layers`.
pub fn named(json: &Value, layers: usize) -> Result<Option<Vec<Tap>>> {
    for within in [&json["dflash_config"], json] {
        if let Some(outputs) = read_ids(within, DFLASH_KEY, 1)? {
            return as_hidden_states(outputs, layers).map(Some);
        }
    }
    // SpecForge and Model Optimizer number outputs. A list that goes past the last output must number inputs.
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

/// EAGLE-3 takes the inputs of three layers. Before its 0.5, `speculators` took the outputs of the same three.
pub fn eagle_default(json: &Value, layers: usize) -> Result<Vec<Tap>> {
    // Its converter writes another class, but only its own trainers normed the residual.
    let is_its_own = json["architectures"][0] == "Eagle3DraftModel" || json["norm_before_residual"] == true;
    let shift = usize::from(is_early_speculators(json) && is_its_own);
    as_captured([2, layers / 2, layers.saturating_sub(3)].map(|layer| layer + shift).into(), layers)
}

/// DFlash takes one output for each of its own `count` layers.
pub fn block_default(count: usize, layers: usize) -> Result<Vec<Tap>> {
    let spaced = |index| (1.0 + index as f64 * (layers as f64 - 4.0) / (count as f64 - 1.0)).round_ties_even() as usize;
    as_hidden_states((0..count).map(|index| 1 + if count == 1 { layers / 2 } else { spaced(index) }).collect(), layers)
}

/// Returns true if `speculators` wrote the config before its 0.5.
pub fn is_early_speculators(json: &Value) -> bool {
    let version = json["speculators_version"].as_str().unwrap_or_default();
    ["0.1.", "0.2.", "0.3.", "0.4."].into_iter().any(|release| version.starts_with(release))
}

/// Returns each id plus `shift`, which makes it the number of the layer that the state enters.
fn read_ids(json: &Value, key: &'static str, shift: i32) -> Result<Option<Vec<usize>>> {
    if json[key].is_null() {
        return Ok(None);
    }
    let ids = Vec::<i16>::deserialize(&json[key]).ok().filter(|ids| !ids.is_empty());
    let inputs = ids.and_then(|ids| ids.into_iter().map(|id| usize::try_from(i32::from(id) + shift).ok()).collect());
    inputs.map(Some).ok_or_else(|| ConfigError::invalid(key, "a list of layers", json[key].clone()))
}

/// Some trainers index transformers' `hidden_states`, of which the last is normed.
fn as_hidden_states(inputs: Vec<usize>, layers: usize) -> Result<Vec<Tap>> {
    check_range(&inputs, layers)?;
    Ok(inputs.into_iter().map(|input| if input == layers { Tap::Normed } else { Tap::Residual(input) }).collect())
}

/// The others copy the residual stream as the layers run, so the list's own order doesn't count.
fn as_captured(mut inputs: Vec<usize>, layers: usize) -> Result<Vec<Tap>> {
    check_range(&inputs, layers)?;
    inputs.sort_unstable();
    Ok(inputs.into_iter().map(Tap::Residual).collect())
}

fn check_range(inputs: &[usize], layers: usize) -> Result<()> {
    let Some(input) = inputs.iter().find(|&&input| input > layers) else { return Ok(()) };
    Err(ConfigError::OtherTarget(format!("it reads the input of layer {input}, and the model has {layers}")))
}
