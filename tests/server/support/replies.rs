//! Reads replies and logit dumps.

use std::path::Path;

use serde_json::Value;

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is not a list"))
}

pub fn ids(value: &Value) -> Vec<u32> {
    list(value).iter().map(|id| id.as_u64().unwrap() as u32).collect()
}

pub fn floats(value: &Value) -> Vec<f64> {
    list(value).iter().map(|number| number.as_f64().unwrap()).collect()
}

/// Returns `base` with the fields of `changes` added or replaced.
pub fn merged(base: &Value, changes: Value) -> Value {
    let mut fields = base.as_object().unwrap().clone();
    fields.extend(changes.as_object().unwrap().clone());
    fields.into()
}

/// Returns a chat choice's entries from all its lists, in the order in which they were generated.
pub fn entries(choice: &Value) -> Vec<&Value> {
    let mut entries: Vec<_> = choice["logprobs"].as_object().unwrap().values().flat_map(list).collect();
    entries.sort_by_key(|entry| entry["position"].as_u64());
    entries
}

/// Returns the parts of a reply that must never vary for one seeded request. Floats print so as to round-trip, so equal
/// text means equal bits.
pub fn bits(reply: &Value) -> String {
    let mut choices = reply["choices"].clone();
    // A greedy request needs no seed, and then reports a random one.
    choices.as_array_mut().into_iter().flatten().for_each(|choice| choice["seed"] = Value::Null);
    format!("{choices} {} {}", reply["usage"]["completion_tokens"], reply["system_fingerprint"])
}

/// Returns the numbers of accepted and rejected draft tokens.
pub fn drafts(reply: &Value) -> (u64, u64) {
    let count = |name: &str| reply["usage"]["completion_tokens_details"][name].as_u64().unwrap();
    (count("accepted_prediction_tokens"), count("rejected_prediction_tokens"))
}

pub struct Dump {
    pub description: Value,
    pub rows: Vec<Vec<f64>>,
}

impl Dump {
    pub fn read(folder: &Path, reply: &Value, choice: usize) -> Self {
        let stem = folder.join(format!("{}-{choice}", reply["id"].as_str().unwrap()));
        let description: Value = serde_json::from_slice(&std::fs::read(stem.with_extension("json")).unwrap()).unwrap();
        let stride = description["stride"].as_u64().unwrap() as usize;
        let count = list(&description["token_ids"]).len();
        let file = std::fs::read(stem.with_extension("npy")).unwrap();
        let (header, data) = file.split_at(10 + usize::from(u16::from_le_bytes([file[8], file[9]])));
        assert!(String::from_utf8_lossy(header).contains(&format!("'shape': ({count}, {stride})")));
        let values: Vec<f64> = data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).into()).collect();
        assert_eq!(values.len(), count * stride);
        Self { description, rows: values.chunks(stride).map(<[f64]>::to_vec).collect() }
    }
}
