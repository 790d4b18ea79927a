//! Attention over a KV cache of floats.
//!
//! Each score is one chain of fused multiply-adds over the head's dimensions. Each output is one chain over the
//! positions that its query attends to. The softmax sums in an order that absolute position fixes. A query's result is
//! therefore the same in any tile.

use std::ops::Range;

use super::super::page_store::Cached;
use super::super::row_stats::{ExpSum, Peak};
use super::super::simd::{Kernel, Simd, VIRTUAL_LANES};
use super::query::{Context, Query};
use crate::tensor::PAGE_TOKENS;

/// Scratch rows have this much padding, because a tile's last iteration may write vectors past the end.
const OVERRUN: usize = 4 * VIRTUAL_LANES;
/// Values are summed in runs of this many pages, which stay in the L1 cache. Prefetches reach the same distance ahead.
const RUN_PAGES: usize = 2;
const _: () = assert!(PAGE_TOKENS == VIRTUAL_LANES, "a page's scores are one block of the softmax");

#[derive(Default)]
pub struct FloatScratch {
    scores: Vec<f32>,
    outputs: Vec<f32>,
}

/// The queries that are computed together, in order of position.
pub struct Tile<'a, 'q, T> {
    pub context: Context<'a, T>,
    pub score_divisor: f32,
    pub queries: &'a mut [Query<'q>],
    pub scratch: &'a mut FloatScratch,
}

impl<T: Cached> Kernel for Tile<'_, '_, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        macro_rules! shapes {
            ($($queries:literal)*) => {
                match self.queries.len() {
                    $($queries if const { 4 * $queries <= S::REGISTERS * 3 / 4 } => simd.run(Shaped::<T, $queries, 4>(self)),
                    $queries => simd.run(Shaped::<T, $queries, 2>(self)),)*
                    count => unreachable!("no tile of {count} queries"),
                }
            };
        }
        shapes!(1 2 3 4 5 6);
    }
}

/// A tile of `Q` queries, with `V` vectors of accumulators for each.
struct Shaped<'a, 'q, T, const Q: usize, const V: usize>(Tile<'a, 'q, T>);

impl<T: Cached, const Q: usize, const V: usize> Kernel for Shaped<'_, '_, T, Q, V> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Tile { context, score_divisor: temperature, queries, scratch } = self.0;
        // Scores are indexed from the start of the first page that any query sees.
        let origin = queries[0].sees.start / PAGE_TOKENS * PAGE_TOKENS;
        let span = queries[Q - 1].sees.end.next_multiple_of(PAGE_TOKENS) - origin;
        let context = Context { pages: &context.pages[origin / PAGE_TOKENS..][..span / PAGE_TOKENS], ..context };
        let score_stride = span + OVERRUN;
        let output_stride = context.layout.value_width + OVERRUN;
        if scratch.scores.len() < Q * score_stride {
            scratch.scores.resize(Q * score_stride, 0.0);
        }
        scratch.outputs.clear();
        scratch.outputs.resize(Q * output_stride, 0.0);
        let scores = &mut scratch.scores[..];
        let outputs = &mut scratch.outputs[..];

        context.score::<S, Q, V>(simd, std::array::from_fn(|query| queries[query].values), scores, score_stride);
        let sees: [_; Q] =
            std::array::from_fn(|query| queries[query].sees.start - origin..queries[query].sees.end - origin);
        let mut totals = [0.0; Q];
        for query in 0..Q {
            let row = &mut scores[query * score_stride..][..span];
            row[..sees[query].start].fill(f32::NEG_INFINITY);
            row[sees[query].end..].fill(f32::NEG_INFINITY);
            let peak = simd.run(Peak(row));
            let sunk = queries[query].sink.map_or(0.0, |sink| libm::exp(f64::from(sink - peak / temperature)));
            totals[query] = (simd.run(ExpSum { blocks: row.as_chunks_mut().0, peak, temperature }) + sunk) as f32;
        }

        // Masked positions are skipped, because multiplying a NaN value by a weight of zero would still give NaN.
        let shared = sees[Q - 1].start..sees[0].end.max(sees[Q - 1].start);
        for query in 0..Q {
            let own = sees[query].start..shared.start.min(sees[query].end);
            context.mix::<S, 1, V>(
                simd,
                own,
                &scores[query * score_stride..],
                0,
                &mut outputs[query * output_stride..],
                0,
            );
        }
        context.mix::<S, Q, V>(simd, shared.clone(), scores, score_stride, outputs, output_stride);
        for query in 0..Q {
            let output = &mut outputs[query * output_stride..];
            context.mix::<S, 1, V>(simd, shared.end..sees[query].end, &scores[query * score_stride..], 0, output, 0);
            for (out, sum) in queries[query].output.iter_mut().zip(output) {
                *out = *sum / totals[query];
            }
        }
    }
}

