//! Tests the matmul of `--precision fast` against f64, on every instruction set that this CPU has.

use super::quant_tests::{error, product, unpacked};
use super::tests::{bits, encode, random};
use super::*;
use crate::tensor::{Arithmetic, Dtype, Encoding, Quantization, StoredTensor};

/// These sizes leave the last group and the last panel partly empty. With 16-bit weights, this many inputs also need a
/// second piece of scales.
const INPUTS: usize = 1197;
const OUTPUTS: usize = 37;

fn pack(isa: Isa, stored: StoredTensor, quantization: Option<Quantization>, arithmetic: Arithmetic) -> PackedMatrix {
    let pool = &mut Pool::new(2).unwrap();
    let arena = &mut Arena::default();
    Packer { isa, pool, arena, quantization, arithmetic }.stacked(&[stored]).unwrap()
}

/// Returns rows that test the limits of the integer sums. Two equal rows have the largest dot product that their
/// lengths allow, and a row and its negation have the smallest.
fn hard_rows(count: usize) -> Vec<f32> {
    let mut values = random(count as u64, count * INPUTS, 2.0);
    let mut rows = values.as_chunks_mut::<INPUTS>().0.iter_mut();
    let mut next = || rows.next().unwrap();
    next().fill(0.0);
    next().fill(3.0);
    next().fill(-3.0);
    next().copy_from_slice(&random(99, INPUTS, 1.0));
    next()[130] = 3e4;
    next().iter_mut().for_each(|value| *value *= 1e15);
    next().iter_mut().for_each(|value| *value *= 1e-12);
    // Two equal peaks just fail to fit 16 bits at the full length.
    let pair = next();
    pair.fill(0.0);
    pair[..2].fill(-1.0);
    values
}

fn lengths(values: &[f32]) -> Vec<f64> {
    Vec::from_iter(values.chunks(INPUTS).map(|row| row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt()))
}

#[test]
fn halves_are_within_their_rounding_of_f64_at_outliers_zeros_and_the_largest_sums() {
    let bytes = encode(&hard_rows(OUTPUTS), Dtype::Bf16);
    let input = hard_rows(27);
    let stored = StoredTensor::new(Encoding::Float(Dtype::Bf16), OUTPUTS, INPUTS, &bytes);
    let weights = stored.values();
    let matrix = pack(Isa::best(), stored, None, Arithmetic::Fast);
    let output = product(&matrix, &input, 2);
    let row_lengths = lengths(&input);
    let weight_lengths = lengths(&weights);
    let mut errors = Vec::new();
    for (index, &got) in output.iter().enumerate() {
        let row = index / OUTPUTS;
        let out = index % OUTPUTS;
        let terms = input[row * INPUTS..][..INPUTS].iter().zip(&weights[out * INPUTS..]);
        let wanted: f64 = terms.map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
        errors.push((f64::from(got) - wanted).abs() / (row_lengths[row] * weight_lengths[out]).max(1e-60));
    }
    // A sum that wrapped would be off by about one. At worst, each of 128 values on either side is off by half a step.
    assert!(errors.iter().all(|error| *error < 128_f64.sqrt() / 46_000.0));
    let mean = errors.iter().sum::<f64>() / errors.len() as f64;
    assert!((5e-7..8e-6).contains(&mean), "{mean}");

    for (out, (read, stored)) in unpacked(&matrix).chunks(INPUTS).zip(weights.chunks(INPUTS)).enumerate() {
        assert!(read.iter().zip(stored).all(|(a, b)| f64::from(a - b).abs() <= weight_lengths[out] / 64_000.0));
    }
}

#[test]
fn halves_hold_most_bf16_weights_exactly_and_f32_weights_as_finely_as_they_can() {
    let [of_bf16, of_f32] = [Dtype::Bf16, Dtype::F32].map(|dtype| {
        let bytes = encode(&random(1, OUTPUTS * INPUTS, 1.0), dtype);
        let stored = StoredTensor::new(Encoding::Float(dtype), OUTPUTS, INPUTS, &bytes);
        let weights = stored.values();
        let read = unpacked(&pack(Isa::best(), stored, None, Arithmetic::Fast));
        let misses = Vec::from_iter(weights.iter().zip(read).map(|(weight, read)| weight - read));
        lengths(&misses).iter().sum::<f64>() / lengths(&weights).iter().sum::<f64>()
    });
    // The finest step is the length of 128 values divided by 46,300. The RMS rounding error is a step over sqrt(12).
    let of_finest_step = (128.0_f64 / 12.0).sqrt() / 46_300.0;
    assert!((of_f32 / of_finest_step - 1.0).abs() < 0.05, "{of_f32}");
    // The next power of two is 2^-12, and only bf16 values below 2^-5 aren't multiples of it. Half of those lie on half
    // steps, and a quarter on quarter steps. The random values have a mean square of 1/3.
    let mean_square_in_steps: f64 = (1.0 / 8.0 / 2.0 + 3.0 / 32.0 / 4.0 + 1.0 / 12.0 / 4.0) / 32.0;
    let of_power = (3.0 * mean_square_in_steps).sqrt() / 4096.0;
    assert!((of_bf16 / of_power - 1.0).abs() < 0.1, "{of_bf16}");
}

