//! Writes `tests/fixtures/candle_quants.bin`: 1,024 floats, and then for each quantized type the bytes that candle
//! makes of them and the floats that it reads back.
//!
//! `cargo run --features candle-core --bin candle-fixture > ../fixtures/candle_quants.bin`

use std::io::Write;

use candle_core::quantized::GgmlDType::*;
use candle_core::quantized::QTensor;
use candle_core::{Device, Tensor};
use rand::{RngExt, SeedableRng};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    let mut values = Vec::new();
    // Groups of different widths and centres use all the bits of the scales and minimums.
    for _ in 0..32 {
        let width: f32 = random.random_range(0.01..1.0);
        let centre: f32 = random.random_range(-0.3..0.1);
        values.extend((0..32).map(|_| centre + random.random_range(-width..width)));
    }
    let bytes = |values: &[f32]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
    let mut out = bytes(&values);
    let tensor = Tensor::new(values, &Device::Cpu)?;
    for dtype in [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4K, Q5K, Q6K] {
        let quantized = QTensor::quantize(&tensor, dtype)?;
        out.extend(quantized.data()?.iter());
        out.extend(bytes(&quantized.dequantize(&Device::Cpu)?.to_vec1()?));
    }
    Ok(std::io::stdout().write_all(&out)?)
}