impl<T: Cached> Context<'_, T> {
    /// Returns the offset of a page's keys or values. `index` counts all the key pages and then all the value pages,
    /// which is the order in which they are read.
    #[inline(always)]
    fn start_of(self, index: usize) -> usize {
        match index.checked_sub(self.pages.len()) {
            None => self.layout.keys_at(self.pages[index]),
            Some(page) => self.layout.values_at(self.pages[page.min(self.pages.len() - 1)]),
        }
    }

    /// Writes the dot product of each query with every key of the pages into `scores`.
    #[inline(always)]
    fn score<S: Simd, const Q: usize, const V: usize>(
        self,
        simd: S,
        queries: [&[f32]; Q],
        scores: &mut [f32],
        stride: usize,
    ) {
        let vectors = self.pages.len() * S::PARTS;
        for first in (0..vectors).step_by(V) {
            let mut keys = [self.memory; V];
            let mut ahead = [self.memory.as_ptr(); V];
            for offset in 0..V {
                let vector = (first + offset).min(vectors - 1);
                let page = vector / S::PARTS;
                let lane = vector % S::PARTS * S::LANES;
                keys[offset] = &self.memory[self.start_of(page) + lane..];
                ahead[offset] =
                    self.memory.as_ptr().wrapping_add(self.start_of(page + RUN_PAGES.max(V / S::PARTS)) + lane);
            }
            let mut chains = [[simd.splat(0.0); V]; Q];
            extend_chains(simd, &mut chains, queries, keys, ahead, PAGE_TOKENS, self.layout.head_dim);
            for query in 0..Q {
                for offset in 0..V {
                    simd.write(chains[query][offset], &mut scores[query * stride + (first + offset) * S::LANES..]);
                }
            }
        }
    }

    /// Adds the weighted values of `positions` to each query's output.
    #[inline(always)]
    fn mix<S: Simd, const Q: usize, const V: usize>(
        self,
        simd: S,
        positions: Range<usize>,
        weights: &[f32],
        weight_stride: usize,
        outputs: &mut [f32],
        output_stride: usize,
    ) {
        let width = self.layout.value_width;
        let mut rest = positions;
        while !rest.is_empty() {
            let positions = rest.start..rest.end.min((rest.start + 1).next_multiple_of(RUN_PAGES * PAGE_TOKENS));
            rest.start = positions.end;
            for first in (0..width).step_by(V * S::LANES) {
                let mut chains = [[simd.splat(0.0); V]; Q];
                for query in 0..Q {
                    for offset in 0..V {
                        chains[query][offset] =
                            simd.read(&outputs[query * output_stride + first + offset * S::LANES..]);
                    }
                }
                let mut position = positions.start;
                while position < positions.end {
                    let place = position % PAGE_TOKENS;
                    let count = (PAGE_TOKENS - place).min(positions.end - position);
                    let index = self.pages.len() + position / PAGE_TOKENS;
                    let start = self.start_of(index);
                    let start_ahead = self.start_of(index + RUN_PAGES);
                    let mut scalars = [weights; Q];
                    let mut values = [self.memory; V];
                    let mut ahead = [self.memory.as_ptr(); V];
                    for query in 0..Q {
                        scalars[query] = &weights[query * weight_stride + position..];
                    }
                    for offset in 0..V {
                        let in_page = place * width + (first + offset * S::LANES).min(width - S::LANES);
                        values[offset] = &self.memory[start + in_page..];
                        ahead[offset] = self.memory.as_ptr().wrapping_add(start_ahead + in_page);
                    }
                    extend_chains(simd, &mut chains, scalars, values, ahead, width, count);
                    position += count;
                }
                for query in 0..Q {
                    for offset in 0..V {
                        simd.write(
                            chains[query][offset],
                            &mut outputs[query * output_stride + first + offset * S::LANES..],
                        );
                    }
                }
            }
        }
    }
}

/// Runs `count` steps. Each step adds `scalars[q] * vectors[v]` to `chains[q][v]`, for every pair. The vectors and the
/// prefetch addresses in `ahead` advance by `stride` in each step.
#[inline(always)]
fn extend_chains<S: Simd, T: Cached, const Q: usize, const V: usize>(
    simd: S,
    chains: &mut [[S::Vector; V]; Q],
    scalars: [&[f32]; Q],
    vectors: [&[T]; V],
    ahead: [*const T; V],
    stride: usize,
    count: usize,
) {
    assert!(scalars.iter().all(|scalars| scalars.len() >= count));
    assert!(vectors.iter().all(|vectors| vectors.len() + stride >= count * stride + S::LANES));
    for step in 0..count {
        let mut loaded = [simd.splat(0.0); V];
        for offset in 0..V {
            let address = vectors[offset].as_ptr().wrapping_add(step * stride);
            if offset.is_multiple_of(S::PARTS) {
                simd.prefetch(ahead[offset].wrapping_add(step * stride).cast());
            }
            // SAFETY: the second assertion keeps a whole vector at this address within its slice.
            loaded[offset] = unsafe { T::load(simd, address) };
        }
        for query in 0..Q {
            // SAFETY: the first assertion keeps `step` within the slice.
            let scalar = simd.splat(unsafe { *scalars[query].get_unchecked(step) });
            for offset in 0..V {
                chains[query][offset] = simd.mul_add(scalar, loaded[offset], chains[query][offset]);
            }
        }
    }
}
