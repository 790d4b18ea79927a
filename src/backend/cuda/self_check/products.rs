//! Checks each matmul variant on each format of weights against f64, and that all variants give the same bits.

use half::f16;

use super::comparison::Output;
use super::sample_data::{full_values, tensor, values};
use crate::backend::cuda::CudaBackend;
use crate::backend::cuda::matmul::{Schedule, Variant};
use crate::backend::cuda::matrix::CudaMatrix;
use crate::backend::cuda::rows::CudaRows;
use crate::backend::{Backend, Result};
use crate::tensor::{Dtype, Encoding, HeldTensor, Quant};

/// The inputs make sums that round many times, and leave the last step half empty.
const INPUTS: usize = 1056;
/// The outputs end partway through a second tile.
const OUTPUTS: usize = 67;
/// A narrow variant gets a second group of columns. A wide one gets a single group that is nearly full.
const LEAST_COLUMNS: usize = 18;
const MAX_ROWS: usize = 255;
/// Tensor cores err by about a tenth of this, and a lost rounding residual by over ten times as much.
const TOLERANCE: f64 = 1e-5;
/// The inputs of Llama-3-8B's down projection.
const LONG_INPUTS: usize = 14_336;
const LONG_ROWS: usize = 16;

/// Returns quantized weights whose scales have three bits, so that each weight is exact as an f16.
fn quantized(quant: Quant) -> HeldTensor<'static> {
    let encoding = Encoding::Blocks(quant);
    let mut bytes = Vec::new();
    let largest_code = quant.shape().centre() as f32;
    for (block, size) in (0..).zip(values(1, OUTPUTS * INPUTS / quant.shape().block)) {
        match quant {
            Quant::Mxfp4 => bytes.push((122.0 + 2.0 * size) as u8),
            _ => bytes.extend(f16::from_f32((8.0 * size).round() / 16.0 / largest_code).to_le_bytes()),
        }
        let codes = quant.shape().block * quant.shape().bits / 8;
        bytes.extend(values(block, codes).map(|value| (value * 128.0) as i8 as u8));
    }
    HeldTensor::Rewritten { encoding, columns: INPUTS, bytes }
}

/// Returns rows of activations. If a row takes one part, its values are exact as f16, so that the same tolerance holds.
fn activations(backend: &CudaBackend, count: usize) -> Vec<f32> {
    let has_residuals = backend.stream.target.parts == 2;
    full_values(2, count).map(|value| if has_residuals { value } else { f16::from_f32(value).to_f32() }).collect()
}

fn f64_products(rows: &[f32], weights: &[f32], inputs: usize) -> Vec<f64> {
    let mut products = Vec::new();
    for row in rows.chunks_exact(inputs) {
        for output in weights.chunks_exact(inputs) {
            products.push(row.iter().zip(output).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum());
        }
    }
    products
}

/// Multiplies into new memory, so that an output that is never written stays NaN.
fn multiply(backend: &mut CudaBackend, rows: &[f32], matrix: &CudaMatrix) -> Result<Vec<f32>> {
    let input = CudaRows::upload(&mut backend.stream, rows, matrix.shape.inputs)?;
    let mut output = CudaRows::default();
    backend.project(&input, matrix, &mut output);
    Ok(backend.stage_rows(&output)?.to_vec())
}

fn check_embedding(backend: &mut CudaBackend, matrix: &CudaMatrix, stored: &[f32]) -> Result<()> {
    let mut rows = CudaRows::default();
    backend.embed(matrix, &Vec::from_iter(0..OUTPUTS as u32), &mut rows);
    let origin = format!("embed on {:?} weights", matrix.shape.format);
    let output = Output { origin, width: INPUTS, values: backend.stage_rows(&rows)?.to_vec() };
    output.require_near(&Vec::from_iter(stored.iter().map(|&weight| f64::from(weight))), 0.0, "the checkpoint")
}

fn check_variants(backend: &mut CudaBackend, matrix: &CudaMatrix, stored: &[f32]) -> Result<()> {
    let format = matrix.shape.format;
    let parts = backend.stream.target.parts;
    let activations = activations(backend, MAX_ROWS * INPUTS);
    let mut outputs: Vec<Output> = Vec::new();
    for variant in Variant::all(format) {
        let rows = &activations[..(variant.columns - 1).max(LEAST_COLUMNS) / parts * INPUTS];
        backend.forced_schedule = Some(Schedule { variant, blocks: 1, stages: 2, prefetched_steps: 1 });
        let values = multiply(backend, rows, matrix);
        backend.forced_schedule = None;
        let origin = format!("{} on {format:?} weights", variant.kernel(format));
        let output = Output { origin, width: OUTPUTS, values: values? };
        output.require_near(&f64_products(rows, stored, INPUTS), TOLERANCE, "f64")?;
        if let Some(narrower) = outputs.last() {
            output.require_same(&narrower.values, &narrower.origin)?;
        }
        outputs.push(output);
    }
    Ok(())
}

pub fn check(backend: &mut CudaBackend) -> Result<()> {
    let all_weights = [
        tensor(Dtype::Bf16, 0, OUTPUTS, INPUTS),
        quantized(Quant::Q8_0),
        quantized(Quant::Q4_0),
        quantized(Quant::Mxfp4),
    ];
    for weights in all_weights {
        let matrix = backend.load_matrix(&[weights.view()], None)?;
        let stored = weights.view().values();
        check_embedding(backend, &matrix, &stored)?;
        check_variants(backend, &matrix, &stored)?;
    }
    Ok(())
}

/// Logs the error of long sums. Tensor cores truncate where the CPU rounds to nearest, so their sums drift toward zero.
pub fn log_drift(backend: &mut CudaBackend) -> Result<()> {
    let weights = tensor(Dtype::Bf16, 0, OUTPUTS, LONG_INPUTS);
    let matrix = backend.load_matrix(&[weights.view()], None)?;
    let rows = activations(backend, LONG_ROWS * LONG_INPUTS);
    let wanted = f64_products(&rows, &weights.view().values(), LONG_INPUTS);
    let mut squares = 0.0;
    let mut error_squares = 0.0;
    let mut growth = 0.0;
    for (found, wanted) in multiply(backend, &rows, &matrix)?.into_iter().zip(wanted) {
        let error = f64::from(found) - wanted;
        squares += wanted * wanted;
        error_squares += error * error;
        growth += error * wanted;
    }
    let drift = growth / squares;
    let error = (error_squares / squares).sqrt();
    tracing::debug!("sums of {LONG_INPUTS} products: a relative drift of {drift:.1e}, in an RMS error of {error:.1e}");
    Ok(())
}
