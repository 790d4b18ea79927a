//! Tests the quantized types against candle's bytes and values, and their matmul against f64.

use super::tests::{bits, random, row_of};
use super::*;
use crate::tensor::{Arithmetic, Dtype, Encoding, Quant, Quantization, StoredTensor};

const FIXTURE: &[u8] = include_bytes!("../../../../tests/fixtures/candle_quants.bin");
const VALUES: usize = 1024;
const F32: Encoding = Encoding::Float(Dtype::F32);

/// Yields the first eight quantized types. Each comes with the bytes that candle quantized the fixture's floats to, and
/// the values that candle dequantizes from those bytes.
fn candle() -> impl Iterator<Item = (Quant, &'static [u8], Vec<f32>)> {
    let mut rest = &FIXTURE[4 * VALUES..];
    Quant::ALL.into_iter().take(8).map(move |quant| {
        let [bytes, values] =
            [Encoding::Blocks(quant), F32].map(|kind| rest.split_off(..kind.bytes_for(VALUES)).unwrap());
        (quant, bytes, StoredTensor::new(F32, 1, VALUES, values).values())
    })
}

/// Yields each remaining type with random blocks. `tests/clients/test_gguf.py` checks that we dequantize these types as
/// llama.cpp does.
fn later_types() -> impl Iterator<Item = (Quant, Vec<u8>)> {
    Quant::ALL.into_iter().skip(8).map(|quant| {
        let noise = random(11, Encoding::Blocks(quant).bytes_for(VALUES), 128.0);
        let mut bytes: Vec<_> = noise.into_iter().map(|value| value as i8 as u8).collect();
        bytes.chunks_mut(quant.shape().stored_bytes).for_each(|block| set_scales(quant, block));
        (quant, bytes)
    })
}

/// Makes a block's scale and minimum about one.
fn set_scales(quant: Quant, block: &mut [u8]) {
    match quant {
        Quant::Mxfp4 => block[0] = 127,
        Quant::Q6K => block[192..].fill(0x3c),
        Quant::Q3K => block[108..].fill(0x3c),
        Quant::Q2K => block[80..].fill(0x3c),
        _ => block[..if quant.shape().has_min { 4 } else { 2 }].fill(0x3c),
    }
}

fn pack(isa: Isa, parts: &[StoredTensor], quantization: Option<Quantization>) -> PackedMatrix {
    Packer {
        isa,
        pool: &mut Pool::new(2).unwrap(),
        arena: &mut Arena::default(),
        quantization,
        arithmetic: Arithmetic::Exact,
    }
    .stacked(parts)
    .unwrap()
}

pub(super) fn unpacked(matrix: &PackedMatrix) -> Vec<f32> {
    let mut values = vec![f32::NAN; matrix.inputs() * matrix.outputs()];
    values.chunks_mut(matrix.inputs()).enumerate().for_each(|(row, out)| matrix.read_row(row, out));
    values
}

pub(super) fn product(matrix: &PackedMatrix, input: &[f32], threads: usize) -> Vec<f32> {
    let mut output = vec![f32::NAN; input.len() / matrix.inputs() * matrix.outputs()];
    matmul(
        &mut Pool::new(threads).unwrap(),
        &mut MatmulScratch::default(),
        input,
        matrix,
        Epilogue::Store,
        &mut output,
    );
    output
}

#[test]
fn each_type_has_candles_values_as_stored_and_as_packed() {
    for (quant, bytes, wanted) in candle() {
        let bytes = bytes.repeat(19);
        let stored = StoredTensor::new(Encoding::Blocks(quant), 38, VALUES / 2, &bytes);
        assert_eq!(stored.values(), wanted.repeat(19), "{quant:?}");
        for isa in Isa::available() {
            assert_eq!(unpacked(&pack(isa, &[stored], None)), wanted.repeat(19), "{quant:?} on {isa:?}");
        }
    }
}

#[test]
fn quantizing_at_load_gives_candles_values() {
    let floats = StoredTensor::new(F32, 4, VALUES / 4, &FIXTURE[..4 * VALUES]);
    for (quantization, (_, _, wanted)) in [Quantization::Q8_0, Quantization::Q4_0].into_iter().zip(candle()) {
        assert_eq!(unpacked(&pack(Isa::best(), &[floats], Some(quantization))), wanted);
    }
}

/// Returns `row` as the kernels should quantize it: each group is rounded to steps that its largest magnitude sets.
fn rounded(row: &[f32], quant: Quant) -> Vec<f64> {
    let limit = if quant.shape().is_wide() { 2047.0 } else { 127.0 };
    let round = |group: &[f32]| {
        let peak = group.iter().fold(f32::MIN_POSITIVE, |peak, value| value.abs().max(peak));
        let steps = |value: &f32| if *value == 0.0 { 0.0 } else { (value * (limit / peak)).round_ties_even() };
        group.iter().map(|value| f64::from(steps(value)) * f64::from(peak / limit)).collect::<Vec<_>>()
    };
    row.chunks(quant.shape().group).flat_map(round).collect()
}

/// Returns the largest error in `output`, relative to the summed magnitudes of that output's terms.
pub(super) fn error(output: &[f32], rows: &[Vec<f64>], weights: StoredTensor) -> f64 {
    let one = |(index, &got): (usize, &f32)| {
        let terms = rows[index / weights.rows].iter().zip(row_of(weights, index % weights.rows));
        let (sum, size) =
            terms.map(|(x, w)| x * f64::from(w)).fold((0.0, 1e-30), |(sum, size), x| (sum + x, size + x.abs()));
        (f64::from(got) - sum).abs() / size
    };
    output.iter().enumerate().map(one).max_by(f64::total_cmp).unwrap()
}

