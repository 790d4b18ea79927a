//! Prints the kernels' GB/s and GFLOP/s beside the machine's limits, on the shapes of SmolLM2-360M.

#[cfg(test)]
#[path = "../../../src/deadline.rs"]
mod deadline;
#[allow(dead_code, unused_imports)]
#[path = "../../../src/backend/cpu/kernels/mod.rs"]
mod kernels;
mod limits;
// The `simd` module is included a second time, because it is private to the kernels.
#[allow(dead_code, clippy::duplicate_mod, clippy::needless_range_loop)]
#[path = "../../../src/backend/cpu/kernels/simd/mod.rs"]
mod simd;
#[allow(dead_code, unused_imports)]
#[path = "../../../src/tensor/mod.rs"]
mod tensor;
mod timing;

use std::io;

use clap::{Parser, ValueEnum};
use kernels::{
    Arena, AttentionParams, AttentionScratch, Epilogue, InstructionSet, Isa, MatmulScratch, Packer, PageStore, Pool,
};
use tensor::{
    Arithmetic, AttentionMask, Batch, CacheNeeds, Code, Dtype, Encoding, HeadShape, KvDtype, PAGE_TOKENS, PageFormat,
    PageId, Quant, ScaleType, StoredTensor, WeightOnly,
};
use timing::best_seconds;

const LAYERS: usize = 32;
/// The inputs and outputs of a layer's matrices, with the hidden size rounded up so that every type's blocks fit.
const MATRICES: [(usize, usize); 4] = [(1024, 1600), (1024, 960), (1024, 5120), (2560, 960)];
const HEADS: HeadShape = HeadShape { query_heads: 15, kv_heads: 5, head_dim: 64 };

#[derive(Parser)]
struct Arguments {
    /// Such as bf16, q4k, q8_0-fast, uint4, kv-f16 or group-f32 [default: all]
    only: Vec<String>,
    #[arg(long, value_delimiter = ',', default_value = "1,2,4,8,16,256")]
    rows: Vec<usize>,
    #[arg(long)]
    threads: Option<usize>,
    #[arg(long)]
    kernels: Option<InstructionSet>,
}

struct Lab {
    isa: Isa,
    pool: Pool,
    rows: Vec<usize>,
    limits: (f64, f64),
}

impl Lab {
    fn report(&self, name: &str, rows: usize, seconds: f64, bytes: usize, products: usize) {
        let speed = bytes as f64 / seconds / 1e9;
        let rate = 2.0 * products as f64 / seconds / 1e9;
        let time = 1e3 * seconds;
        let of_speed = 100.0 * speed / self.limits.0;
        let of_rate = 100.0 * rate / self.limits.1;
        println!(
            "{name:10}{rows:4} rows {time:8.1} ms {speed:6.1} GB/s {of_speed:4.0}% {rate:6.0} GFLOP/s {of_rate:4.0}%"
        );
    }

    fn matmul(&mut self, name: &str, encoding: Encoding, arithmetic: Arithmetic) -> io::Result<()> {
        let mut arena = Arena::default();
        let mut matrices = Vec::new();
        let mut scratch = MatmulScratch::default();
        for (inputs, outputs) in MATRICES.repeat(LAYERS) {
            // This byte pattern decodes to ordinary finite numbers in every type.
            let bytes = vec![0x3a; outputs * encoding.bytes_for(inputs)];
            let isa = self.isa;
            let pool = &mut self.pool;
            let packer = Packer { isa, pool, arena: &mut arena, quantization: None, arithmetic };
            matrices.push(packer.stacked(&[StoredTensor::new(encoding, outputs, inputs, &bytes)])?);
        }
        for rows in self.rows.clone() {
            // A batch of many rows takes long and isn't limited by memory, so it runs on an eighth of the matrices.
            let matrices = &matrices[..matrices.len() / if rows > 32 { 8 } else { 1 }];
            let input = vec![0.5; rows * 2560];
            let mut output = vec![0.0; rows * 5120];
            let seconds = best_seconds(|| {
                for matrix in matrices {
                    let input = &input[..rows * matrix.inputs()];
                    let output = &mut output[..rows * matrix.outputs()];
                    kernels::matmul(&mut self.pool, &mut scratch, input, matrix, Epilogue::Store, output);
                }
            });
            let weights: usize = matrices.iter().map(|matrix| matrix.inputs() * matrix.outputs()).sum();
            let bytes = matrices.iter().map(|matrix| encoding.bytes_for(matrix.inputs()) * matrix.outputs()).sum();
            self.report(name, rows, seconds, bytes, rows * weights);
        }
        Ok(())
    }

