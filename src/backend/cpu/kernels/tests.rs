//! Tests every kernel on every instruction set that this CPU has, against scalar code that shares nothing with it.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::tensor::{Arithmetic, Dtype, Encoding, Gating, Pointwise, StoredTensor};

pub(super) fn random(seed: u64, count: usize, scale: f32) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..count).map(|_| random.random_range(-scale..scale)).collect()
}

pub(super) fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

pub(super) fn encode(values: &[f32], dtype: Dtype) -> Vec<u8> {
    let one = |&value: &f32| match dtype {
        Dtype::Bf16 => half::bf16::from_f32(value).to_le_bytes().to_vec(),
        Dtype::F16 => half::f16::from_f32(value).to_le_bytes().to_vec(),
        Dtype::F32 => value.to_le_bytes().to_vec(),
    };
    values.iter().flat_map(one).collect()
}

pub(super) fn row_of(weights: StoredTensor, row: usize) -> Vec<f32> {
    let mut values = vec![0.0; weights.columns];
    weights.read_row(row, &mut values);
    values
}

pub(super) fn chain(input: &[f32], weights: Vec<f32>) -> f32 {
    input.iter().zip(weights).fold(0.0, |sum, (value, weight)| value.mul_add(weight, sum))
}

#[test]
fn each_matmul_output_is_one_scalar_chain_at_any_shape() {
    let inputs = 139;
    let outputs = 101;
    for dtype in [Dtype::Bf16, Dtype::F16, Dtype::F32] {
        let bytes = encode(&random(1, inputs * outputs, 1.0), dtype);
        let stored = StoredTensor::new(Encoding::Float(dtype), outputs, inputs, &bytes);
        for (isa, threads) in Isa::available().flat_map(|isa| [(isa, 1), (isa, 3)]) {
            let pool = &mut Pool::new(threads).unwrap();
            let scratch = &mut MatmulScratch::default();
            let matrix =
                Packer { isa, pool, arena: &mut Arena::default(), quantization: None, arithmetic: Arithmetic::Exact }
                    .stacked(&[stored])
                    .unwrap();
            for rows in (1..=14).chain([37]) {
                let input = random(rows as u64, rows * inputs, 1.0);
                let sums = input.chunks(inputs).flat_map(|row| (0..outputs).map(|out| chain(row, row_of(stored, out))));
                let sums: Vec<f32> = sums.collect();
                let mut output = vec![f32::NAN; rows * outputs];
                matmul(pool, scratch, &input, &matrix, Epilogue::Store, &mut output);
                assert_eq!(bits(&output), bits(&sums), "{isa:?} {dtype:?} {rows} rows");
                matmul(pool, scratch, &input, &matrix, Epilogue::Accumulate, &mut output);
                assert!(output.iter().zip(&sums).all(|(twice, once)| *twice == 2.0 * once));
            }
            let mut row = vec![0.0; inputs];
            matrix.read_row(outputs - 1, &mut row);
            assert_eq!(row_of(stored, outputs - 1), row);
        }
        // The comparison can tell orders apart: the same products, summed backwards, give other bits.
        let input = random(1, inputs, 1.0);
        let backwards = |out: usize| {
            let weights: Vec<f32> = row_of(stored, out);
            input.iter().zip(weights).rev().fold(0.0, |sum, (value, weight)| value.mul_add(weight, sum))
        };
        assert!((0..outputs).any(|out| backwards(out) != chain(&input, row_of(stored, out))));
    }
}

#[test]
fn a_gated_matrix_of_mixed_types_gives_silu_times_up() {
    let inputs = 20;
    let outputs = 43;
    let bytes = [(2, Dtype::Bf16), (3, Dtype::F16)]
        .map(|(seed, dtype)| (dtype, encode(&random(seed, inputs * outputs, 9.0), dtype)));
    let [gate, up] =
        bytes.each_ref().map(|(dtype, bytes)| StoredTensor::new(Encoding::Float(*dtype), outputs, inputs, bytes));
    let input = random(4, inputs, 4.0);
    for isa in Isa::available() {
        let pool = &mut Pool::new(1).unwrap();
        let matrix =
            Packer { isa, pool, arena: &mut Arena::default(), quantization: None, arithmetic: Arithmetic::Exact }
                .gated([gate, up], Gating::default())
                .unwrap();
        let mut output = vec![0.0; outputs];
        matmul(pool, &mut MatmulScratch::default(), &input, &matrix, Epilogue::Store, &mut output);
        for (out, &got) in output.iter().enumerate() {
            let [gate, up] = [gate, up].map(|side| f64::from(chain(&input, row_of(side, out))));
            let wanted = gate / (1.0 + (-gate).exp()) * up;
            assert!((f64::from(got) - wanted).abs() <= 4e-7 * wanted.abs() + 1e-30, "{isa:?}: {got} for {wanted}");
        }
    }
}

