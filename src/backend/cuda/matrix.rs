//! Uploads a matrix's weights to the device, in the matmul's tiled layout.

use half::{bf16, f16};

use super::arena::{Arena, Region};
use super::driver::DeviceAddress;
use super::launch::{Arguments, Launch};
use super::stream::Stream;
use super::tiles::{Format, QuantizedRow, STEP, TILE};
use super::unbuilt::unbuilt;
use crate::backend::Result;
use crate::backend::staging::Staging;
use crate::tensor::{Activation, Dtype, Encoding, Gating, HeldTensor, Quantization, StoredTensor};

/// 16-bit weights go to the device in pieces of about this many words.
const PIECE_WORDS: usize = 4 << 20;
/// A gated matrix interleaves the gate and the up projection in runs of this many outputs.
const RUN: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub struct MatrixShape {
    pub format: Format,
    pub inputs: usize,
    pub outputs: usize,
    pub tiles: usize,
    /// The activation of a gated matrix, or `None` for a plain one.
    pub activation: Option<Activation>,
}

impl MatrixShape {
    pub fn steps(self) -> usize {
        self.inputs.div_ceil(STEP)
    }

    pub fn words(self) -> usize {
        self.tiles * self.steps() * self.format.tile_words()
    }
}

pub struct CudaMatrix {
    memory: Region,
    pub shape: MatrixShape,
}

impl CudaMatrix {
    pub fn address(&self) -> DeviceAddress {
        self.memory.address()
    }
}

/// One tensor of a fused matrix, and the outputs that its rows map to.
#[derive(Clone, Copy)]
struct Part<'a> {
    tensor: StoredTensor<'a>,
    first_output: usize,
    /// The distance from one run of rows to the next.
    spacing: usize,
}

impl Part<'_> {
    fn output(self, row: usize) -> usize {
        self.first_output + row / RUN * self.spacing + row % RUN
    }
}

fn format_of(parts: &[Part], quantization: Option<Quantization>) -> Result<Format> {
    let inputs = parts[0].tensor.columns;
    if !inputs.is_multiple_of(2) {
        return Err(unbuilt(&format!("a width of {inputs}, which is odd")));
    }
    let mut formats = Vec::new();
    for part in parts {
        let encoding = match quantization {
            Some(to) => Encoding::Blocks(to.quant(inputs, part.tensor.is_sensitive)),
            None => part.tensor.encoding,
        };
        let format = match encoding {
            Encoding::Float(_) => Format::F16,
            // `in_16_bits` converts or refuses block-scaled FP8.
            Encoding::WeightOnly(_) if !part.tensor.is_weight_only => Format::F16,
            Encoding::WeightOnly(_) => return Err(unbuilt("AWQ, GPTQ, compressed-tensors or per-tensor FP8 weights")),
            Encoding::Blocks(quant) => Format::of(quant)
                .ok_or_else(|| unbuilt(&format!("{quant:?} weights, only for bf16, f16, Q8_0, Q4_0 and MXFP4")))?,
        };
        formats.push(format);
    }
    if formats.iter().any(|&format| format != formats[0]) {
        return Err(unbuilt("projections of one input whose weights have different types"));
    }
    Ok(formats[0])
}

/// Converts an f32 tensor to bf16 or f16, and fails unless that is lossless. GGUF files store some 16-bit tensors, such
/// as routers, as f32.
fn in_16_bits(tensor: StoredTensor) -> Result<HeldTensor> {
    let is_block_fp8 = matches!(tensor.encoding, Encoding::WeightOnly(_)) && !tensor.is_weight_only;
    if tensor.encoding != Encoding::Float(Dtype::F32) && !is_block_fp8 {
        return Ok(HeldTensor::Stored(tensor));
    }
    let values = tensor.values();
    let narrowed = |dtype: Dtype, narrow: fn(f32) -> [u8; 2]| {
        let is_exact = values.iter().all(|&value| value.is_nan() || dtype.widen(&narrow(value)) == value);
        let bytes = is_exact.then(|| values.iter().copied().flat_map(narrow).collect())?;
        Some(HeldTensor::Rewritten { encoding: Encoding::Float(dtype), columns: tensor.columns, bytes })
    };
    narrowed(Dtype::Bf16, |value| bf16::from_f32(value).to_le_bytes())
        .or_else(|| narrowed(Dtype::F16, |value| f16::from_f32(value).to_le_bytes()))
        .ok_or_else(|| unbuilt("f32 or FP8 weights; use a bf16 or f16 checkpoint, or --quantization q8_0"))
}

#[derive(Default)]
pub struct MatrixLoader {
    arena: Arena,
    staging: Staging<Stream>,
    piece: Vec<u32>,
}

impl MatrixLoader {
    pub fn stacked(
        &mut self,
        stream: &mut Stream,
        tensors: &[StoredTensor],
        quantization: Option<Quantization>,
    ) -> Result<CudaMatrix> {
        let mut parts = Vec::new();
        let mut outputs = 0;
        for &tensor in tensors {
            parts.push(Part { tensor, first_output: outputs, spacing: RUN });
            outputs += tensor.rows;
        }
        let format = format_of(&parts, quantization)?;
        let inputs = tensors[0].columns;
        let shape = MatrixShape { format, inputs, outputs, tiles: outputs.div_ceil(TILE), activation: None };
        self.load(stream, shape, &parts, &[], quantization)
    }

