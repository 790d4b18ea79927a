//! The tap on the residual stream, against the hidden states that transformers computed.

use serde::Deserialize;
use serde_json::Value;

use super::*;
use crate::backend::{CpuBackend, Isa};
use crate::checkpoint::Checkpoint;
use crate::model::Architecture;
use crate::tensor::{KvDtype, PAGE_TOKENS, PageId};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/families");

/// Returns the last token's row as it enters each layer.
fn tapped_rows(family: &str, tokens: &[u32]) -> Vec<Vec<f32>> {
    let checkpoint = Checkpoint::open(&format!("{FIXTURES}/{family}")).unwrap();
    let (architecture, backend) =
        (Architecture::read(&checkpoint).unwrap(), &mut CpuBackend::new(Isa::best(), 1).unwrap());
    let (spec, weights) = (&architecture.spec, architecture.open_weights(&checkpoint).unwrap());
    let layout = RowLayout::new(family, spec.stride, spec.stride).unwrap();
    let network = Network::load(backend, &weights, spec, layout, None).unwrap();
    let pages = Vec::from_iter(0..tokens.len().div_ceil(PAGE_TOKENS) as PageId);
    let cache = &mut ModelCache::new(backend, spec, KvDtype::F32, pages.len()).unwrap();
    let (mut batch, mut rows) = (Batch::default(), Vec::new());
    batch.push(tokens.iter().copied(), 0, &pages, 0);
    network.forward(backend, &batch, cache, &mut Activations::default(), |_, layer, residual| {
        assert_eq!(layer, rows.len());
        rows.push(residual.values()[(tokens.len() - 1) * spec.hidden..].to_vec());
    });
    rows
}

#[test]
fn the_tap_shows_what_enters_each_layer() {
    let expected: Value = serde_json::from_slice(&std::fs::read(format!("{FIXTURES}/expected.json")).unwrap()).unwrap();
    let distance = |a: &Vec<f32>, b: &Vec<f32>| a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    for (family, case) in expected["cases"].as_object().unwrap() {
        let tapped = tapped_rows(family, &Vec::deserialize(&case["token_ids"]).unwrap());
        let wanted = Vec::<Vec<f32>>::deserialize(&case["last_layer_inputs"]).unwrap();
        assert_eq!(tapped.len(), wanted.len());
        assert!(tapped.iter().zip(&wanted).all(|(tapped, wanted)| distance(tapped, wanted) < 1e-3), "{family}");
        // A tap that was off by one layer would be far from these.
        assert!(tapped[1..].iter().zip(&wanted).all(|(tapped, wanted)| distance(tapped, wanted) > 0.5), "{family}");
    }
}
