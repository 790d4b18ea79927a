//! Packs weights into the tiles of `matmul.cu`, and chooses the kernel variant for a row count.

use super::driver::{Allocation, DeviceAddress};
use super::stream::{Arguments, Stream};
use crate::backend::{BackendError, Result};
use crate::tensor::{Dtype, Encoding, Quantization, StoredTensor};

const TILE: usize = 16;
const HALF: usize = TILE / 2;
const TILE_WORDS: usize = TILE * TILE / 2;
const TILE_ROWS: usize = 4;
const THREADS: usize = 256;
/// Weights go to the device in pieces of about this many words.
const PIECE_WORDS: usize = 4 << 20;
/// Each variant lists the most rows that it is used for, the tiles and the groups of rows in a block, and its kernels
/// for bf16 and f16.
const VARIANTS: [(usize, usize, usize, [&str; 2]); 4] = [
    (4, 1, 1, ["matmul_bf16_1x1", "matmul_f16_1x1"]),
    (16, 2, 4, ["matmul_bf16_2x4", "matmul_f16_2x4"]),
    (96, 2, 8, ["matmul_bf16_2x8", "matmul_f16_2x8"]),
    (usize::MAX, 4, 8, ["matmul_bf16_4x8", "matmul_f16_4x8"]),
];

/// Says how each sum is written to the output. The order must match `Epilogue` in `matmul.cu`.
#[derive(Clone, Copy)]
enum Epilogue {
    Store,
    Accumulate,
    Gate,
}

pub struct CudaMatrix {
    tiles: Allocation,
    tile_count: usize,
    is_bf16: bool,
    is_gated: bool,
    pub inputs: usize,
    pub outputs: usize,
}

fn is_bf16(parts: &[StoredTensor], quantization: Option<Quantization>) -> Result<bool> {
    let unbuilt = |what: &str| Err(BackendError::Device(format!("--device cuda has no kernels for {what}")));
    if quantization.is_some() || parts.iter().any(|part| matches!(part.encoding, Encoding::Blocks(_))) {
        return unbuilt("quantized weights; use a bf16 or f16 checkpoint");
    }
    if !parts[0].columns.is_multiple_of(4) {
        return unbuilt(&format!("a width of {}, which is no multiple of 4", parts[0].columns));
    }
    let all = |dtype| parts.iter().all(|part| part.encoding == Encoding::Float(dtype));
    if all(Dtype::Bf16) || all(Dtype::F16) {
        Ok(all(Dtype::Bf16))
    } else {
        unbuilt("f32 or mixed weights; use a bf16 or f16 checkpoint")
    }
}

impl CudaMatrix {
    pub fn stacked(stream: &Stream, parts: &[StoredTensor], quantization: Option<Quantization>) -> Result<Self> {
        let rows: Vec<_> = parts.iter().flat_map(|part| (0..part.rows).map(|row| part.row_bytes(row))).collect();
        Self::pack(stream, parts[0].columns, &rows, is_bf16(parts, quantization)?)
    }

    /// Packs a gated MLP's matrix. A tile's first half holds the gate, and its second half the up projection of the
    /// same outputs.
    pub fn gated(stream: &Stream, parts: [StoredTensor; 2], quantization: Option<Quantization>) -> Result<Self> {
        let outputs = parts[0].rows;
        let row = |index: usize| {
            let output = index / TILE * HALF + index % HALF;
            if output < outputs { parts[index % TILE / HALF].row_bytes(output) } else { &[] }
        };
        let rows: Vec<_> = (0..outputs.div_ceil(HALF) * TILE).map(row).collect();
        Ok(Self {
            outputs,
            is_gated: true,
            ..Self::pack(stream, parts[0].columns, &rows, is_bf16(&parts, quantization)?)?
        })
    }

    fn pack(stream: &Stream, inputs: usize, rows: &[&[u8]], is_bf16: bool) -> Result<Self> {
        let (strip_words, tile_count) = (inputs.div_ceil(TILE) * TILE_WORDS, rows.len().div_ceil(TILE));
        let tiles = stream.gpu.allocate(tile_count * strip_words, "the weights (use a smaller --model)")?;
        let (strips, mut piece) = (PIECE_WORDS.div_ceil(strip_words), Vec::new());
        for (number, rows) in rows.chunks(strips * TILE).enumerate() {
            piece.clear();
            piece.resize(rows.len().div_ceil(TILE) * strip_words, 0);
            for (row, bytes) in rows.iter().enumerate() {
                let strip = &mut piece[row / TILE * strip_words..][..strip_words];
                // A lane has four neighbouring inputs of a row, in two of its four registers.
                for (quad, pairs) in bytes.as_chunks::<4>().0.as_chunks::<2>().0.iter().enumerate() {
                    let first = quad / 4 * TILE_WORDS + (row % HALF * 4 + quad % 4) * 4 + row % TILE / HALF;
                    [strip[first], strip[first + 2]] = pairs.map(u32::from_le_bytes);
                }
            }
            tiles.write(number * strips * strip_words, &piece)?;
        }
        Ok(Self { tiles, tile_count, is_bf16, is_gated: false, inputs, outputs: rows.len() })
    }

    pub fn multiply(&self, stream: &mut Stream, input: DeviceAddress, rows: usize, output: DeviceAddress, adds: bool) {
        let ending = if self.is_gated {
            Epilogue::Gate
        } else if adds {
            Epilogue::Accumulate
        } else {
            Epilogue::Store
        };
        let (_, tiles, groups, kernels) =
            VARIANTS.into_iter().find(|variant| rows <= variant.0).expect("the last takes any");
        let counts = [rows, self.inputs, self.outputs, self.tile_count, ending as usize];
        // Blocks that read the same weights are neighbours, and so find them in the cache.
        let grid = [rows.div_ceil(groups * TILE_ROWS), self.tile_count.div_ceil(tiles), 1];
        let arguments = Arguments::new(&[input, self.tiles.address, output], &counts);
        stream.launch(kernels[usize::from(!self.is_bf16)], grid, THREADS, &arguments);
    }

    /// Returns the arguments with which the `embed` kernel looks up `tokens` in this matrix.
    pub fn lookup(&self, tokens: DeviceAddress, output: DeviceAddress) -> Arguments {
        Arguments::new(&[self.tiles.address, tokens, output], &[self.inputs, self.is_bf16.into()])
    }
}