    /// Times attention after a prefix of 4,000 tokens. The rows are the last of one sequence, or if `is_group` is true,
    /// each is the next token of its own rollout.
    fn attention(&mut self, name: &str, dtype: KvDtype, is_group: bool) -> io::Result<()> {
        const CONTEXT: usize = 4000;
        let pages: Vec<PageId> = (0..(CONTEXT / PAGE_TOKENS) as PageId).collect();
        let needs = CacheNeeds { attention: vec![(HEADS, None); LAYERS], ..CacheNeeds::default() };
        let own_pages = self.rows.iter().max().unwrap_or(&0);
        let mut store = PageStore::new(&PageFormat::new(&needs, dtype, 0), pages.len() + own_pages)?;
        let qkv = vec![0.1; CONTEXT * HEADS.qkv_width()];
        let mut whole = Batch::default();
        whole.push([0; CONTEXT], 0, &pages, 0);
        (0..LAYERS).for_each(|layer| store.write(self.isa, &mut self.pool, layer, &whole, &qkv));
        for rows in self.rows.clone().into_iter().filter(|&rows| rows <= CONTEXT) {
            let mut batch = Batch::default();
            let mut scratch = AttentionScratch::default();
            if is_group {
                for own_page in pages.len()..pages.len() + rows {
                    batch.push([0], CONTEXT, &[&pages[..], &[own_page as PageId]].concat(), 0);
                }
            } else {
                batch.push(vec![0; rows], CONTEXT - rows, &pages, 0);
            }
            let layers = if rows > 32 { 1 } else { LAYERS };
            let mut output = vec![0.0; rows * HEADS.query_width()];
            let seconds = best_seconds(|| {
                for layer in 0..layers {
                    let attention_params = AttentionParams {
                        layer,
                        attention_mask: AttentionMask::causal(usize::MAX),
                        score_divisor: 8.0,
                        sinks: None,
                    };
                    let qkv = &qkv[..rows * HEADS.qkv_width()];
                    kernels::attend(
                        self.isa,
                        &mut self.pool,
                        &mut scratch,
                        &store,
                        attention_params,
                        &batch,
                        qkv,
                        &mut output,
                    );
                }
            });
            let products = 2 * layers * batch.positions().iter().sum::<usize>() * HEADS.query_width();
            self.report(name, rows, seconds, 2 * layers * CONTEXT * HEADS.kv_width() * dtype.bytes(), products);
        }
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let Arguments { only, rows, threads, kernels } = Arguments::parse();
    let isa =
        kernels.map_or_else(|| Isa::available().next(), Isa::detect).ok_or("this CPU lacks those instructions")?;
    let mut pool = Pool::new(threads.unwrap_or(std::thread::available_parallelism()?.get()))?;
    let same_isa = simd::Isa::detect(simd::InstructionSet::from_str(isa.set().name(), false)?);
    let limits = limits::measure(same_isa.ok_or("this CPU lacks those instructions")?, &mut pool)?;
    println!(
        "{}, {} threads: limits of {:.1} GB/s and {:.0} GFLOP/s in f32",
        isa.set().name(),
        pool.threads(),
        limits.0,
        limits.1
    );

    let mut lab = Lab { isa, pool, rows, limits };
    let wanted = |name: &String| only.is_empty() || only.contains(name);
    let floats = [Dtype::Bf16, Dtype::F16].map(|dtype| (format!("{dtype:?}").to_lowercase(), Encoding::Float(dtype)));
    let blocks = Quant::ALL.map(|quant| (format!("{quant:?}").to_lowercase(), Encoding::Blocks(quant)));
    let weight_only = [Code::Uint4, Code::Uint8, Code::Fp4, Code::Fp8].map(|code| {
        let format = WeightOnly { code, scale: ScaleType::Float(Dtype::F16), group: 128 };
        (format!("{code:?}").to_lowercase(), Encoding::WeightOnly(format))
    });
    for (name, encoding) in floats.iter().chain(&blocks).chain(&weight_only).filter(|(name, _)| wanted(name)) {
        lab.matmul(name, *encoding, Arithmetic::Exact)?;
    }
    let fast = [("bf16-fast", Encoding::Float(Dtype::Bf16)), ("q8_0-fast", Encoding::Blocks(Quant::Q8_0))];
    for (name, encoding) in fast.iter().filter(|(name, _)| wanted(&name.to_string())) {
        lab.matmul(name, *encoding, Arithmetic::Fast)?;
    }
    for (kind, is_group) in [("kv", false), ("group", true)] {
        let caches =
            [KvDtype::F32, KvDtype::F16, KvDtype::I16].map(|dtype| (format!("{kind}-{}", dtype.name()), dtype));
        for (name, dtype) in caches.iter().filter(|(name, _)| wanted(name)) {
            lab.attention(name, *dtype, is_group)?;
        }
    }
    Ok(())
}