    pub fn gated(
        &mut self,
        stream: &mut Stream,
        tensors: [StoredTensor; 2],
        Gating { activation, biases }: Gating,
        quantization: Option<Quantization>,
    ) -> Result<CudaMatrix> {
        let parts = [0, 1].map(|index| Part { tensor: tensors[index], first_output: index * RUN, spacing: 2 * RUN });
        let format = format_of(&parts, quantization)?;
        let StoredTensor { rows: outputs, columns: inputs, .. } = tensors[0];
        let shape =
            MatrixShape { format, inputs, outputs, tiles: outputs.div_ceil(TILE / 2), activation: Some(activation) };
        self.load(stream, shape, &parts, biases.as_ref().map_or(&[], |biases| biases), quantization)
    }

    fn load(
        &mut self,
        stream: &mut Stream,
        shape: MatrixShape,
        parts: &[Part],
        part_biases: &[Vec<f32>],
        quantization: Option<Quantization>,
    ) -> Result<CudaMatrix> {
        let mut scales = vec![0.0; shape.tiles * TILE];
        let mut biases = vec![0.0; shape.tiles * TILE];
        for (part, part_biases) in parts.iter().zip(part_biases) {
            for (row, &bias) in part_biases.iter().enumerate() {
                biases[part.output(row)] = bias;
            }
        }
        let memory = self.arena.take(&stream.gpu, shape.words() + scales.len() + biases.len())?;
        if shape.format != Format::F16 {
            memory.write(0, &quantized_tiles(shape, parts, quantization, &mut scales))?;
        }
        memory.write(shape.words(), bytemuck::cast_slice(&[scales, biases].concat()))?;
        if shape.format == Format::F16 {
            for part in parts {
                let held = in_16_bits(part.tensor)?;
                self.pack(stream, shape, Part { tensor: held.view(), ..*part }, memory.address())?;
            }
        }
        // A matmul reads its weights without waiting for earlier kernels, so packing must finish before we return.
        stream.gpu.wait()?;
        Ok(CudaMatrix { memory, shape })
    }

    /// Uploads 16-bit rows as they are stored, and launches a kernel that scales them and packs them into tiles.
    fn pack(&mut self, stream: &mut Stream, shape: MatrixShape, part: Part, matrix: DeviceAddress) -> Result<()> {
        let Part { tensor, first_output, spacing } = part;
        let row_words = shape.inputs / 2;
        let piece_rows = PIECE_WORDS.div_ceil(row_words);
        let is_bf16 = tensor.encoding == Encoding::Float(Dtype::Bf16);
        for first_row in (0..tensor.rows).step_by(piece_rows) {
            let rows = piece_rows.min(tensor.rows - first_row);
            self.piece.resize(rows * row_words, 0);
            for (words, row) in self.piece.chunks_exact_mut(row_words).zip(first_row..) {
                bytemuck::cast_slice_mut(words).copy_from_slice(tensor.row_bytes(row));
            }
            let stored = self.staging.on_device(stream, &self.piece)?.address;
            let pointers = [stored, matrix, matrix.after_words(shape.words())];
            let threads = (shape.inputs / 8).next_power_of_two().clamp(32, 256);
            let arguments =
                Arguments::new(&pointers, &[shape.inputs, is_bf16.into(), first_row, first_output, spacing]);
            stream.launch(Launch::new("pack_weights", [rows, 1, 1], threads), arguments);
            stream.flush()?;
        }
        Ok(())
    }
}

/// Returns all tiles of a quantized matrix, and writes each output's scale to `scales`.
fn quantized_tiles(
    shape: MatrixShape,
    parts: &[Part],
    quantization: Option<Quantization>,
    scales: &mut [f32],
) -> Vec<u32> {
    let mut sources = vec![None; scales.len()];
    let mut words = vec![0; shape.words()];
    for part in parts {
        for row in 0..part.tensor.rows {
            sources[part.output(row)] = Some((&part.tensor, row));
        }
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(words.len().div_ceil(1 << 16));
    let share = shape.tiles.div_ceil(threads);
    let strip = shape.words() / shape.tiles;
    let shares = words.chunks_mut(share * strip).zip(scales.chunks_mut(share * TILE)).zip(sources.chunks(share * TILE));
    std::thread::scope(|scope| {
        for ((words, scales), sources) in shares {
            scope.spawn(move || {
                let mut quantized = QuantizedRow::default();
                for (output, source) in sources.iter().enumerate() {
                    let Some((&tensor, row)) = *source else { continue };
                    quantized.read(tensor, row, quantization);
                    scales[output] =
                        quantized.write(shape.format, output % TILE, &mut words[output / TILE * strip..][..strip]);
                }
            });
        }
    });
    words
}
