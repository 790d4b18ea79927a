//! Runs every vector operation for a few milliseconds, and compares the results with the portable kernels. This guards
//! against an instruction set that no test machine had, and against an emulator's mistakes.

use std::io;

use half::f16;

use super::attention::{AttentionParams, AttentionScratch, attend};
use super::matmul::{Epilogue, MatmulScratch, Packer, matmul};
use super::memory::Arena;
use super::norm::rms_norm;
use super::page_store::PageStore;
use super::pool::Pool;
use super::row_stats::{count_at_least, exp_sum, peaks, top_k, weighted_exponents};
use super::simd::{InstructionSet, Isa};
use crate::tensor::{
    Arithmetic, AttentionMask, Batch, CacheNeeds, Dtype, Encoding, Gating, HeadShape, KvDtype, PageFormat, Quant,
    StoredTensor,
};

pub fn agrees_with_portable(isa: Isa) -> io::Result<bool> {
    let portable = Isa::detect(InstructionSet::Portable).expect("the portable kernels run everywhere");
    Ok(agrees(&sample(isa)?, &sample(portable)?))
}

/// Returns whether both results have the same bits. A NaN could hide a difference, and so counts as one.
fn agrees(ours: &[f32], portable: &[f32]) -> bool {
    ours.len() == portable.len() && ours.iter().zip(portable).all(|(a, b)| a.to_bits() == b.to_bits() && !a.is_nan())
}

fn noise(count: usize) -> impl Iterator<Item = u8> {
    (0..count as u32).map(|index| (index.wrapping_mul(index + 7).wrapping_mul(0x9e37_79b9) >> 24) as u8)
}

fn floats(count: usize) -> Vec<f32> {
    noise(count).map(|byte| (f32::from(byte) - 127.5) / 97.0).collect()
}

fn sample(isa: Isa) -> io::Result<Vec<f32>> {
    const INPUTS: usize = 256;
    const OUTPUTS: usize = 17;
    let pool = &mut Pool::new(1)?;
    let arena = &mut Arena::default();
    let mut results = Vec::new();
    let encodings = [Dtype::Bf16, Dtype::F16, Dtype::F32].map(Encoding::Float).into_iter();
    let exact = encodings.chain(Quant::ALL.map(Encoding::Blocks)).map(|encoding| (encoding, Arithmetic::Exact));
    let fast =
        [Encoding::Float(Dtype::Bf16), Encoding::Blocks(Quant::Q8_0)].map(|encoding| (encoding, Arithmetic::Fast));
    let usual = exact.chain(fast).map(|(encoding, arithmetic)| (encoding, arithmetic, false));
    for (encoding, arithmetic, is_weight_only) in
        usual.chain([(Encoding::Blocks(Quant::Mxfp4), Arithmetic::Exact, true)])
    {
        let mut bytes: Vec<u8> = noise(OUTPUTS * encoding.bytes_for(INPUTS)).collect();
        // Clearing the top exponent bit keeps every float below two, whatever its type.
        let top_exponent_bit = (f16::from_f32(2.0).to_bits() >> 8) as u8;
        bytes.iter_mut().skip(1).step_by(2).for_each(|byte| *byte &= !top_exponent_bit);
        if encoding == Encoding::Blocks(Quant::Mxfp4) {
            // An MXFP4 block's scale is a one-byte exponent, which must be kept in a moderate range.
            bytes.iter_mut().step_by(encoding.unit().1).for_each(|exponent| *exponent = 120 + *exponent % 8);
        }
        let mut stored = StoredTensor::new(encoding, OUTPUTS, INPUTS, &bytes);
        stored.is_weight_only = is_weight_only;
        let matrix =
            Packer { isa, pool, arena, quantization: None, arithmetic }.gated([stored; 2], Gating::default())?;
        for rows in [1, 3, 8, 10, 12] {
            let mut output = vec![0.0; rows * OUTPUTS];
            matmul(pool, &mut MatmulScratch::default(), &floats(rows * INPUTS), &matrix, Epilogue::Store, &mut output);
            results.extend(output);
        }
    }

    const ROWS: usize = 19;
    let heads = HeadShape { query_heads: 2, kv_heads: 1, head_dim: 24 };
    let mut batch = Batch::default();
    batch.push([0; ROWS], 0, &[1, 0], 0);
    for dtype in [KvDtype::F32, KvDtype::F16, KvDtype::I16] {
        let needs = CacheNeeds { attention: vec![(heads, None)], ..CacheNeeds::default() };
        let mut store = PageStore::new(&PageFormat::new(&needs, dtype, 0), 2)?;
        let qkv = floats(ROWS * heads.qkv_width());
        let mut output = vec![0.0; ROWS * heads.query_width()];
        store.write(isa, pool, 0, &batch, &qkv);
        let attention_params = AttentionParams {
            layer: 0,
            attention_mask: AttentionMask::causal(usize::MAX),
            score_divisor: 5.0,
            sinks: None,
        };
        attend(isa, pool, &mut AttentionScratch::default(), &store, attention_params, &batch, &qkv, &mut output);
        results.extend(output);
    }

    let mut row = floats(101);
    let mut best = Vec::new();
    rms_norm(isa, &mut row, &floats(101), 1e-5);
    let of_row = peaks(isa, &row);
    top_k(isa, &row, &of_row, 5, &mut best);
    results.extend(best.iter().map(|ranked| ranked.id as f32));
    let total = exp_sum(isa, &row, of_row.overall, 0.01, &mut Vec::new());
    results.extend([total as f32, count_at_least(isa, &row, 0.5) as f32]);
    results.push(weighted_exponents(isa, &row, of_row.overall, 0.7, -0.5) as f32);
    row[40] = f32::NAN;
    results.push(f32::from(peaks(isa, &row).overall.is_nan()));
    Ok(results)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_set_here_passes_and_one_bit_would_fail() {
        assert!(Isa::available().all(|isa| agrees_with_portable(isa).unwrap()));
        // If `KERNELS_UNDER_TEST` names an instruction set, the test must fail on a CPU that lacks it.
        assert!(option_env!("KERNELS_UNDER_TEST").is_none_or(|name| Isa::best().set().name() == name));
        let sound = sample(Isa::best()).unwrap();
        assert!(sound.iter().filter(|value| value.is_normal()).count() > sound.len() * 3 / 4);
        let mut faulty = sound.clone();
        faulty[2000] = faulty[2000].next_up();
        assert!(!agrees(&faulty, &sound));
    }
}
