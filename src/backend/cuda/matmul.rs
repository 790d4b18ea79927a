//! Chooses a variant of the kernel in `matmul.cu` for a GEMM, and launches it. All variants give the same bits.

use super::driver::DeviceAddress;
use super::launch::{Launch, WARP};
use super::matrix::MatrixShape;
use super::operand::Operand;
use super::stream::Stream;
use super::tiles::{Format, STEP, TILE};
use crate::tensor::Activation;

const TILE_THREADS: usize = 128;
/// Each pipeline stage has two 8-byte barriers.
const BARRIER_BYTES: usize = 16;
/// The driver reserves this much shared memory for each block.
const RESERVED_SHARED_BYTES: usize = 1024;
/// One multiprocessor's throughput per cycle, in bytes read from the L2 cache and in multiply-adds on tensor cores.
const CYCLE_BYTES: usize = 40;
const CYCLE_PRODUCTS: usize = 2048;

/// One instantiation of the matmul kernel. Each of its blocks computes patches of `tiles` tiles by `columns` columns.
#[derive(Clone, Copy)]
pub struct Variant {
    tiles: usize,
    pub columns: usize,
    for_f16: &'static str,
    for_quantized: Option<&'static str>,
}

const fn variant(tiles: usize, columns: usize, for_f16: &'static str, for_quantized: Option<&'static str>) -> Variant {
    Variant { tiles, columns, for_f16, for_quantized }
}

const VARIANTS: [Variant; 7] = [
    variant(1, 8, "matmul_1x8", Some("quantized_matmul_1x8")),
    variant(1, 16, "matmul_1x16", Some("quantized_matmul_1x16")),
    variant(1, 32, "matmul_1x32", Some("quantized_matmul_1x32")),
    variant(1, 64, "matmul_1x64", Some("quantized_matmul_1x64")),
    variant(1, 128, "matmul_1x128", Some("quantized_matmul_1x128")),
    variant(2, 128, "matmul_2x128", Some("quantized_matmul_2x128")),
    variant(2, 256, "matmul_2x256", None),
];

impl Variant {
    pub fn all(format: Format) -> impl Iterator<Item = Self> {
        VARIANTS.into_iter().filter(move |variant| format == Format::F16 || variant.for_quantized.is_some())
    }

    /// Returns the variant that is expected to take the fewest cycles to multiply each of `count` matrices by `columns`
    /// columns.
    pub fn fastest(stream: &Stream, shape: MatrixShape, count: usize, columns: usize) -> Self {
        let cycles = |variant: &Self| {
            let patches = count * columns.div_ceil(variant.columns) * shape.tiles.div_ceil(variant.tiles);
            let products = variant.tiles * TILE * variant.columns * STEP;
            let of_step = (variant.stage_bytes(shape.format) / CYCLE_BYTES).max(products / CYCLE_PRODUCTS);
            patches.div_ceil(stream.gpu.multiprocessors) * of_step
        };
        let fitting = Self::all(shape.format).filter(|variant| variant.columns <= Operand::padded_columns(columns));
        fitting.min_by_key(cycles).expect("the narrowest fits any operand")
    }

    pub fn kernel(self, format: Format) -> &'static str {
        match self.for_quantized {
            Some(kernel) if format != Format::F16 => kernel,
            _ => self.for_f16,
        }
    }

    fn stage_bytes(self, format: Format) -> usize {
        (2 * STEP * self.columns + 4 * self.tiles * format.tile_words()).next_multiple_of(1024) + BARRIER_BYTES
    }
}

/// The order must match `Epilogue` in `matmul.cu`.
#[derive(Clone, Copy)]
enum Epilogue {
    Store,
    Accumulate,
    Gate,
}

/// How a GEMM is divided among the device's multiprocessors.
#[derive(Clone, Copy)]
pub struct Schedule {
    pub variant: Variant,
    pub blocks: usize,
    pub stages: usize,
    pub prefetched_steps: usize,
}

impl Schedule {
    pub fn new(stream: &Stream, variant: Variant, shape: MatrixShape, columns: usize) -> Self {
        let multiprocessors = stream.gpu.multiprocessors;
        let stage = variant.stage_bytes(shape.format);
        let patches = columns.div_ceil(variant.columns) * shape.tiles.div_ceil(variant.tiles);
        // Narrow blocks leave shared memory for the next GEMM's blocks, which can then load their weights early.
        let (sharers, own) = match (variant.columns, shape.format) {
            (..=32, Format::F16) | (64, _) => (2, 2),
            (..=32, _) => (4, 4),
            _ => (1, 1),
        };
        let bytes = stream.gpu.shared_bytes / sharers - RESERVED_SHARED_BYTES;
        Self {
            variant,
            blocks: patches.min(own * multiprocessors),
            stages: (bytes / stage).max(2),
            prefetched_steps: 0,
        }
    }
}

pub struct Gemm {
    pub operand: Operand,
    pub rows: usize,
    /// How many of the rows are not padding. It is used only for profiling.
    pub useful_rows: usize,
    pub shape: MatrixShape,
    /// The weights. If `routes` is not null, this is a list of the addresses of the experts' matrices instead.
    pub matrix: DeviceAddress,
    pub routes: DeviceAddress,
    /// If this is not null, a gated matrix adds these values before its activation.
    pub addends: DeviceAddress,
    pub output: DeviceAddress,
    pub accumulates: bool,
}

impl Gemm {
    pub fn launch(self, stream: &mut Stream, Schedule { variant, blocks, stages, prefetched_steps }: Schedule) {
        let Self { operand, rows, useful_rows, shape, matrix, routes, addends, output, accumulates } = self;
        let epilogue = match (shape.activation, accumulates) {
            (Some(_), _) => Epilogue::Gate,
            (None, true) => Epilogue::Accumulate,
            (None, false) => Epilogue::Store,
        };
        let row_operations = 2 * shape.inputs * shape.tiles * TILE;
        let issued_columns = (rows * stream.target.parts).next_multiple_of(variant.columns);
        let launch = Launch::new(variant.kernel(shape.format), [blocks, 1, 1], variant.tiles * TILE_THREADS + WARP)
            .sharing(stages * variant.stage_bytes(shape.format))
            .moving(4 * shape.words() + rows * (2 * stream.target.parts * shape.inputs + 4 * shape.outputs))
            .computing(useful_rows * row_operations, issued_columns * row_operations);
        let counts =
            [rows, shape.outputs, shape.tiles, shape.format as usize, epilogue as usize, stages, prefetched_steps];
        let activation = coefficients(shape.activation.unwrap_or_default());
        stream.launch(launch, operand.arguments().and(&[matrix, routes, addends, output], &counts).floats(&activation));
    }
}

/// Returns the fields of `Activation` in `matmul.cu`.
fn coefficients(activation: Activation) -> [f32; 4] {
    const TWICE_ROOT_2_OVER_PI: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    match activation {
        Activation::Silu => [1.0, 0.0, f32::INFINITY, 0.0],
        Activation::Gelu => [TWICE_ROOT_2_OVER_PI, 0.044_715 * TWICE_ROOT_2_OVER_PI, f32::INFINITY, 0.0],
        Activation::ClampedSilu { alpha, limit } => [alpha, 0.0, limit, 1.0],
    }
}