#[test]
fn products_match_f64_and_have_the_same_bits_in_any_batch() {
    const INPUTS: usize = 768;
    let mut input = random(8, 23 * INPUTS, 2.0);
    input[32..64].fill(0.0);
    input[INPUTS + 5] = 300.0;
    for (quant, bytes) in candle().map(|(quant, bytes, _)| (quant, bytes.to_vec())).chain(later_types()) {
        let bytes = bytes.repeat(33);
        let stored = StoredTensor::new(Encoding::Blocks(quant), 44, INPUTS, &bytes);
        let whole = product(&pack(Isa::best(), &[stored], None), &input, 1);
        let seen: Vec<_> = input.chunks(INPUTS).map(|row| rounded(row, quant)).collect();
        let unrounded: Vec<_> = input.chunks(INPUTS).map(|row| row.iter().map(|&x| x.into()).collect()).collect();
        assert!(error(&whole, &seen, stored) < 1e-6 && error(&whole, &unrounded, stored) > 1e-5, "{quant:?}");
        for isa in Isa::available() {
            let matrix = pack(isa, &[stored], None);
            assert_eq!(unpacked(&matrix), stored.values(), "{quant:?} on {isa:?}");
            for rows in 1..=12 {
                let parts: Vec<_> =
                    input.chunks(rows * INPUTS).flat_map(|part| product(&matrix, part, 1 + rows % 3)).collect();
                assert_eq!(bits(&parts), bits(&whole), "{quant:?} on {isa:?}, {rows} rows at a time");
            }
        }
    }
}

#[test]
fn extreme_codes_overflow_no_sum() {
    for (quant, byte, value) in Quant::ALL.into_iter().flat_map(|quant| {
        [0x00, 0x7f, 0x80, 0xff].into_iter().flat_map(move |byte| [(quant, byte, 1.0), (quant, byte, -1.0)])
    }) {
        let mut bytes = vec![byte; Encoding::Blocks(quant).bytes_for(256)];
        bytes.chunks_mut(quant.shape().stored_bytes).for_each(|block| set_scales(quant, block));
        let stored = StoredTensor::new(Encoding::Blocks(quant), 1, 256, &bytes);
        for isa in Isa::available() {
            let output = product(&pack(isa, &[stored], None), &[value; 256], 1);
            assert!(
                error(&output, &[vec![value.into(); 256]], stored) < 1e-4,
                "{quant:?} {byte:#x} {value} on {isa:?}"
            );
        }
    }
}

#[test]
fn parts_of_different_types_each_keep_their_own() {
    let types: Vec<_> = candle().collect();
    let parts: Vec<_> =
        types.iter().map(|(quant, bytes, _)| StoredTensor::new(Encoding::Blocks(*quant), 4, 256, bytes)).collect();
    let input = random(9, 256, 1.0);
    let apart: Vec<f32> =
        parts.iter().flat_map(|part| product(&pack(Isa::best(), &[*part], None), &input, 1)).collect();
    assert_eq!(bits(&product(&pack(Isa::best(), &parts, None), &input, 2)), bits(&apart));
}

#[test]
fn a_row_of_any_width_is_padded_and_its_nan_stays_its_own() {
    let floats = StoredTensor::new(F32, 20, 50, &FIXTURE[..4000]);
    for (isa, quantization) in Isa::available().flat_map(|isa| [(isa, Quantization::Q8_0), (isa, Quantization::Q4_0)]) {
        let matrix = pack(isa, &[floats], Some(quantization));
        let mut input = random(10, 100, 1.0);
        let weights: Vec<u8> = unpacked(&matrix).into_iter().flat_map(f32::to_le_bytes).collect();
        input[99] = f32::NAN;
        let output = product(&matrix, &input, 1);
        let seen = [rounded(&input[..50], quantization.quant(50, false))];
        assert!(error(&output[..20], &seen, StoredTensor::new(F32, 20, 50, &weights)) < 1e-6);
        assert!(output[20..].iter().all(|value| value.is_nan()));
    }
}

#[test]
fn weight_only_mxfp4_has_the_bits_of_the_same_weights_as_floats() {
    const INPUTS: usize = 96;
    const OUTPUTS: usize = 37;
    let encoding = Encoding::Blocks(Quant::Mxfp4);
    let noise = random(5, encoding.bytes_for(OUTPUTS * INPUTS), 128.0);
    let mut bytes: Vec<_> = noise.into_iter().map(|value| value as i8 as u8).collect();
    bytes.iter_mut().step_by(encoding.unit().1).for_each(|exponent| *exponent = 115 + *exponent % 16);
    let rounding = StoredTensor::new(encoding, OUTPUTS, INPUTS, &bytes);
    let mut weight_only = rounding;
    weight_only.is_weight_only = true;
    let values = rounding.values();
    let floats = StoredTensor::new(F32, OUTPUTS, INPUTS, bytemuck::cast_slice(&values));
    for isa in Isa::available() {
        for rows in 1..=17 {
            let input = random(rows as u64, rows * INPUTS, 2.0);
            let [widened, wanted, rounded] =
                [weight_only, floats, rounding].map(|tensor| bits(&product(&pack(isa, &[tensor], None), &input, 2)));
            assert!(widened == wanted && rounded != wanted, "{rows} rows");
        }
    }
}
