//! Measures the machine's peak bandwidth and arithmetic, with the kernels' own vectors and threads.

use std::hint::black_box;

use crate::kernels::Pool;
use crate::simd::{Isa, Kernel, Simd};
use crate::timing::best_seconds;

const CHAINS: usize = 12;
const ROUNDS: usize = 5_000_000;
const STREAM_BYTES: usize = 1 << 30;

struct Arithmetic;

impl Kernel for Arithmetic {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let factor = simd.splat(black_box(0.5));
        let mut chains = black_box([simd.splat(1.0); CHAINS]);
        for _ in 0..ROUNDS {
            for chain in &mut chains {
                *chain = simd.mul_add(*chain, factor, factor);
            }
        }
        black_box(chains);
    }
}

/// Reads several streams side by side, since one alone may not fill the bus.
struct Read<'a> {
    floats: &'a [f32],
    streams: usize,
}

impl Kernel for Read<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        // The odd length keeps the streams in different cache sets.
        let length = (self.floats.len() / self.streams / 16 - 21) * 16;
        let mut sum = simd.splat(0.0);
        for at in (0..length).step_by(16) {
            for stream in 0..self.streams {
                let line = &self.floats[stream * length + at..];
                simd.prefetch(line.as_ptr().wrapping_add(512).cast());
                sum = simd.add(sum, simd.read(line));
            }
        }
        black_box(sum);
    }
}

/// Returns the memory bandwidth in GB/s, and the f32 arithmetic rate in GFLOP/s.
pub fn measure(isa: Isa, pool: &mut Pool) -> std::io::Result<(f64, f64)> {
    let threads = pool.threads();
    let mut map = memmap2::MmapMut::map_anon(STREAM_BYTES)?;
    #[cfg(target_os = "linux")]
    map.advise(memmap2::Advice::HugePage).ok();
    // SAFETY: a mapping is aligned to a page, and every bit pattern is a valid f32.
    let floats = unsafe { map.align_to_mut::<f32>().1 };
    floats.fill(1.0);
    let share = floats.len().div_ceil(threads);
    let read = |streams| best_seconds(|| pool.for_chunks(floats, share, |_, floats| isa.run(Read { floats, streams })));
    let reading = [1, 2, 4].map(read).into_iter().fold(f64::MAX, f64::min);
    let computing = best_seconds(|| pool.for_each(threads, |_| isa.run(Arithmetic)));
    let operations = 2 * threads * ROUNDS * CHAINS * isa.lanes();
    Ok((STREAM_BYTES as f64 / reading / 1e9, operations as f64 / computing / 1e9))
}