#[test]
fn bytes_keep_the_q8_0_weights_and_round_rows_to_8_bits() {
    let bytes = encode(&random(1, OUTPUTS * INPUTS, 1.0), Dtype::F16);
    let input = hard_rows(27);
    let stored = StoredTensor::new(Encoding::Float(Dtype::F16), OUTPUTS, INPUTS, &bytes);
    let [exact, fast] = [Arithmetic::Exact, Arithmetic::Fast]
        .map(|arithmetic| pack(Isa::best(), stored, Some(Quantization::Q8_0), arithmetic));
    assert_eq!(unpacked(&fast), unpacked(&exact));

    let rounded_to = |limit: f32| {
        let round = |group: &[f32]| {
            let peak = group.iter().fold(1e-30, |peak, value| value.abs().max(peak));
            let steps = group.iter().map(|value| (value * (limit / peak)).round_ties_even());
            Vec::from_iter(steps.map(|steps| f64::from(steps) * f64::from(peak / limit)))
        };
        Vec::from_iter(input.chunks(INPUTS).map(|row| Vec::from_iter(row.chunks(32).flat_map(round))))
    };
    let output = product(&fast, &input, 2);
    let weights = encode(&unpacked(&exact), Dtype::F32);
    let weights = StoredTensor::new(Encoding::Float(Dtype::F32), OUTPUTS, INPUTS, &weights);
    let [of_8_bits, of_12_bits] = [127.0, 2047.0].map(|limit| error(&output, &rounded_to(limit), weights));
    // The chain rounds once for each group.
    let rounding = INPUTS.div_ceil(32) as f64 * f64::from(f32::EPSILON) / 2.0;
    assert!(of_8_bits < rounding && of_12_bits > 100.0 * rounding, "{of_8_bits}, {of_12_bits}");
}

#[test]
fn either_has_the_same_bits_in_any_batch_on_any_set_and_passes_on_a_nan() {
    let floats = encode(&hard_rows(OUTPUTS), Dtype::F32);
    let mut input = hard_rows(27);
    input.extend(random(3, INPUTS - 1, 1.0).into_iter().chain([f32::from_bits(u32::MAX)]));
    // Files may hold the code -128, which no quantizer of ours writes. Each block's scale is 1.
    let blocks = [[0, 0x3c].as_slice(), &[0x80; 16], &[0x7f; 16]].concat().repeat(OUTPUTS * INPUTS.div_ceil(32));
    let of_file =
        StoredTensor::new(Encoding::Blocks(crate::tensor::Quant::Q8_0), OUTPUTS, INPUTS.next_multiple_of(32), &blocks);
    let of_floats = StoredTensor::new(Encoding::Float(Dtype::F32), OUTPUTS, INPUTS, &floats);
    for stored in [of_floats, of_file] {
        let packed = |isa| match pack(isa, stored, None, Arithmetic::Fast) {
            matrix if matrix.inputs() > INPUTS => matrix.with_inputs(INPUTS),
            matrix => matrix,
        };
        let best = packed(Isa::best());
        let alone = Vec::from_iter(input.chunks(INPUTS).flat_map(|row| product(&best, row, 1)));
        let (numbers, nans) = alone.split_at(27 * OUTPUTS);
        assert!(numbers.iter().all(|value| value.is_finite()) && nans.iter().all(|value| value.is_nan()));
        for (matrix, rows) in Isa::available().flat_map(|isa| (1..=13).chain([27]).map(move |rows| (packed(isa), rows)))
        {
            assert_eq!(bits(&product(&matrix, &input[..rows * INPUTS], 3)), bits(&numbers[..rows * OUTPUTS]));
        }
    }
}
