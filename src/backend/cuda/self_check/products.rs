//! Checks that all matmul variants give the same bits, and that each weight format gives the products of the stored
//! weights.

use super::sample_data::{NAME, on_host, require, require_near, tensor, values};
use crate::backend::cuda::CudaBackend;
use crate::backend::cuda::matmul::{Schedule, Variant};
use crate::backend::{Backend, Result};
use crate::sampling::RowLayout;
use crate::tensor::{Dtype, Encoding, HeldTensor, Quant};

/// The inputs make three steps, the last partly empty, so the ring of two stages wraps around. The outputs end partway
/// through a third tile.
const INPUTS: usize = 160;
const OUTPUTS: usize = 131;
/// There are enough rows for the widest variant even if each row takes only one column of the operand.
const ROWS: usize = 130;
/// The narrow variants get fewer rows, but enough that the narrowest needs two groups of columns.
const FEW_ROWS: usize = 9;
/// The products are about 1 in size, and each dequantized weight is rounded to f16.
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
    let all_weights = [
        quantized(Quant::Q8_0),
        quantized(Quant::Q4_0),
        quantized(Quant::Mxfp4),
        tensor(Dtype::Bf16, 0, OUTPUTS, INPUTS),
    ];
    for weights in all_weights {
        // The input rows are looked up in the matrix itself, so this checks the embedding kernel too.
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
