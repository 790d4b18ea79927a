//! Tests the auxiliary hidden states against the hidden states that transformers computed.

use serde::Deserialize;
use serde_json::Value;

use super::*;
use crate::backend::{CpuBackend, Isa};
use crate::checkpoint::{Checkpoint, UnusedWeights};
use crate::model::Architecture;
use crate::tensor::{KvDtype, PageFormat, PageTable};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/families");

/// Returns the last token's row as it enters each layer.
fn aux_hidden_rows(family: &str, tokens: &[u32]) -> Vec<Vec<f32>> {
    let checkpoint = Checkpoint::open(&format!("{FIXTURES}/{family}")).unwrap();
    let mut architecture = Architecture::read(&checkpoint).unwrap();
    let backend = &mut CpuBackend::new(Isa::best(), 1).unwrap();
    architecture.spec.serve(tokens.len());
    let spec = &architecture.spec;
    let weights = architecture.open_weights(&checkpoint, UnusedWeights::Refuse).unwrap();
    let layout = RowLayout::new(family, spec.stride, spec.stride).unwrap();
    let network = Network::load(backend, &weights, spec, layout, None).unwrap();
    let format = PageFormat::new(&spec.cache_needs(), KvDtype::F32, usize::MAX);
    let cache = &mut ModelCache::new(backend, &format, format.groups.pages_for(tokens.len())).unwrap();
    let mut batch = Batch::default();
    let mut rows = Vec::new();
    let uses_long_rope = spec.short_rope_tokens().is_some();
    let page_table = PageTable { uses_long_rope, ..PageTable::consecutive(&format.groups, 0, tokens.len()) };
    batch.push_paged(tokens.iter().copied(), 0, &page_table, 0);
    network.forward(backend, &batch, &[], cache, &mut Activations::default(), |_, place, residual| {
        if let Tap::Residual(layer) = place {
            assert_eq!(layer, rows.len());
            rows.push(residual.values()[(tokens.len() - 1) * spec.hidden..].to_vec());
        }
    });
    rows
}

#[test]
fn the_tap_shows_what_enters_each_layer() {
    let expected: Value = serde_json::from_slice(&std::fs::read(format!("{FIXTURES}/expected.json")).unwrap()).unwrap();
    let distance = |a: &Vec<f32>, b: &Vec<f32>| a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    for (family, case) in expected["cases"].as_object().unwrap() {
        let aux_hidden = aux_hidden_rows(family, &Vec::deserialize(&case["token_ids"]).unwrap());
        let wanted = Vec::<Vec<f32>>::deserialize(&case["last_layer_inputs"]).unwrap();
        // The extra entry is the output of the last layer.
        assert_eq!(aux_hidden.len(), wanted.len() + 1);
        assert!(aux_hidden.iter().zip(&wanted).all(|(row, wanted)| distance(row, wanted) < 1e-3), "{family}");
        // The tolerance is tight enough to notice states that are off by one layer.
        assert!(aux_hidden[1..].iter().zip(&wanted).all(|(row, wanted)| distance(row, wanted) > 0.5), "{family}");
    }
}

#[test]
fn the_estimate_of_4_bit_weights_counts_8_bits_for_the_embedding_and_the_head() {
    let checkpoint = Checkpoint::open(&format!("{FIXTURES}/mistral")).unwrap();
    let architecture = Architecture::read(&checkpoint).unwrap();
    let weights = architecture.open_weights(&checkpoint, UnusedWeights::Refuse).unwrap();
    let file = std::fs::read(format!("{FIXTURES}/mistral/model.safetensors")).unwrap();
    // In GGUF's formats, 32 values take 18 bytes in Q4_0 and 34 in Q8_0.
    let mut wanted = 0;
    let mut all_at_4_bits = 0;
    for (name, tensor) in safetensors::SafeTensors::deserialize(&file).unwrap().tensors() {
        let values: usize = tensor.shape().iter().product();
        let bytes = |block: usize| if tensor.shape().len() == 1 { 4 * values } else { values / 32 * block };
        wanted += bytes(if name.contains("layers") { 18 } else { 34 });
        all_at_4_bits += bytes(18);
    }
    assert_eq!(architecture.spec.loaded_bytes(&weights, Some(Quantization::Q4_0), Default::default()).unwrap(), wanted);
    assert!(wanted as f64 > 1.1 * all_at_4_bits as f64);
}