#[test]
fn exp_is_accurate_and_the_same_everywhere() {
    let mut values: Vec<f32> = (0..100_003).map(|step| step as f32 * -0.000_869).collect();
    values.extend([-87.5, -1e30, f32::NEG_INFINITY]);
    let results = Isa::available().map(|isa| {
        let mut weights = Vec::new();
        let total = exp_sum(isa, &values, 0.0, 1.0, &mut weights);
        for (&value, &weight) in values.iter().zip(&weights) {
            let wanted = if value < -87.0 { 0.0 } else { f64::from(value).exp() };
            assert!((f64::from(weight) - wanted).abs() <= 1.2e-7 * wanted, "{isa:?}: exp({value}) = {weight}");
        }
        assert_eq!(exp_total(isa, &values, 0.0), total);
        (total.to_bits(), bits(&weights))
    });
    let results: Vec<_> = results.collect();
    assert!(results.iter().all(|result| *result == results[0]));
}

#[test]
fn the_sum_behind_an_entropy_is_accurate_and_the_same_everywhere() {
    for length in [1, 15, 16, 17, 100_003] {
        let mut values = random(length as u64, length, 9.0);
        // These are masked tokens, and one whose weight underflows.
        for (value, low) in values.iter_mut().skip(3).step_by(5).zip([f32::NEG_INFINITY, f32::MIN, -200.0]) {
            *value = low;
        }
        let peak = values.iter().copied().fold(f32::MIN, f32::max);
        // A floor that equals a value must keep that value.
        for (temperature, floor) in [(1.0, f32::MIN), (0.3, f32::MIN), (2.0, values[0]), (1.0, peak)] {
            let kept = values.iter().filter(|&&value| value >= floor);
            let exponents = kept.map(|&value| (f64::from(value) - f64::from(peak)) / f64::from(temperature));
            let wanted: f64 = exponents.map(|exponent| exponent * exponent.exp()).sum();
            let sum_on = |isa| weighted_exponents(isa, &values, peak, temperature, floor);
            let sums = Vec::from_iter(Isa::available().map(sum_on));
            let case = format!("{length} values at {temperature} from {floor}: {sums:?} for {wanted}");
            assert!((sums[0] - wanted).abs() <= 1e-6 * wanted.abs() + 1e-7, "{case}");
            assert!(sums.iter().all(|sum| sum.to_bits() == sums[0].to_bits()), "{case}");
        }
    }
}

#[test]
fn top_k_is_a_full_sort_with_ties_toward_low_ids() {
    let mut values: Vec<f32> = random(5, 1003, 6.0).iter().map(|value| value.round().min(0.0)).collect();
    values[7] = f32::NEG_INFINITY;
    let mut sorted: Vec<u32> = (0..1003).filter(|&id| id != 7).collect();
    sorted.sort_by(|&a, &b| values[b as usize].partial_cmp(&values[a as usize]).unwrap());
    for (isa, k) in Isa::available().flat_map(|isa| [0, 1, 20, 64, 600, 5000].map(|k| (isa, k))) {
        let mut best = Vec::new();
        assert_eq!(count_at_least(isa, &values, -2.0), values.iter().filter(|&&value| value >= -2.0).count());
        top_k(isa, &values, &peaks(isa, &values), k, &mut best);
        assert_eq!(best.iter().map(|ranked| ranked.id).collect::<Vec<_>>(), sorted[..k.min(1002)]);
    }
}

#[test]
fn a_nan_anywhere_shows_in_the_peak() {
    for (isa, place) in Isa::available().flat_map(|isa| [0, 9, 31, 63, 64, 100].map(|place| (isa, place))) {
        let mut values = vec![-3.0; 101];
        values[place] = -2.0;
        assert_eq!(peaks(isa, &values).overall, -2.0);
        values[place] = f32::NAN;
        assert!(peaks(isa, &values).overall.is_nan());
    }
}

#[test]
fn erf_gelu_matches_the_integral_of_the_normal_density() {
    // Simpson's rule, from 0 to `x`.
    let gelu = |x: f64| {
        const STEPS: usize = 400;
        let density =
            |step: usize| (-(x * step as f64 / STEPS as f64).powi(2) / 2.0).exp() / std::f64::consts::TAU.sqrt();
        let panels = (0..STEPS).step_by(2).map(|step| density(step) + 4.0 * density(step + 1) + density(step + 2));
        x * (0.5 + panels.sum::<f64>() * x / STEPS as f64 / 3.0)
    };
    let inputs = [random(1, 1001, 8.0), random(2, 100, 0.01), vec![0.0, 30.0, -30.0]].concat();
    let mapped = |isa, function| {
        let mut values = inputs.clone();
        map(isa, function, &mut values);
        values
    };
    let error = |values: &[f32]| {
        let errors = inputs.iter().zip(values).map(|(&x, &value)| (f64::from(value) - gelu(x.into())).abs());
        errors.fold(0.0, f64::max)
    };
    let best = mapped(Isa::best(), Pointwise::ErfGelu);
    assert!(error(&best) < 5e-7, "{}", error(&best));
    assert!(error(&mapped(Isa::best(), Pointwise::Gelu)) > 4e-4, "the tanh form is another function");
    assert!(Isa::available().all(|isa| bits(&mapped(isa, Pointwise::ErfGelu)) == bits(&best)));
}
