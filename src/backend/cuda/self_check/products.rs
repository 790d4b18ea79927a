//! Every variant of the matmul gives the same bits, and in every format the products of the weights as they are stored.

use super::sample_data::{NAME, on_host, require, require_near, tensor, values};
use crate::backend::cuda::CudaBackend;
use crate::backend::cuda::matmul::{Schedule, Variant};
use crate::backend::{Backend, Result};
use crate::sampling::RowLayout;
use crate::tensor::{Dtype, Encoding, HeldTensor, Quant};

/// Three steps, the last partly empty, go round a ring of two stages. The outputs end within a third tile.
const INPUTS: usize = 160;
const OUTPUTS: usize = 131;
/// With one part for each, these rows still fill an operand of the widest variant.
const ROWS: usize = 130;
/// The narrow variants take so many rows as need two groups of columns.
const FEW_ROWS: usize = 9;
/// Products are about 1, and a quantized weight is rounded to an f16.
const TOLERANCE: f32 = 5e-3;

fn quantized(quant: Quant) -> HeldTensor<'static> {
    let encoding = Encoding::Blocks(quant);
    let mut bytes = Vec::new();
    let largest_code = quant.shape().centre() as f32;
    for (block, size) in (0..).zip(values(1, OUTPUTS * INPUTS / quant.shape().block)) {
        match quant {
            Quant::Mxfp4 => bytes.push((122.0 + 2.0 * size) as u8),
            _ => bytes.extend(half::f16::from_f32(size / 3.0 / largest_code).to_le_bytes()),
        }
        let codes = quant.shape().block * quant.shape().bits / 8;
        bytes.extend(values(block, codes).map(|value| (value * 128.0) as i8 as u8));
    }
    HeldTensor::Rewritten { encoding, columns: INPUTS, bytes }
}

pub fn check(backend: &mut CudaBackend) -> Result<()> {
    let layout = RowLayout::new(NAME, OUTPUTS, OUTPUTS)?;
    for weights in [Quant::Q8_0, Quant::Q4_0, Quant::Mxfp4].map(quantized).into_iter().chain([tensor(
        Dtype::Bf16,
        0,
        OUTPUTS,
        INPUTS,
    )]) {
        // The rows are the matrix's own, so this checks the embedding too.
        let matrix = backend.load_matrix(&[weights.view()], None)?;
        let stored = weights.view().values();
        let outputs = || stored.chunks_exact(INPUTS);
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let wanted = Vec::from_iter(outputs().take(ROWS).flat_map(|row| outputs().map(|output| dot(row, output))));
        let mut input = Default::default();
        let mut logits = Default::default();
        let mut results = Vec::new();
        for variant in Variant::all(matrix.shape.format) {
            let rows = if variant.columns <= 16 { FEW_ROWS } else { ROWS };
            backend.embed(&matrix, &Vec::from_iter(0..rows as u32), &mut input);
            backend.forced_schedule = Some(Schedule { variant, blocks: 2, stages: 2, prefetched_steps: 1 });
            backend.project_logits(&input, &matrix, None, &mut logits);
            backend.forced_schedule = None;
            results.push(on_host(backend, &logits, layout, rows)?);
        }
        let widest = results.last().expect("every format has variants");
        require_near(widest, &wanted, TOLERANCE, "the GPU's products differ from the CPU's")?;
        require(results.iter().all(|result| widest.starts_with(result)), "the GPU's products depend on the kernel")?;
    }
    Ok(())
}
