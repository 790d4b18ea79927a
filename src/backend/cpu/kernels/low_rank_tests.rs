//! A matmul with LoRA updates must have the bits of scalar chains, wherever the updates' outputs begin and end.

use std::ops::Range;

use super::tests::{bits, chain, random};
use super::weight_only_tests::{OUTPUTS, matrix};
use super::*;
use crate::tensor::{
    Arithmetic, Code, Dtype, Encoding, Gating, LowRank, LowRankPart, Pointwise, ScaleType, StoredTensor, WeightOnly,
};

const INPUTS: usize = 64;

/// One module of an adapter, with row-major matrices.
struct Module {
    rank: usize,
    outputs: Range<usize>,
    down: Vec<f32>,
    up: Vec<f32>,
}

fn module(rank: usize, outputs: Range<usize>) -> Module {
    let seed = (rank + outputs.start) as u64;
    Module { rank, down: random(seed, rank * INPUTS, 1.0), up: random(seed + 1, outputs.len() * rank, 0.1), outputs }
}

fn packed(modules: &[Module]) -> PackedUpdate {
    let mut update = LowRank { inputs: INPUTS, down: Vec::new(), parts: Vec::new() };
    for Module { rank, outputs, down, up } in modules {
        let ranks = update.padded_rank()..update.padded_rank() + rank;
        update.down.extend(LowRank::in_blocks(down, INPUTS));
        update.parts.push(LowRankPart { ranks, outputs: outputs.clone(), up: LowRank::in_blocks(up, *rank) });
    }
    PackedUpdate::pack_all(vec![Some(update)]).unwrap().remove(0).unwrap()
}

fn add_update(modules: &[Module], input: &[f32], sums: &mut [f32]) {
    for Module { rank, outputs, down, up } in modules {
        let narrow = Vec::from_iter(down.chunks(INPUTS).map(|weights| chain(input, weights.to_vec())));
        for (sum, weights) in sums[outputs.clone()].iter_mut().zip(up.chunks(*rank)) {
            *sum += chain(&narrow, weights.to_vec());
        }
    }
}

#[test]
fn updates_are_added_last_or_before_the_activation_and_only_to_their_rows() {
    let adapters = [
        vec![module(3, 0..5), module(20, 5..OUTPUTS + 11), module(16, 2 * OUTPUTS - 3..2 * OUTPUTS)],
        vec![module(8, OUTPUTS..2 * OUTPUTS)],
        vec![],
    ];
    let updates = [packed(&adapters[0]), packed(&adapters[1])];
    let codes = matrix(WeightOnly { code: Code::Uint4, scale: ScaleType::Float(Dtype::F16), group: 32 }, INPUTS, false);
    let values = codes.view().values();
    let floats = StoredTensor::new(Encoding::Float(Dtype::F32), OUTPUTS, INPUTS, bytemuck::cast_slice(&values));
    // Mixed types make two sections. One row of codes takes two panels at a time, and 150 rows take several tasks.
    let cases = [([floats; 2], 7), ([floats, codes.view()], 14), ([codes.view(); 2], 1), ([floats; 2], 150)];
    for (isa, (halves, rows)) in Isa::available().flat_map(|isa| cases.map(|case| (isa, case))) {
        let pool = &mut Pool::new(2).unwrap();
        let arena = &mut Arena::default();
        let arithmetic = Arithmetic::Exact;
        let stacked = Packer { isa, pool, arena, quantization: None, arithmetic }.stacked(&halves).unwrap();
        let gated = Packer { isa, pool, arena, quantization: None, arithmetic }.gated(halves, Gating::default());
        let input = random(9, rows * INPUTS, 1.0);
        let residual = random(10, rows * 2 * OUTPUTS, 1.0);

        let mut accumulated = residual.clone();
        let mut activated = Vec::new();
        let mut updated_first = Vec::new();
        for (row, (input, out)) in input.chunks(INPUTS).zip(accumulated.chunks_mut(2 * OUTPUTS)).enumerate() {
            let mut sums =
                Vec::from_iter(values.repeat(2).chunks(INPUTS).map(|weights| chain(input, weights.to_vec())));
            out.iter_mut().zip(&sums).for_each(|(out, sum)| *out += sum);
            add_update(&adapters[row % 3], input, out);
            add_update(&adapters[row % 3], input, &mut sums);
            updated_first.extend(sums.iter().zip(&residual[row * 2 * OUTPUTS..]).map(|(sum, before)| before + sum));
            let (gates, ups) = sums.split_at_mut(OUTPUTS);
            map(isa, Pointwise::Silu, gates);
            activated.extend(gates.iter().zip(ups).map(|(gate, up)| gate * *up));
        }
        assert_ne!(bits(&updated_first), bits(&accumulated), "the comparison can tell orders apart");

        let rows_of = [0, 1].map(|adapter| Vec::from_iter((adapter..rows).step_by(3)));
        let groups = [0, 1].map(|adapter| UpdatedRows { rows: &rows_of[adapter], update: &updates[adapter] });
        let mut narrow = Vec::new();
        let projected = project_down(isa, pool, &mut narrow, &groups, &input);
        let scratch = &mut MatmulScratch::default();
        let mut output = residual;
        matmul_updated(pool, scratch, &input, &stacked, projected.as_ref(), Epilogue::Accumulate, &mut output);
        assert_eq!(bits(&output), bits(&accumulated), "{isa:?} {rows} rows");
        output.truncate(rows * OUTPUTS);
        matmul_updated(pool, scratch, &input, &gated.unwrap(), projected.as_ref(), Epilogue::Store, &mut output);
        assert_eq!(bits(&output), bits(&activated), "{isa:?} {rows} gated rows");
    }
}
